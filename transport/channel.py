"""A worker's ZMQ sockets: one port that others connect to, and one for each peer that it dials."""

import logging
from typing import Any, NamedTuple

import zmq

from protocol.errors import ConfigError, WireError
from protocol.kv_transfer.pairing import MAX_TP, PROBE_SLOTS
from protocol.requests import Message
from protocol.wire import MAX_FRAME_BYTES, Codec

log = logging.getLogger(__name__)

QUEUED_FRAMES = 10_000  # This bound applies to each peer and direction.
# These bound each socket's share, so a flood cannot starve the engine.
FRAMES_PER_RECEIVE, BYTES_PER_RECEIVE = 256, 1 << 20


class Address(NamedTuple):
    """A destination: a caller of our port, or, with no identity, a socket that we dialled."""

    socket: zmq.Socket[bytes]
    identity: bytes | None = None


class ZmqChannel:
    """Sends and receives signed messages on one thread. Only `receive` blocks, up to a time-out."""

    def __init__(self, host: str, secret: str, accepts: Any) -> None:
        self.refused_frames = 0
        self._secret = secret
        self.accept(accepts)
        self._context = zmq.Context()
        # There is a socket for the port, for each peer and for each rank.
        self._context.set(zmq.MAX_SOCKETS, 1 + PROBE_SLOTS + MAX_TP)
        self._poller = zmq.Poller()
        self._port = self._open(zmq.ROUTER)
        self._port.setsockopt(zmq.ROUTER_MANDATORY, 1)
        try:
            self._port.bind(f"tcp://{host}:0")
        except zmq.ZMQError as error:
            self.close()
            raise ConfigError(f"cannot listen on {host}: {error}") from error
        self.address = self._port.getsockopt_string(zmq.LAST_ENDPOINT)

    def accept(self, accepts: Any) -> None:
        """Accept messages of this union from now on. Any other counts as refused."""
        self._codec = Codec(self._secret, accepts)

    def wake_on(self, descriptor: int) -> None:
        """Make `receive` return once this descriptor is readable. The caller must read it."""
        self._poller.register(descriptor, zmq.POLLIN)

    def dial(self, address: str) -> Address:
        socket = self._open(zmq.DEALER)
        socket.connect(address)
        return Address(socket)

    def hang_up(self, peer: Address) -> None:
        self._poller.unregister(peer.socket)
        peer.socket.close()

    def send(self, to: Address, message: Message) -> bool:
        """Return False if the recipient has gone, or its queue is full."""
        frame = self._codec.encode(message)
        try:
            if to.identity is not None:
                to.socket.send(to.identity, zmq.SNDMORE | zmq.DONTWAIT)
            to.socket.send(frame, zmq.DONTWAIT, copy=False)  # A frame can have megabytes.
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EAGAIN, zmq.EHOSTUNREACH):
                raise
            return False
        return True

    def receive(self, timeout_s: float) -> list[tuple[Address, Any]]:
        messages = []
        for socket, _ in self._poller.poll(round(timeout_s * 1000)):
            nbytes = 0
            for _ in range(0 if isinstance(socket, int) else FRAMES_PER_RECEIVE):
                try:
                    frames = socket.recv_multipart(zmq.DONTWAIT, copy=False)
                except zmq.Again:
                    break
                sender = Address(socket, frames[0].bytes if socket is self._port else None)
                try:
                    messages.append((sender, self._codec.decode(frames[-1].buffer)))
                except WireError as error:
                    self.refused_frames += 1
                    if self.refused_frames.bit_count() == 1:  # Only powers of two are logged.
                        log.warning("refused frame %d: %s", self.refused_frames, error)
                if (nbytes := nbytes + len(frames[-1])) >= BYTES_PER_RECEIVE:
                    break
        return messages

    def close(self) -> None:
        self._context.destroy(linger=0)

    def _open(self, kind: int) -> zmq.Socket[bytes]:
        socket = self._context.socket(kind)
        socket.setsockopt(zmq.LINGER, 0)
        socket.setsockopt(zmq.MAXMSGSIZE, MAX_FRAME_BYTES)
        socket.setsockopt(zmq.SNDHWM, QUEUED_FRAMES)
        socket.setsockopt(zmq.RCVHWM, QUEUED_FRAMES)
        self._poller.register(socket, zmq.POLLIN)
        return socket
