"""Every run of the real pairing machines, with the real handoff machines inside them.

The network is a set: a message, once sent, may be delivered any number of times, in any order, or
never. A rank op finishes at any later time. A write lands at any later time, even after it has
failed or its writer has crashed, until the target fences it. Time-outs, departure, revocation and
retirement may come at any moment, and a run has a limited number of faults besides.

The clock stands at zero. Time passes by giving a machine shorter limits for one tick.
"""

import copy
import functools
from dataclasses import dataclass

from msgspec.structs import replace

from protocol.config import HandoffConfig
from protocol.kv_transfer import handoff, pairing, rank_ops
from protocol.kv_transfer.handoff import Action, Task
from protocol.kv_transfer.holder_pairing import HolderIdentity, HolderPairing, HolderState
from protocol.kv_transfer.rank_ops import RankResult
from protocol.kv_transfer.receiver_pairing import ReceiverPairing, ReceiverState
from protocol.layout import KVCacheGroup, PoolLayout
from tests.protocol.explorer import StateGraph, Violation

PATIENT = HandoffConfig(repeat_s=0)
LIMITS = {
    "patient": PATIENT,
    "probe due": replace(PATIENT, proof_interval_s=0),
    "overdue": replace(PATIENT, peer_timeout_s=-1, drain_timeout_s=-1, proof_interval_s=0.5),
}
GROUP = KVCacheGroup(name="kv", heads=1, layers=1, parts=1, row_bytes=4, rows_per_page=1)
IDENTITY = HolderIdentity({}, PoolLayout((GROUP,), (1,)), [b"process"], b"pattern")
_DOWN = (
    ReceiverState.CLOSING,
    ReceiverState.FENCING,
    ReceiverState.WRITER_STOPPED,
    ReceiverState.RESTING,
)
TO_HOLDER = (
    pairing.Hello
    | pairing.Open
    | pairing.Probe
    | pairing.Close
    | handoff.Grant
    | handoff.Query
    | handoff.Abort
)


class Interned:
    """Equal values share one instance, so that worlds are cheap to copy and to compare."""

    def __init__(self, value):
        self.value = value

    def __repr__(self):
        return repr(self.value)


_interned = {}


def intern(value):
    key = value
    if isinstance(value, ReceiverPairing | HolderPairing):
        key = type(value), id(type(value)), vars(value) | {"handoffs": vars(value.handoffs)}
    return _interned.setdefault(repr(key), Interned(value))


@functools.cache
def call(machine, method, arguments, limits="patient"):
    """Runs a method on a copy of a machine, and returns that copy and the effects."""
    clone = copy.deepcopy(machine.value)
    clone._config = LIMITS[limits]
    values = [each.value if isinstance(each, Interned) else each for each in arguments]
    effects = functools.reduce(getattr, method.split("."), clone)(*values)
    # The reason for closing decides nothing, and would multiply the states.
    clone._config, clone.status = PATIENT, replace(clone.status, detail="", transport=None)
    effects = effects if isinstance(effects, list) else [effects]
    effects = [replace(e, reason="") if isinstance(e, pairing.Closed) else e for e in effects]
    return intern(clone), [intern(effect) for effect in effects]


@functools.cache
def hello(generation):
    fields = {"receiver": "receiver", "fingerprint": {}, "tp": 1, "heads": (1,)}
    return intern(pairing.Hello(pairing=str(generation), generation=generation, **fields))


@functools.cache
def new_holder_machine(holder_class, generation):
    return intern(holder_class(hello(generation).value, IDENTITY, PATIENT))


@functools.cache
def no_such_pairing(id):
    return intern(pairing.Closed(pairing=id, reason="", drained=False))


REQUEST = intern(handoff.TransferRequest(targets=[handoff.TargetRows(0, 1, [0])]))
RESULT = intern(handoff.TransferResult(written=[(0, 1)], checksums=[b"sum"]))
RIGHT_SUMS, WRONG_SUMS = intern([b"sum"]), intern([b"other"])
FAILED = intern([RankResult(error="failed")])
SUCCEEDED = intern([RankResult(links={0: ("tcp", "why")})])
SLOT_WITH = {True: intern([RankResult(data=[b"pattern"])]), False: intern([RankResult(data=[b""])])}


