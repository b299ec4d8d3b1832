import pytest
from msgspec.structs import replace

from protocol.kv_transfer import pairing, rank_ops
from protocol.kv_transfer.holder_pairing import HolderPairing, HolderState
from protocol.kv_transfer.receiver_pairing import ReceiverPairing, ReceiverState
from tests.protocol.explorer import Violation
from tests.protocol.pairing_explorer import explore


def test_no_run_of_a_pairing_frees_a_page_under_its_writer_or_fails_to_end():
    worlds = explore()
    assert {world.receiver.value.state for world in worlds} == set(ReceiverState)
    states = {machine.value.state for world in worlds for _, machine in world.holders}
    assert states == set(HolderState)
    assert any(world.writes and world.fenced and not world.granted for world in worlds)


def test_every_probe_of_a_pairing_is_verified_anew():
    worlds = explore(grants=0, probes=2)
    assert any(world.slot_filled and not world.probe_landed for world in worlds)


def test_nothing_of_an_earlier_pairing_disturbs_the_next():
    worlds = explore(pairings=2, faults=0)
    assert any(world.proven == "2" and "1" in world.writes for world in worlds)


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("scenario", [{"faults": 2, "probes": 2}, {"pairings": 2}])
def test_longer_runs(scenario):
    assert any(world.fenced and not world.faults for world in explore(**scenario))


class TakesATimeOutForAFence(ReceiverPairing):
    def _continue_closing(self, now):
        effects = super()._continue_closing(now)
        return effects + (self.handoffs.fenced() if self.state is ReceiverState.FENCING else [])


class TrustsEveryClosed(ReceiverPairing):
    def receive(self, message, now):
        if isinstance(message, pairing.Closed):
            message = replace(message, drained=True)
        return super().receive(message, now)


class IgnoresAFailedFence(ReceiverPairing):
    def ranks_done(self, results, now):
        fencing = self.state is ReceiverState.FENCING
        return super().ranks_done([rank_ops.RankResult()] if fencing else results, now)


class NeverFences(ReceiverPairing):
    def tick(self, now):
        return [effect for effect in super().tick(now) if not isinstance(effect, rank_ops.Fence)]


class FencesWithoutWaiting(ReceiverPairing):
    def close(self, reason, now, refused=False, fence_now=False):
        return super().close(reason, now, refused, fence_now=True)


class TrustsTheAck(ReceiverPairing):
    def _check_probe(self, slots, now):
        return super()._check_probe([rank_ops.RankResult(data=[self._pattern])], now)


class ClearsTheSlotOnlyOnce(ReceiverPairing):
    def _enter(self, state, now, awaited=None):
        effects = super()._enter(state, now, awaited)
        skips = state is ReceiverState.CLEARING and self._probes
        return self.ranks_done([rank_ops.RankResult()], now) if skips else effects


class NeverRepeatsItself(ReceiverPairing):
    def tick(self, now):
        return [effect for effect in super().tick(now) if not isinstance(effect, pairing.Open)]


class ConfirmsBeforeItHasDrained(HolderPairing):
    def drain(self, reason, refused=False):
        closed = pairing.Closed(pairing=self.id, reason=reason, drained=self._drained)
        return [*super().drain(reason, refused), closed]


class HidesAFailedWrite(HolderPairing):
    def fail(self, reason, refused=False):
        return self.close(reason, refused)


class CallsAFailedWriteDrained(HolderPairing):
    def attempt_ended(self, attempt, result):
        return super().attempt_ended(attempt, result) + self.handoffs._report(attempt)


class AcceptsAGrantAfterClosing(HolderPairing):
    def receive(self, message, now):
        if self.state is HolderState.CLOSED and hasattr(message, "request"):
            return self.handoffs.receive(message)
        return super().receive(message, now)


class SaysClosedOnlyOnce(HolderPairing):
    def receive(self, message, now):
        return [] if self.state is HolderState.CLOSED else super().receive(message, now)


@pytest.mark.parametrize(
    ("planted", "found"),
    [
        (TakesATimeOutForAFence, "released before their writer had drained"),
        (TrustsEveryClosed, "released before their writer had drained"),
        (IgnoresAFailedFence, "released before their writer had drained"),
        (NeverFences, "could not end"),
        (FencesWithoutWaiting, "fenced without need"),
        (TrustsTheAck, "healthy without a verified probe"),
        (ClearsTheSlotOnlyOnce, "healthy without a verified probe"),
        (NeverRepeatsItself, "kept the workers from pairing"),
        (ConfirmsBeforeItHasDrained, "released before their writer had drained"),
        (HidesAFailedWrite, "released before their writer had drained"),
        (CallsAFailedWriteDrained, "released before their writer had drained"),
        (AcceptsAGrantAfterClosing, "released before their writer had drained"),
        (SaysClosedOnlyOnce, "could not end"),
    ],
)
def test_a_planted_bug_is_found(planted, found):
    side = "receiver_class" if issubclass(planted, ReceiverPairing) else "holder_class"
    about_probes = "probe" in found or "from pairing" in found
    scenario = {"grants": 0, "probes": 2} if about_probes else {}
    with pytest.raises(Violation, match=found):
        explore(**{side: planted}, **scenario)
