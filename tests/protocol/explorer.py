"""Every run of the real handoff state machines, for two requests that share a tiny pool.

The network is a set: a message, once sent, may be delivered any number of times, in any order, or
never. A write, once issued, lands at any later time, even after its writer has crashed, until the
target fences it. Either side may crash, and the receiver may give the sender up at any time.

A request stands for a handoff, or for a fetch in any direction: the machines know no roles. As the
holder of a fetch, the sender may refuse any grant, and may have the prefix again by the time that
the grant is repeated. Sending from host memory, it may also give up after any write.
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
    HandoffReceiver,
    HandoffSender,
    Query,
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


class StateGraph:
    """Every world that `start` can lead to, found breadth first, so a failing run is a short one.

    A world lists its `moves()`, gives the world `after(move)`, and has a `key()` that equals that
    of any world in the same state.
    """

    def __init__(self, start):
        self.worlds = [start]
        self._arrivals = [[]]  # Each world has the (world's index, move) pairs that lead to it.
        indices = {start.key(): 0}
        for index, world in enumerate(self.worlds):
            for move in world.moves():
                try:
                    following = world.after(move)
                except Violation as violation:
                    raise Violation(f"{violation} after {[*self._path(index), move]}") from None
                reached = indices.setdefault(following.key(), len(self.worlds))
                if reached == len(self.worlds):
                    self.worlds.append(following)
                    self._arrivals.append([])
                if reached != index:
                    self._arrivals[reached].append((index, move))

    def require_reachable(self, is_goal, is_allowed, complaint):
        """From every world, some goal must be reachable by allowed moves alone."""
        queue = deque(index for index, world in enumerate(self.worlds) if is_goal(world))
        stuck = set(range(len(self.worlds))) - set(queue)
        while queue:
            for earlier, move in self._arrivals[queue.popleft()]:
                if earlier in stuck and is_allowed(self.worlds[earlier], move):
                    stuck.remove(earlier)
                    queue.append(earlier)
        if stuck:
            raise Violation(f"{complaint} after {self._path(min(stuck))}")

    def _path(self, index):
        moves = []
        while index:
            index, move = self._arrivals[index][0]
            moves.insert(0, move)
        return moves


@dataclass
class Job:
    request: str
    pages: tuple
    issued: int = 0
    stopped: bool = False


@dataclass
class World:
    receiver: HandoffReceiver | None
    sender: HandoffSender | None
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
            if self.sender is not None and isinstance(_decode(frame), Grant):
                yield "refuse", frame
        for write in self.in_flight:
            yield "land", write
            if self.lies:
                yield "lose", write
        if self.receiver is not None:
            yield from self._receiver_moves()
        if self.sender is not None:
            yield ("crash_sender",)
            yield from (("work", attempt) for attempt in self.jobs)
            yield from (("give_up", n) for n, job in self.jobs.items() if not job.stopped)

    def _receiver_moves(self):
        yield ("crash_receiver",)
        yield ("fence",) if self.broken else ("break_off",)
        if self.unasked and not self.broken and len(self._free()) >= self.unasked[0][1]:
            yield ("grant",)
        yield from (("abort", attempt) for attempt in self.wanted)
        yield from (("verify", attempt) for attempt in self.verifying)
        yield from (("fail_to_verify", attempt) for attempt in self.verifying if self.lies)

    def grant(self):
        request, needed = self.unasked.pop(0)
        pages = self._free()[:needed]
        prompt = ord(request).to_bytes(4, "little")
        asked = TransferRequest(tokens=prompt, targets=[TargetRows(0, len(pages), pages)])
        grant = self.receiver.grant(asked, now=0)
        self.granted[grant.attempt] = request, tuple(pages)
        self.wanted.add(grant.attempt)
        self._carry_out([grant])

    def abort(self, attempt):
        self.wanted.remove(attempt)
        self._carry_out(self.receiver.abort(attempt))

    def verify(self, attempt):
        self.verifying.remove(attempt)
        sums = [repr(self.memory[page]).encode() for page in self.granted[attempt][1]]
        self._carry_out(self.receiver.verified(attempt, sums))

    def fail_to_verify(self, attempt):
        self.lies -= 1
        self.verifying.remove(attempt)
        self._carry_out(self.receiver.unverified(attempt, "a rank failed"))

    def break_off(self):
        self.broken = True
        self._carry_out(self.receiver.break_off("lost"))

    def fence(self):
        self.fenced = True
        self._carry_out(self.receiver.fenced())

    def crash_receiver(self):
        """Its pool goes with it, but its messages still reach the sender."""
        self.receiver, self.fenced = None, True
        self.granted, self.wanted, self.verifying, self.unasked = {}, set(), set(), []
        self.memory, self.broken, self.lies = [], True, 0

    def crash_sender(self):
        self.sender, self.jobs = None, {}

    def deliver(self, frame):
        message = _decode(frame)
        if isinstance(message, Grant | Query | Abort):
            if self.sender is not None:
                self._carry_out(self.sender.receive(message))
        elif self.receiver is not None:
            self._carry_out(self.receiver.receive(message, now=0))

    def refuse(self, frame):
        """The grant arrives while its prefix is not cached."""
        for effect in self.sender.receive(_decode(frame)):
            starts = isinstance(effect, Task) and effect.action is Action.START
            self._carry_out(self.sender.reject(effect.attempt, "aborted") if starts else [effect])

    def give_up(self, attempt):
        """A reload has failed, so the sender stops without being asked to."""
        self.jobs[attempt].stopped = True

    def work(self, attempt):
        job = self.jobs[attempt]
        if not job.stopped and job.issued < len(job.pages):
            self.in_flight.add((attempt, job.request, job.pages[job.issued]))
            job.issued += 1
        elif not any(write[0] == attempt for write in self.in_flight):
            del self.jobs[attempt]
            sums = [repr(job.request).encode()] * len(job.pages)
            result = TransferResult(written=[(0, len(job.pages))], checksums=sums)
            done = (
                self.sender.drained(attempt)
                if job.stopped
                else self.sender.written(attempt, result)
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

    def _carry_out(self, effects):
        for effect in effects:
            if isinstance(effect, Task):
                self._do(effect)
            else:
                self.network.add(msgspec.msgpack.encode(effect))

    def _do(self, task):
        action, attempt = task.action, task.attempt
        if action in (Action.ACCEPT, Action.FAIL):
            if attempt not in self.wanted:
                raise Violation("a request got two outcomes")
            self.wanted.remove(attempt)
        if action is Action.ACCEPT:
            request, pages = self.granted[attempt]
            if any(self.memory[page] != request for page in pages):
                raise Violation("a page was read unverified")
        elif action is Action.VERIFY:
            self.verifying.add(attempt)
        elif action is Action.RELEASE:
            if attempt in self.wanted | self.verifying:
                raise Violation("pages were released while they were awaited")
            del self.granted[attempt]
        elif action is Action.START:
            self.jobs[attempt] = Job(
                chr(task.request.tokens[0]), tuple(task.request.targets[0].pages)
            )
        elif action is Action.STOP and attempt in self.jobs:
            self.jobs[attempt].stopped = True


def explore(pages_needed=(2, 1), receiver_class=HandoffReceiver, sender_class=HandoffSender):
    """Returns every reachable world, or raises a Violation with the moves that led to it."""
    start = World(
        receiver_class("p", repeat_s=0),
        sender_class("p"),
        list(zip("ab", pages_needed, strict=True)),
    )
    graph = StateGraph(start)
    graph.require_reachable(lambda world: not world.granted, _needs_no_luck, "pages leaked")
    return graph.worlds


def _needs_no_luck(world, move):
    """With a live sender, pages must come back through messages alone."""
    if move[0] == "break_off":
        return world.sender is None
    return move[0] not in ("crash_sender", "crash_receiver", "abort", "lose", "give_up")