@dataclass(frozen=True)
class Scenario:
    pairings: int = 1
    grants: int = 1  # At most one is made in each pairing, so its attempt is number 0.
    probes: int = 1  # This many are made in each pairing.
    faults: int = 1
    receiver_class: type = ReceiverPairing
    holder_class: type = HolderPairing


class World:
    """Both workers and what lies between them. Every attribute is hashable and immutable."""

    def __init__(self, scenario):
        self.scenario = scenario
        self.network = frozenset()
        self.faults, self.grants = scenario.faults, scenario.grants
        self.troubled = False  # Something other than the loss of messages has gone wrong.
        self.excused = False  # Something has happened that justifies a fence.

        self.receiver = intern(scenario.receiver_class("holder", 1, (1,), PATIENT))
        self.generation = 0
        self.receiver_op = None
        self.leaving = False
        self.granted = None  # This pairing holds the only page, until its RELEASE.
        self.verifying = False
        self.fenced = frozenset()
        self.slot_filled = False
        self.probe_landed = False  # A probe has landed since this round of probing began.
        self.proven = None  # This pairing has had a probe verified.

        self.crashed = self.retiring = False
        # These hold pairs, of a pairing's id and its machine, its rank op or its job's stage.
        self.holders = self.holder_ops = self.jobs = frozenset()
        self.writes = frozenset()  # These pairings have a write of pages in flight.

    def key(self):
        return tuple(vars(self).values())[1:]

    def after(self, move):
        world = World.__new__(World)
        vars(world).update(vars(self))
        getattr(world, move[0])(*move[1:])
        if world.receiver.value.status.healthy and world.proven != world.receiver.value.id:
            raise Violation("a pair was healthy without a verified probe")
        world._forget_what_cannot_matter()
        return world

    def _forget_what_cannot_matter(self):
        """Merges worlds that differ only in records that no later move or check reads."""
        receiver = self.receiver.value
        self.network = frozenset(filter(self._can_matter, self.network))
        if not (self.granted or self.grants):
            self.excused = False
        if receiver.state in _DOWN and self.generation:
            self.proven = None
            if self.leaving or self.generation == self.scenario.pairings:
                self.leaving, self.slot_filled, self.probe_landed = True, False, False
                self.grants = 0
        if self.crashed or str(self.scenario.pairings) in dict(self.holders):
            self.retiring = False

    def _can_matter(self, message):
        """Leaves out what can never be delivered, and Working, which only puts off a deadline."""
        if isinstance(message.value, TO_HOLDER):
            return not self.crashed
        receiver = self.receiver.value
        current = (
            message.value.pairing == receiver.id and receiver.state is not ReceiverState.RESTING
        )
        return current and not isinstance(message.value, handoff.Working)

    def moves(self):
        """Each is a method's name, and its arguments."""
        yield from (("deliver", message) for message in self.network)
        yield from (("land", id) for id in self.writes)
        yield from self._receiver_moves()
        yield from self._holder_moves()
        if self.faults:
            yield ("lose_every_message",)

    def _receiver_moves(self):
        receiver = self.receiver.value
        if receiver.may_greet(0):
            if not self.leaving and self.generation < self.scenario.pairings:
                yield ("greet",)
            return
        yield from (("tick",), ("time_out",), ("retire_receiver",), ("revoke_or_lose_holder",))
        if receiver.state is ReceiverState.LINKED and receiver._probes < self.scenario.probes:
            yield ("probe_again",)
        if receiver.status.healthy and self.grants and not receiver.handoffs._next_attempt:
            yield ("grant",)
        if self.granted:
            yield ("abort",)
        for fault in (False, True)[: 1 + bool(self.faults)]:
            if self.receiver_op:
                yield "finish_receiver_op", fault
            if self.verifying:
                yield "verify", fault

    def _holder_moves(self):
        if self.crashed:
            return
        yield ("retire_holder",)
        yield from (("time_out_holder", id) for id, _ in self.holders)
        yield from (("finish_holder_op", id, "well") for id, _ in self.holder_ops)
        yield from (("work", id) for id, _ in self.jobs)
        for id, _ in self.jobs:
            disconnected = dict(self.holders)[id].value.state is HolderState.DISCONNECTED
            if id in self.writes and (self.faults or disconnected):
                yield "fail_write", id, not disconnected
        if self.faults:
            yield ("crash_holder",)
            for id, _ in self.holder_ops:
                yield "finish_holder_op", id, "with an error"
                yield "finish_holder_op", id, "without writing"

    # The network and the links

    def deliver(self, message):
        id = message.value.pairing
        if not isinstance(message.value, TO_HOLDER):
            return self._on_receiver("receive", message, 0)
        known = dict(self.holders)
        # As in Holder, only the newest pairing is accepted, and it closes the earlier ones.
        newest = all(int(other) < int(id) for other in known)
        if isinstance(message.value, pairing.Hello) and newest and not self.retiring:
            for other in known:
                self._on_holder(other, "close", "it paired again")
            self._set("holders", id, new_holder_machine(self.scenario.holder_class, int(id)))
        elif id not in known:
            self.network |= {no_such_pairing(id)}
            return None
        return self._on_holder(id, "receive", message, 0)

    def lose_every_message(self):
        self.network, self.faults = frozenset(), self.faults - 1

    def land(self, id):
        self.writes -= {id}
        if id != self.granted and id not in self.fenced:
            raise Violation("a page was reused under a writer")

    # The receiver

    def greet(self):
        self.generation += 1
        self.excused = self.crashed
        self._on_receiver("greet", hello(self.generation), 0)

    def tick(self):
        self._on_receiver("tick", 0)

    def probe_again(self):
        self.probe_landed = False
        self._on_receiver("tick", 0, limits="probe due")

    def time_out(self):
        self.troubled = True
        self.excused |= self.receiver.value.state is ReceiverState.CLOSING
        self._on_receiver("tick", 0, limits="overdue")

    def retire_receiver(self):
        self.troubled = self.leaving = True
        self._on_receiver("close", "stop", 0)

    def revoke_or_lose_holder(self):
        """Receiver makes the same call for a revocation and for a peer's departure."""
        self.troubled = self.excused = True
        self._on_receiver("close", "stop", 0, False, True)

    def grant(self):
        self.grants, self.granted = self.grants - 1, self.receiver.value.id
        self._on_receiver("handoffs.grant", REQUEST, 0)

    def abort(self):
        self._on_receiver("handoffs.abort", 0)

    def verify(self, fault):
        self._count(fault)
        self.verifying = False
        self._on_receiver("handoffs.verified", 0, WRONG_SUMS if fault else RIGHT_SUMS)

    def finish_receiver_op(self, fault):
        self._count(fault)
        op, self.receiver_op, results = self.receiver_op.value, None, SUCCEEDED
        if fault:
            results = FAILED
        elif isinstance(op, rank_ops.Fence):
            self.fenced |= {op.pairing}
        elif isinstance(op, rank_ops.ClearProbe):
            self.slot_filled = self.probe_landed = False
        elif isinstance(op, rank_ops.ReadProbe):
            results = SLOT_WITH[self.slot_filled]
            self.proven = self.receiver.value.id if self.probe_landed else None
        self._on_receiver("ranks_done", results, 0)

    def _on_receiver(self, method, *arguments, limits="patient"):
        self.receiver, effects = call(self.receiver, method, arguments, limits)
        for interned in effects:
            match effect := interned.value:
                case pairing.PairMessage():
                    self.network |= {interned}
                case Task(action=Action.VERIFY):
                    self.verifying = True
                case Task(action=Action.RELEASE):
                    self._release()
                case rank_ops.Fence() if not (self.granted and self.excused):
                    raise Violation("a writer was fenced without need")
                case rank_ops.Forget() if self.granted:
                    raise Violation("a writer was forgotten while it held a grant")
                case _ if not isinstance(effect, Task):
                    self.receiver_op = None if isinstance(effect, rank_ops.Forget) else interned

    def _release(self):
        id, self.granted = self.granted, None
        may_write = id in self.writes or (id, "computing") in self.jobs
        if may_write and id not in self.fenced:
            raise Violation("pages were released before their writer had drained or was fenced")
        if self.verifying:
            raise Violation("pages were released under their checksums")

    # The holder

    def retire_holder(self):
        self.troubled = self.retiring = True
        for id, _ in self.holders:
            self._on_holder(id, "drain", "stop")

    def time_out_holder(self, id):
        """The departure of the receiver has the same effect."""
        self.troubled = True
        self._on_holder(id, "tick", 0, False, limits="overdue")

    def crash_holder(self):
        self._count(True)
        self.crashed = True
        self.holders = self.holder_ops = self.jobs = frozenset()

    def finish_holder_op(self, id, how):
        self._count(how != "well")
        op = dict(self.holder_ops)[id].value
        self._set("holder_ops", id, None)
        if isinstance(op, rank_ops.WriteProbe) and how == "well":
            self.slot_filled = self.probe_landed = True
        self._on_holder(id, "ranks_done", FAILED if how == "with an error" else SUCCEEDED)

    def work(self, id):
        stage = dict(self.jobs)[id]
        if stage == "computing":
            self.writes |= {id}
            self._set("jobs", id, "writing")
        elif stage == "failed" or id not in self.writes:
            self._set("jobs", id, None)
            self._on_holder(id, "attempt_ended", 0, RESULT if stage == "writing" else None)

    def fail_write(self, id, fault):
        """The write stays in flight, since its bytes may still land."""
        self._count(fault)
        self.excused = True
        self._set("jobs", id, "failed")
        self._on_holder(id, "fail", "failed")

    def _on_holder(self, id, method, *arguments, limits="patient"):
        machine, effects = call(dict(self.holders)[id], method, arguments, limits)
        self._set("holders", id, machine)
        for interned in effects:
            match effect := interned.value:
                case pairing.PairMessage():
                    self.network |= {interned}
                case Task(action=Action.START):
                    self._set("jobs", id, "computing")
                case Task(action=Action.STOP):
                    if dict(self.jobs)[id] != "failed":
                        self._set("jobs", id, "stopped")
                case _:
                    disconnects = isinstance(effect, rank_ops.Disconnect)
                    self._set("holder_ops", id, None if disconnects else interned)

    def _set(self, name, id, value):
        others = {pair for pair in getattr(self, name) if pair[0] != id}
        setattr(self, name, frozenset(others if value is None else others | {(id, value)}))

    def _count(self, fault):
        if fault:
            self.faults -= 1
            self.troubled = self.excused = True


def explore(**scenario):
    """Returns every reachable world, or raises a Violation with the moves that led to it."""
    graph = StateGraph(World(Scenario(**scenario)))
    graph.require_reachable(_has_ended, _needs_no_luck, "a pairing could not end")
    graph.require_reachable(
        lambda world: world.troubled or world.receiver.value.status.healthy,
        lambda world, move: move[0] in ("greet", "deliver", "tick") or _finishes_well(move),
        "lost messages kept the workers from pairing",
    )
    return graph.worlds


def _has_ended(world):
    closed = all(machine.value.state is HolderState.CLOSED for _, machine in world.holders)
    return closed and world.receiver.value.state is ReceiverState.RESTING and not world.granted


def _finishes_well(move):
    return move[0] in ("finish_receiver_op", "finish_holder_op", "verify") and (
        move[-1] in (False, "well")
    )


def _needs_no_luck(world, move):
    """Two live workers must part through messages alone, with no time-out."""
    if move[0] == "time_out":
        return world.crashed
    if move[0] == "time_out_holder":
        receiver = world.receiver.value
        return receiver.id != move[1] or receiver.state is ReceiverState.RESTING
    return move[0] in ("deliver", "tick", "land", "work", "retire_receiver") or _finishes_well(move)
