"""A TCP connection between every two ranks of a worker, for small messages between their CPUs.

Only a holder of the cluster's secret can join, and the ports close once all ranks have.
"""

import hmac
import logging
import os
import select
import socket
import time
from collections import deque
from collections.abc import Iterable
from contextlib import ExitStack

import msgspec

from protocol.config import ParallelConfig
from protocol.errors import ConfigError, RankError

log = logging.getLogger(__name__)

# This is for work that ranks do at their own pace, such as loading weights. A rank's death ends the
# wait sooner.
START_TIMEOUT_S = 3600.0
GREETING_TIMEOUT_S = 10.0
MAX_FRAME_BYTES = 64 << 20
_GREETING_BYTES, _NONCE_BYTES, _TAG_BYTES = 1024, 16, 32

_held_open: dict[str, socket.socket] = {}


def open_rendezvous(host: str) -> str:
    """Take a free port for the rendezvous in rank 0's process, and hold it until it is used."""
    listener = _listen(host, 0)
    address = f"{host}:{listener.getsockname()[1]}"
    _held_open[address] = listener
    return address


class Mesh:
    """One rank's connections to all the others. It is not thread-safe.

    Messages between two ranks arrive in order, or a RankError is raised.
    """

    def __init__(self, parallel: ParallelConfig, host: str, secret: str) -> None:
        """Wait until all the other ranks have joined."""
        if not secret or not parallel.rendezvous.rpartition(":")[2].isdigit():
            raise ConfigError("ranks need the cluster's secret, and a rendezvous as host:port")
        self.parallel = parallel
        self.published: dict[str, bytes] = {}
        self._key = f"ranks {parallel.rendezvous} {parallel.tp} {parallel.dp} {secret}".encode()
        self._sockets: dict[int, socket.socket] = {}
        self._unread: list[deque[bytes]] = [deque() for _ in range(parallel.size)]
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._join(host)
            on_failure.pop_all()

    def send(self, rank: int, data: bytes, key: str = "", timeout_s: float | None = None) -> None:
        try:
            self._sockets[rank].settimeout(timeout_s or self.parallel.timeout_s)
            _write(self._sockets[rank], msgspec.msgpack.encode((key, data)))
        except OSError as error:
            raise RankError(f"rank {rank} is gone: {error}") from error

    def receive(self, rank: int, timeout_s: float) -> bytes:
        while not self._unread[rank]:
            if not self._take([rank], timeout_s):
                raise RankError(f"rank {rank} did not answer within {timeout_s:g} s")
        return self._unread[rank].popleft()

    def has_message(self, ranks: list[int]) -> bool:
        self._take(ranks, 0)
        return any(self._unread[rank] for rank in ranks)

    def descriptor(self, rank: int) -> int:
        """Return a descriptor that is readable when that rank has sent something, or is gone."""
        return self._sockets[rank].fileno()

    def exchange(self, data: bytes) -> list[bytes]:
        """All-gather bytes at start-up. The ranks send in turn, so no two block in writing."""
        gathered = []
        for rank in range(self.parallel.size):
            if rank == self.parallel.rank:
                for other in self._sockets:  # A rank that is still loading reads nothing yet.
                    self.send(other, data, timeout_s=START_TIMEOUT_S)
                gathered.append(data)
            else:
                gathered.append(self.receive(rank, START_TIMEOUT_S))
        return gathered

    def publish(self, key: str, value: bytes) -> None:
        self.published[key] = value
        for rank in self._sockets:
            self.send(rank, value, key)

    def look_up(self, key: str) -> bytes:
        while key not in self.published:
            if not self._take(self._sockets, self.parallel.timeout_s):
                raise RankError(f"no rank published {key} within {self.parallel.timeout_s:g} s")
        return self.published[key]

    def close(self) -> None:
        for sock in self._sockets.values():
            sock.close()

    def _take(self, ranks: Iterable[int], timeout_s: float) -> bool:
        """Read a frame from each of these ranks that has one. Return False on a time-out."""
        by_descriptor, poller = {self.descriptor(rank): rank for rank in ranks}, select.poll()
        for descriptor in by_descriptor:
            poller.register(descriptor, select.POLLIN)
        ready = [by_descriptor[descriptor] for descriptor, _ in poller.poll(1000 * timeout_s)]
        for rank in ready:
            try:
                frame = _read(self._sockets[rank], MAX_FRAME_BYTES)
            except OSError as error:
                raise RankError(f"rank {rank} is gone: {error}") from error
            key, data = msgspec.msgpack.decode(frame, type=tuple[str, bytes])
            if key:
                self.published[key] = data
            else:
                self._unread[rank].append(data)
        return bool(ready)

    def _join(self, host: str) -> None:
        """Connect to the lower ranks, and accept the higher. Rank 0 hands out the addresses."""
        rank, rendezvous = self.parallel.rank, self.parallel.rendezvous
        deadline = time.monotonic() + self.parallel.timeout_s
        if rank == 0:
            with _held_open.pop(rendezvous, None) or _listen(*_split(rendezvous)) as listener:
                addresses = self._accept(listener, deadline)
            for other in self._sockets:
                self.send(other, msgspec.msgpack.encode(addresses))
            return
        with _listen(host, 0) as listener:
            own = f"{host}:{listener.getsockname()[1]}"
            self._call(0, rendezvous, own, deadline)
            directory = self.receive(0, self.parallel.timeout_s)
            addresses = msgspec.msgpack.decode(directory, type=dict[int, str])
            deadline = time.monotonic() + self.parallel.timeout_s
            for lower in range(1, rank):
                self._call(lower, addresses[lower], own, deadline)
            self._accept(listener, deadline)

    def _call(self, rank: int, address: str, own: str, deadline: float) -> None:
        try:
            sock = self._sockets[rank] = _connect(address, self.parallel.timeout_s, deadline)
            nonce, greeting = os.urandom(_NONCE_BYTES), f"{self.parallel.rank} {own}".encode()
            challenge = _read(sock, _NONCE_BYTES)
            _write(sock, self._tag(f"call {rank}", challenge + greeting) + nonce + greeting)
            answer = _read(sock, _TAG_BYTES)
            if not hmac.compare_digest(answer, self._tag(f"answer {rank}", nonce)):
                raise ConnectionError("it does not hold this cluster's secret")
        except OSError as error:
            raise RankError(f"cannot join rank {rank} at {address}: {error}") from error

    def _accept(self, listener: socket.socket, deadline: float) -> dict[int, str]:
        """Accept the higher ranks, and return the address on which each listens."""
        addresses: dict[int, str] = {}
        higher = set(range(self.parallel.rank + 1, self.parallel.size))
        while missing := higher - addresses.keys():
            listener.settimeout(max(1e-3, deadline - time.monotonic()))
            try:
                sock, caller = listener.accept()
            except TimeoutError:
                raise RankError(
                    f"rank {min(missing)} did not join within {self.parallel.timeout_s:g} s"
                ) from None
            try:
                rank, address = self._greet(sock, missing)
            except OSError as error:
                log.warning("refused %s as a rank: %s", caller[0], error)
                sock.close()
            else:
                self._sockets[rank], addresses[rank] = sock, address
        return addresses

    def _greet(self, sock: socket.socket, expected: set[int]) -> tuple[int, str]:
        sock.settimeout(GREETING_TIMEOUT_S)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        _write(sock, challenge := os.urandom(_NONCE_BYTES))
        frame, split = _read(sock, _GREETING_BYTES), _TAG_BYTES + _NONCE_BYTES
        tag, nonce, greeting = frame[:_TAG_BYTES], frame[_TAG_BYTES:split], frame[split:]
        if not hmac.compare_digest(
            tag, self._tag(f"call {self.parallel.rank}", challenge + greeting)
        ):
            raise ConnectionError("it has another secret, or belongs to another worker")
        rank, address = greeting.decode().split()
        if int(rank) not in expected:
            raise ConnectionError(f"rank {rank} is not awaited")
        _write(sock, self._tag(f"answer {self.parallel.rank}", nonce))
        return int(rank), address

    def _tag(self, purpose: str, content: bytes) -> bytes:
        return hmac.digest(self._key, f"{purpose}:".encode() + content, "sha256")


def _split(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host, int(port)


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port))
    except OSError as error:
        raise ConfigError(f"cannot listen on {host}: {error}") from error


def _connect(address: str, timeout_s: float, deadline: float) -> socket.socket:
    while True:
        try:
            sock = socket.create_connection(_split(address), timeout_s)
        except ConnectionRefusedError:  # Rank 0 may start last.
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)
        else:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return sock


def _write(sock: socket.socket, frame: bytes) -> None:
    sock.sendall(len(frame).to_bytes(4, "little") + frame)


def _read(sock: socket.socket, most: int) -> bytes:
    def exactly(count: int) -> bytes:
        data = bytearray()
        while len(data) < count:
            if not (part := sock.recv(count - len(data))):
                raise ConnectionError("it hung up")
            data += part
        return bytes(data)

    if (size := int.from_bytes(exactly(4), "little")) > most:
        raise ConnectionError(f"it sent a frame of {size} bytes")
    return exactly(size)
