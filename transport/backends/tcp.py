"""`tcp`: a thread in the target receives straight into its pool.

The target sends a nonce. The writer answers with its pairing's ticket and a keyed hash of both.
Then come frames: a count, that many spans, and their bytes. A count of 0 asks for a receipt.
"""

import hmac
import logging
import secrets
import socket
import struct
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Annotated

import numpy as np
from msgspec import Meta, Struct
from msgspec.msgpack import encode

from hardware.memory import Pool
from protocol.errors import ConfigError, TransportError, WireError
from transport.backends.staging import BATCH_BYTES, staging_for
from transport.link import Backend, Link, ThreadedLink, decode
from transport.process import Process
from transport.spans import LENGTH, TARGET, batches, check_bounds

if TYPE_CHECKING:
    from torch.cuda import Event

logger = logging.getLogger(__name__)

TOKEN_BYTES = 16  # A nonce, a ticket and a keyed hash each have this size.
BATCH_SPANS = 1000  # One system call takes at most 1,024 buffers.
LANES = 2  # With one connection in a link, each end would wait for the other's copy.
MAX_STRANGERS = 64  # At most this many connections may be waiting to authenticate.
COUNT = struct.Struct("<I")
RECEIPT = b"\x06"


class TcpOffer(Struct, frozen=True):
    """Where the target listens, and the ticket that admits this one writer."""

    host: str
    port: Annotated[int, Meta(gt=0, lt=1 << 16)]
    ticket: Annotated[bytes, Meta(min_length=TOKEN_BYTES, max_length=TOKEN_BYTES)]
    nbytes: int


class TcpConnection:
    """A blocking socket. Python's own time-outs would split each transfer into many small calls."""

    def __init__(self, sock: socket.socket, timeout_s: float) -> None:
        self.socket = sock
        self._stopped = False
        sock.settimeout(None)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.set_timeout(timeout_s)

    def set_timeout(self, seconds: float) -> None:
        self._timeout_s = seconds
        timeval = struct.pack("ll", *divmod(int(seconds * 1e6), 10**6))
        for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
            self.socket.setsockopt(socket.SOL_SOCKET, option, timeval)

    def send(self, *buffers: bytes | memoryview) -> None:
        self._move([memoryview(buffer) for buffer in buffers], self.socket.sendmsg)

    def fill(self, views: list[memoryview]) -> None:
        self._move(views, lambda rest: self.socket.recvmsg_into(rest, 0, socket.MSG_WAITALL)[0])

    def receive(self, nbytes: int) -> bytes:
        data = bytearray(nbytes)
        self.fill([memoryview(data)])
        return bytes(data)

    def stop(self) -> None:
        """Make the thread that uses this connection fail at once."""
        self._stopped = True
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def _move(self, views: list[memoryview], call: Callable[[list[memoryview]], int]) -> None:
        while views:
            try:
                moved = 0 if self._stopped else call(views)
            except BlockingIOError:
                raise TransportError(f"the peer was silent for {self._timeout_s:g} s") from None
            if not moved:
                raise TransportError("the connection was closed")
            done = 0
            while done < len(views) and moved >= len(views[done]):
                moved -= len(views[done])
                done += 1
            views = [views[done][moved:], *views[done + 1 :]] if done < len(views) else []


