"""One connection to one worker, driven by the event loop's callbacks."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Protocol

import zmq
from zmq.utils.monitor import recv_monitor_message

from protocol.errors import WireError
from protocol.requests import CacheEvents, CommandDone, Message, Outputs
from protocol.wire import MAX_FRAME_BYTES, Codec

logger = logging.getLogger(__name__)

RECONNECT_S = 0.2
# One worker's frames get this much of each turn of the event loop.
_FRAMES_PER_TURN, _READ_S = 16, 0.005
_OPTIONS = {
    zmq.LINGER: 0,
    zmq.MAXMSGSIZE: MAX_FRAME_BYTES,
    zmq.SNDHWM: 1 << 16,
    zmq.RCVHWM: 1 << 16,
    # libzmq's own thread answers heartbeats, so they detect a cut cable but spare a busy worker.
    # With PoisonRequestGuard's wait for a verdict, a vanished node's streams move within 5 s.
    # They are no more frequent, since one a second to 1,024 schedulers takes about 3% of a core.
    zmq.HEARTBEAT_IVL: 1_000,
    zmq.HEARTBEAT_TIMEOUT: 2_000,
}
_EVENTS, _READABLE = int(zmq.EVENTS), int(zmq.POLLIN)


class LinkOwner(Protocol):
    """The callbacks through which a link reports."""

    def connected(self) -> None: ...
    def disconnected(self) -> None: ...
    def received(self, message: Outputs | CacheEvents | CommandDone) -> None: ...


class WorkerLink(Protocol):
    """What the router needs of a connection to a worker. The simulator has its own kind."""

    up: bool

    def send(self, message: Message) -> None: ...
    def close(self) -> None: ...


Connect = Callable[[str, LinkOwner], WorkerLink]  # It takes the worker's address.


@contextmanager
def open_links(secret: str) -> Iterator[Connect]:
    """Yield a function that opens links. Their sockets are closed at the end."""
    context: zmq.Context = zmq.Context()
    context.set(zmq.MAX_SOCKETS, 1 << 14)
    try:
        yield partial(ZmqLink, context, Codec(secret, Outputs | CacheEvents | CommandDone))
    finally:
        context.destroy(linger=0)


class ZmqLink:
    """A ZeroMQ connection to one worker, which reconnects until it is closed.

    Each connection gets a new socket, so nothing meant for one can reach the next.
    """

    def __init__(self, context: zmq.Context, codec: Codec, address: str, owner: LinkOwner) -> None:
        self.up = False
        self._context = context
        self._codec = codec
        self._address = address
        self._owner = owner
        self._loop = asyncio.get_running_loop()
        self._socket: zmq.Socket | None = None
        self._pending: asyncio.Handle | None = None
        self._open()

    def send(self, message: Message) -> None:
        """If the message cannot be sent, the owner hears `disconnected` later."""
        if self._socket is None:
            return
        try:
            self._socket.send(self._codec.encode(message), zmq.NOBLOCK)
        except zmq.Again:
            self._soon(self._reconnect)
        # The socket's descriptor is edge-triggered, and sending may have consumed an edge.
        if self._pending is None:
            self._soon(self._read)

    def close(self) -> None:
        self.up = False
        if self._pending:
            self._pending.cancel()
            self._pending = None
        if self._socket:
            self._socket.disable_monitor()
            for socket in self._socket, self._monitor:
                self._loop.remove_reader(socket.fileno())
                socket.close(linger=0)
            self._socket = None

    def _open(self) -> None:
        self._pending = None
        self._socket = socket = self._context.socket(zmq.DEALER)
        for option, value in _OPTIONS.items():
            socket.set(option, value)
        socket.set(zmq.IPV6, "[" in self._address)
        self._monitor = socket.get_monitor_socket(
            zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED,
            f"inproc://monitor-{id(self)}-{self._loop.time()}",
        )
        self._loop.add_reader(socket.fileno(), self._read)
        self._loop.add_reader(self._monitor.fileno(), self._watch)
        self._watch()  # Reading the events once arms the edge-triggered descriptor.
        socket.connect(self._address)

    def _soon(self, action: Callable[[], None]) -> None:
        def run() -> None:
            self._pending = None
            action()

        if self._pending:
            self._pending.cancel()
        self._pending = self._loop.call_soon(run)

    def _reconnect(self) -> None:
        was_up = self.up
        self.close()
        self._pending = self._loop.call_later(RECONNECT_S, self._open)
        if was_up:
            self._owner.disconnected()

    def _watch(self) -> None:
        while self._socket and _has_frame(self._monitor):
            if recv_monitor_message(self._monitor)["event"] == zmq.EVENT_DISCONNECTED:
                self._read()
                self._reconnect()
            else:
                self.up = True
                self._owner.connected()

    def _read(self) -> None:
        ends_at = self._loop.time() + _READ_S
        for _ in range(_FRAMES_PER_TURN):
            if self._socket is None or not _has_frame(self._socket):
                return
            try:
                message = self._codec.decode(self._socket.recv(copy=False).buffer)
            except WireError as error:
                # Tokens may be missing now, so its requests cannot go on over this connection.
                logger.error("dropping the connection to %s: %s", self._address, error)
                self._reconnect()
                return
            self._owner.received(message)
            if self._loop.time() > ends_at:
                break
        if self._pending is None:
            self._soon(self._read)


def _has_frame(socket: zmq.Socket) -> bool:
    return bool(socket.get(_EVENTS) & _READABLE)  # type: ignore[operator]
