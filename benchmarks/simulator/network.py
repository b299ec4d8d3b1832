"""Carries messages as objects. Those between workers may be lost, late or repeated."""

import asyncio
from collections.abc import Callable
from typing import Any

from benchmarks.simulator.faults import Faults
from protocol.requests import Message
from router.routing.link import LinkOwner

Deliver = Callable[["Line", Any], None]


class Line:
    """One end of a connection, which stands for an `Address`."""

    far: "Line"

    def __init__(self, deliver: Deliver, reliable: bool) -> None:
        self.deliver: Deliver | None = deliver  # It is None once this end has hung up.
        self.reliable = reliable

    def arrive(self, message: Message) -> None:
        if self.deliver:
            self.deliver(self, message)


class Network:
    """Knows every worker's port."""

    def __init__(self, faults: Faults) -> None:
        self.ports: dict[str, Channel] = {}
        self._faults = faults
        self._loop = asyncio.get_running_loop()

    def connect(self, address: str, deliver: Deliver, reliable: bool) -> Line:
        near, far = Line(deliver, reliable), Line(self.ports[address].deliver, reliable)
        near.far, far.far = far, near
        return near

    def carry(self, line: Line, message: Message) -> None:
        faults, arrive = self._faults, line.far.arrive
        if not line.reliable:
            if faults.strikes("lost message"):
                return
            if faults.strikes("repeated message"):
                self._loop.call_later(faults.delay(), arrive, message)
            if faults.strikes("late message"):
                self._loop.call_later(faults.delay(), arrive, message)
                return
        self._loop.call_soon(arrive, message)


class Channel:
    """Stands for a worker's `ZmqChannel`."""

    refused_frames = 0

    def __init__(self, network: Network, address: str, wake: Callable[[], None]) -> None:
        self.address = address
        self.routers: list[RouterLink] = []
        self.closed = False
        self._network, self._wake = network, wake
        self._inbox: list[tuple[Line, Message]] = []
        self._accepts: Any = ()
        network.ports[address] = self

    def accept(self, accepts: Any) -> None:
        self._accepts = accepts

    def dial(self, address: str) -> Line:
        return self._network.connect(address, self.deliver, reliable=False)

    def hang_up(self, line: Line) -> None:
        line.deliver = None

    def send(self, to: Line, message: Message) -> bool:
        self._network.carry(to, message)
        return True

    def deliver(self, sender: Line, message: Message) -> None:
        if not self.closed and isinstance(message, self._accepts):
            self._inbox.append((sender, message))
            self._wake()

    def receive(self, timeout_s: float) -> list[tuple[Line, Message]]:
        messages, self._inbox = self._inbox, []
        return messages

    def close(self) -> None:
        self.closed = True
        for router in self.routers:
            asyncio.get_running_loop().call_soon(router.lose)


class RouterLink:
    """A `WorkerLink`. As over TCP, its messages arrive in order until the worker is gone."""

    def __init__(self, network: Network, address: str, owner: LinkOwner) -> None:
        self.up = False
        self._network, self._owner, self._port = network, owner, network.ports[address]
        self._line = network.connect(address, lambda _, sent: owner.received(sent), reliable=True)
        self._port.routers.append(self)
        asyncio.get_running_loop().call_soon(self._connect)

    def send(self, message: Message) -> None:
        self._network.carry(self._line, message)

    def close(self) -> None:
        self.up, self._line.deliver = False, None

    def lose(self) -> None:
        if self.up:
            self.close()
            self._owner.disconnected()

    def _connect(self) -> None:
        if self._line.deliver and not self._port.closed:
            self.up = True
            self._owner.connected()
