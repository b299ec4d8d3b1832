"""A worker's end of the request plane: one port that others call, and the lines that it calls."""

import logging
from typing import Any, NamedTuple

import zmq

from protocol.errors import ConfigError, WireError
from protocol.kv_transfer.pairing import MAX_TP, PROBE_SLOTS
from protocol.requests import Message
from protocol.wire import MAX_FRAME_BYTES, Codec

log = logging.getLogger(__name__)

QUEUED_FRAMES = 10_000  # for each peer and direction
FRAMES_PER_RECEIVE = 256  # from each socket, so that a flood cannot starve the engine


class Address(NamedTuple):
    """Where to send: back to a caller of our port, or down a line of ours (with no identity)."""

    socket: zmq.Socket[bytes]
    identity: bytes | None = None


class ZmqChannel:
    """For one thread. Nothing blocks but `receive`, and that no longer than it is told."""

    def __init__(self, host: str, secret: str, accepts: Any) -> None:
        self.refused_frames = 0
        self._secret = secret
        self.accept(accepts)
        self._context = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, 1 + PROBE_SLOTS + MAX_TP)  # the port, peers and ranks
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
        """From now on, messages of this union. Any other counts as refused."""
        self._codec = Codec(self._secret, accepts)

    def wake_on(self, descriptor: int) -> None:
        """End a wait for messages once this is readable. Reading it is the caller's business."""
        self._poller.register(descriptor, zmq.POLLIN)

    def dial(self, address: str) -> Address:
        line = self._open(zmq.DEALER)
        line.connect(address)
        return Address(line)

    def hang_up(self, line: Address) -> None:
        self._poller.unregister(line.socket)
        line.socket.close()

    def send(self, to: Address, message: Message) -> bool:
        """False if the caller has gone, or its queue is full."""
        frame = self._codec.encode(message)
        try:
            if to.identity is not None:
                to.socket.send(to.identity, zmq.SNDMORE | zmq.DONTWAIT)
            to.socket.send(frame, zmq.DONTWAIT)
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EAGAIN, zmq.EHOSTUNREACH):
                raise
            return False
        return True

    def receive(self, timeout_s: float) -> list[tuple[Address, Any]]:
        messages = []
        for socket, _ in self._poller.poll(round(timeout_s * 1000)):
            for _ in range(0 if isinstance(socket, int) else FRAMES_PER_RECEIVE):
                try:
                    frames = socket.recv_multipart(zmq.DONTWAIT)
                except zmq.Again:
                    break
                sender = Address(socket, frames[0] if socket is self._port else None)
                try:
                    messages.append((sender, self._codec.decode(frames[-1])))
                except WireError as error:
                    self.refused_frames += 1
                    if self.refused_frames.bit_count() == 1:  # ever more rarely
                        log.warning("refused frame %d: %s", self.refused_frames, error)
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
