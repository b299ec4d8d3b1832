"""Every run of the real handoff state machines, for two requests that share a tiny pool.

The network is a set: a message, once sent, may be delivered any number of times, in any order, or
never. A write, once issued, lands at any later time, even after its writer has crashed, until the
target fences it. Either side may crash, and the receiver may give the sender up at any time.
"""

import copy
import functools
from collections import deque
from dataclasses import dataclass, field

import msgspec

from protocol.kv_transfer.handoff import (
    Abort,
    Action,
    Commit,
    Drained,
    Grant,
    Query,
    Receiver,
    Sender,
    TargetRows,
    Task,
    TransferRequest,
    TransferResult,
    Working,
)

POOL_PAGES = 2
_decode = functools.cache(
    msgspec.msgpack.Decoder(Grant | Query | Abort | Working | Commit | Drained).decode
)


def _clone(thing):
    """Two levels deep, which is all that is mutable. Much quicker than deepcopy."""
    clone = copy.copy(thing)
    for name, part in vars(thing).items() if thing is not None else ():
        if isinstance(part, dict):
            setattr(clone, name, {key: copy.copy(value) for key, value in part.items()})
        elif isinstance(part, list | set):
            setattr(clone, name, part.copy())
    return clone


class Violation(Exception):
    pass


@dataclass
class Job:
    request: str
    pages: tuple
    issued: int = 0
    stopped: bool = False


@dataclass
class World:
    receiver: Receiver | None
    sender: Sender | None
    unasked: list  # of (request, how many pages it needs)
    network: set = field(default_factory=set)
    memory: list = field(default_factory=lambda: [None] * POOL_PAGES)
    granted: dict = field(default_factory=dict)  # attempt -> (request, pages), until its RELEASE
    wanted: set = field(default_factory=set)  # attempts whose requests await an outcome
    verifying: set = field(default_factory=set)
    jobs: dict = field(default_factory=dict)
    in_flight: set = field(default_factory=set)  # (attempt, request, page)
    broken: bool = False
    fenced: bool = False
    lies: int = 1  # writes that may yet be lost or damaged while their completion is reported

    def key(self):
        machines = [getattr(machine, "__dict__", None) for machine in (self.receiver, self.sender)]
        rest = [sorted(part) if isinstance(part, set) else part for part in vars(self).values()]
        return repr([machines, rest[2:]])

    def after(self, move):
        world = _clone(self)
        world.receiver, world.sender = _clone(self.receiver), _clone(self.sender)
        getattr(world, move[0])(*move[1:])
        if world.receiver is not None:
            # No run is missed by repeating at once, since the network may withhold any message.
            world._carry_out(world.receiver.tick(now=0))
        world.network = {frame for frame in world.network if world._can_matter(_decode(frame))}
        if world.fenced:
            world.in_flight, world.lies = set(), 0
        return world

    def _can_matter(self, message):
        """Leaves out answers to closed attempts, and Working, which only puts off a deadline."""
        if isinstance(message, Grant | Query | Abort):
            return self.sender is not None
        return message.attempt in self.granted and not isinstance(message, Working)

    def moves(self):
        """Each is a method's name, and its arguments."""
        for frame in self.network:
            yield "deliver", frame
        for write in self.in_flight:
            yield "land", write
            if self.lies:
                yield "lose", write
        if self.receiver is not None:
            yield from self._receiver_moves()
        if self.sender is not None:
            yield ("crash_sender",)
            yield from (("work", attempt) for attempt in self.jobs)

    def _receiver_moves(self):
        yield ("crash_receiver",)
        yield ("fence",) if self.broken else ("break_off",)
        if self.unasked and not self.broken and len(self._free()) >= self.unasked[0][1]:
            yield ("grant",)
        yield from (("abort", attempt) for attempt in self.logits_indices)
        yield from (("verify", attempt) for attempt in self.verifying)

    def grant(self):
        request, needed = self.unasked.pop(0)
        pages = self._free()[:needed]
        order = TransferRequest(tokens=[ord(request)], targets=[TargetRows(0, len(pages), pages)])
        grant = self.receiver.grant(order, now=0)
        self.granted[grant.attempt] = request, tuple(pages)
        self.logits_indices.add(grant.attempt)
        self._carry_out([grant])

    def abort(self, attempt):
        self.logits_indices.remove(attempt)
        self._carry_out(self.receiver.abort(attempt))

    def verify(self, attempt):
        self.verifying.remove(attempt)
        sums = [repr(self.memory[page]).encode() for page in self.granted[attempt][1]]
        self._carry_out(self.receiver.verified(attempt, sums))

    def break_off(self):
        self.broken = True
        self._carry_out(self.receiver.break_off("lost"))

    def fence(self):
        self.fenced = True
        self._carry_out(self.receiver.fenced())

    def crash_receiver(self):
        """Its pool goes with it, but its messages still reach the sender."""
        self.receiver, self.fenced = None, True
        self.granted, self.logits_indices, self.verifying, self.unasked = {}, set(), set(), []
        self.memory, self.broken, self.lies = [], True, 0

    def crash_sender(self):
        self.sender, self.jobs = None, {}

    def deliver(self, frame):
        message = _decode(frame)
        if isinstance(message, Grant | Query | Abort):
            if self.sender is not None:
                self._carry_out(self.sender.receive(message), message)
        elif self.receiver is not None:
            self._carry_out(self.receiver.receive(message, now=0))

    def work(self, attempt):
        job = self.jobs[attempt]
        if not job.stopped and job.issued < len(job.pages):
            self.in_flight.add((attempt, job.request, job.pages[job.issued]))
            job.issued += 1
        elif not any(write[0] == attempt for write in self.in_flight):
            del self.jobs[attempt]
            sums = [repr(job.request).encode()] * len(job.pages)
            receipt = TransferResult(written=[(0, len(job.pages))], checksums=sums)
            done = (
                self.sender.drained(attempt)
                if job.stopped
                else self.sender.written(attempt, receipt)
            )
            self._carry_out(done)

    def land(self, write):
        self.in_flight.remove(write)
        attempt, request, page = write
        if attempt not in self.granted:
            raise Violation("a page was reused under a writer")
        self.memory[page] = request

    def lose(self, write):
        self.in_flight.remove(write)
        self.lies -= 1

    def _free(self):
        held = {page for _, pages in self.granted.values() for page in pages}
        return [page for page in range(POOL_PAGES) if page not in held]

    def _carry_out(self, effects, cause=None):
        for effect in effects:
            if isinstance(effect, Task):
                self._do(effect.duty, effect.attempt, cause)
            else:
                self.network.add(msgspec.msgpack.encode(effect))

    def _do(self, duty, attempt, cause):
        if duty in (Action.ACCEPT, Action.FAIL):
            if attempt not in self.logits_indices:
                raise Violation("a request got two outcomes")
            self.logits_indices.remove(attempt)
        if duty is Action.ACCEPT:
            request, pages = self.granted[attempt]
            if any(self.memory[page] != request for page in pages):
                raise Violation("a page was read unverified")
        elif duty is Action.VERIFY:
            self.verifying.add(attempt)
        elif duty is Action.RELEASE:
            if attempt in self.logits_indices | self.verifying:
                raise Violation("pages were released while they were awaited")
            del self.granted[attempt]
        elif duty is Action.START:
            self.jobs[attempt] = Job(
                chr(cause.order.tokens[0]), tuple(cause.order.targets[0].pages)
            )
        elif duty is Action.STOP:
            self.jobs[attempt].stopped = True