class TcpBackend(Backend):
    """Listens for writers, and runs a receiving thread for each of their connections."""

    def __init__(self, pool: Pool, host: str, secret: str, timeout_s: float) -> None:
        self._pool, self._host, self._secret, self._timeout_s = pool, host, secret, timeout_s
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            self._listener = socket.create_server((host, 0), family=family)
        except (OSError, TypeError) as error:  # An unencodable name raises TypeError.
            raise ConfigError(
                f"cannot listen on {host}: {error}. Name an address of this machine."
            ) from error
        self._port = self._listener.getsockname()[1]
        self._closed = threading.Event()
        self._lock = threading.Lock()
        self._tickets: dict[str, bytes] = {}  # Only these writers may connect.
        # This maps each connection whose thread runs, oldest first, to its writer once known.
        self._receivers: dict[TcpConnection, str | None] = {}
        threading.Thread(target=self._accept, name="tcp-accept", daemon=True).start()

    def offer(self, writer_id: str, writer: Process) -> bytes:
        with self._lock:
            ticket = self._tickets[writer_id] = secrets.token_bytes(TOKEN_BYTES)
        return encode(TcpOffer(self._host, self._port, ticket, self._pool.nbytes))

    def fence(self, writer_id: str, writer: Process) -> bool:
        self.forget(writer_id)
        with self._lock:
            return writer_id not in self._receivers.values()

    def forget(self, writer_id: str) -> None:
        with self._lock:
            self._tickets.pop(writer_id, None)
            for connection, owner in self._receivers.items():
                if owner == writer_id:
                    connection.stop()

    def connect(self, details: bytes) -> Link:
        offer = decode(details, TcpOffer)
        with ExitStack() as unless_all_connect:
            try:
                connections = [self._dial(offer, unless_all_connect) for _ in range(LANES)]
            except (OSError, UnicodeError, TransportError) as error:
                address = f"{offer.host}:{offer.port}"
                raise TransportError(f"{address} did not admit us: {error}") from error
            unless_all_connect.pop_all()
        return TcpLink(self._pool, offer.nbytes, connections)

    def stats(self) -> dict[str, int]:
        return {"tcp_connections": len(self._receivers)}

    def close(self) -> None:
        self._closed.set()
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        with self._lock:
            self._tickets.clear()
            for connection in self._receivers:
                connection.stop()

    def _sign(self, *parts: bytes) -> bytes:
        return hmac.digest(self._secret.encode(), b"".join(parts), "sha256")[:TOKEN_BYTES]

    def _dial(self, offer: TcpOffer, sockets: ExitStack) -> TcpConnection:
        sock = socket.create_connection((offer.host, offer.port), self._timeout_s)
        connection = TcpConnection(sockets.enter_context(sock), self._timeout_s)
        nonce = connection.receive(TOKEN_BYTES)
        connection.send(offer.ticket, self._sign(b"writer", nonce, offer.ticket))
        answer = connection.receive(TOKEN_BYTES)
        if not hmac.compare_digest(answer, self._sign(b"target", nonce, offer.ticket)):
            raise TransportError("it does not know this cluster's secret")
        return connection

    def _accept(self) -> None:
        while not self._closed.is_set():
            try:
                connection = TcpConnection(self._listener.accept()[0], self._timeout_s)
            except OSError:
                self._closed.wait(0.05)  # The process may be out of descriptors for a while.
                continue
            with self._lock:
                self._receivers[connection] = None
                strangers = [known for known, owner in self._receivers.items() if owner is None]
                for stranger in strangers[:-MAX_STRANGERS]:
                    stranger.stop()
            threading.Thread(target=self._serve, args=[connection], name="tcp", daemon=True).start()

    def _serve(self, connection: TcpConnection) -> None:
        try:
            self._admit(connection)
            self._receive(connection)
        except WireError as error:
            logger.warning("dropped a connection to port %d: %s", self._port, error)
        except (OSError, TransportError) as error:
            logger.debug("a connection to port %d ended: %s", self._port, error)
        finally:
            with self._lock:
                del self._receivers[connection]
            connection.socket.close()

    def _admit(self, connection: TcpConnection) -> None:
        nonce = secrets.token_bytes(TOKEN_BYTES)
        connection.send(nonce)
        ticket, proof = connection.receive(TOKEN_BYTES), connection.receive(TOKEN_BYTES)
        if not hmac.compare_digest(proof, self._sign(b"writer", nonce, ticket)):
            raise WireError("it does not know this cluster's secret")
        with self._lock:
            owners = [owner for owner, issued in self._tickets.items() if issued == ticket]
            if not owners:
                raise WireError("its pairing has ended")
            self._receivers[connection] = owners[0]
        connection.send(self._sign(b"target", nonce, ticket))
        connection.set_timeout(0)  # A writer may idle for any time, and a fence ends this wait.

    def _receive(self, connection: TcpConnection) -> None:
        staging = staging_for(self._pool)
        try:
            while True:
                (count,) = COUNT.unpack(connection.receive(COUNT.size))
                if count:
                    staging.write(self._receive_spans(connection, count), connection.fill)
                else:
                    staging.settle()
                    connection.send(RECEIPT)
        finally:
            staging.settle()

    def _receive_spans(self, connection: TcpConnection, count: int) -> np.ndarray:
        if count > BATCH_SPANS:
            raise WireError(f"a frame of {count} spans is over the limit of {BATCH_SPANS}")
        spans = np.frombuffer(connection.receive(count * 24), np.int64).reshape(count, 3)
        check_bounds(spans, TARGET, self._pool.nbytes)
        if not 0 < (total := spans[:, LENGTH].sum()) <= BATCH_BYTES:
            raise WireError(f"a frame of {total} bytes is empty or over the limit of {BATCH_BYTES}")
        return spans


class _Lane:
    """One of a link's connections."""

    def __init__(self, connection: TcpConnection) -> None:
        self.connection = connection

    def send(self, source: Pool, frames: list[np.ndarray], after: "Event | None") -> None:
        staging_for(source).read(frames, after, self._send_frame)
        self.connection.send(COUNT.pack(0))
        if self.connection.receive(1) != RECEIPT:
            raise TransportError("the target sent a malformed receipt")

    def _send_frame(self, batch: np.ndarray, views: list[memoryview]) -> None:
        self.connection.send(COUNT.pack(len(batch)) + batch.tobytes(), *views)


class TcpLink(ThreadedLink):
    """Deals a write's frames out over its lanes, which send in parallel."""

    def __init__(self, pool: Pool, target_bytes: int, connections: list[TcpConnection]) -> None:
        super().__init__(pool, target_bytes)
        self._lanes = [_Lane(connection) for connection in connections]
        self._lane_threads = ThreadPoolExecutor(LANES - 1, "tcp-lane")

    def _send(self, source: Pool, spans: np.ndarray, after: "Event | None") -> None:
        frames = list(batches(spans, BATCH_BYTES, BATCH_SPANS))
        others = [
            self._lane_threads.submit(self._lanes[lane].send, source, frames[lane::LANES], after)
            for lane in range(1, min(LANES, len(frames)))
        ]
        try:
            self._lanes[0].send(source, frames[::LANES], after)
        except BaseException:
            self._interrupt()
            raise
        finally:
            wait(others)  # The other lanes read the source until they return.
        for sent in others:
            sent.result()

    def _interrupt(self) -> None:
        for lane in self._lanes:
            lane.connection.stop()

    def _release(self) -> None:
        self._lane_threads.shutdown()
        while self._lanes:
            self._lanes.pop().connection.socket.close()