def explore(pages_needed=(2, 1), receiver_class=Receiver, sender_class=Sender):
    """Returns every reachable world, or raises a Violation with the moves that led to it."""
    start = World(
        receiver_class("p", repeat_s=0),
        sender_class("p"),
        list(zip("ab", pages_needed, strict=True)),
    )
    worlds, paths, queue = {start.key(): start}, {start.key(): []}, deque([start.key()])
    unaided = {}  # world -> those that lead to it with no crash, fence or change of mind
    while queue:
        key = queue.popleft()
        for move in worlds[key].moves():
            try:
                world = worlds[key].after(move)
            except Violation as violation:
                raise Violation(f"{violation} after {[*paths[key], move]}") from None
            if (following := world.key()) not in worlds:
                worlds[following], paths[following] = world, [*paths[key], move]
                queue.append(following)
            if _needs_no_luck(worlds[key], move[0]):
                unaided.setdefault(following, set()).add(key)

    settling = {key for key, world in worlds.items() if not world.granted}
    queue = deque(settling)
    while queue:
        earlier = unaided.get(queue.popleft(), set()) - settling
        settling |= earlier
        queue += earlier
    if stuck := [key for key in worlds if key not in settling]:
        raise Violation(f"pages leaked after {paths[stuck[0]]}")
    return list(worlds.values())


def _needs_no_luck(world, move):
    """With a live sender, pages must come back through messages alone."""
    if move == "break_off":
        return world.sender is None
    return move not in ("crash_sender", "crash_receiver", "abort", "lose")
