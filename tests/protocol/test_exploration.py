import pytest

from protocol.kv_transfer.handoff import (
    Abort,
    Action,
    Grant,
    HandoffReceiver,
    HandoffSender,
    Sending,
    Task,
)
from tests.protocol.explorer import Violation, explore


def test_no_run_reads_an_unverified_page_reuses_one_under_a_writer_or_leaks_one():
    side_by_side = explore(pages_needed=(1, 1))
    assert any(len(world.jobs) == 2 for world in side_by_side)
    worlds = explore(pages_needed=(2, 1))
    assert any(world.memory == ["b", "a"] and not world.granted for world in worlds)
    assert any(world.sender is None and world.in_flight and world.granted for world in worlds)


class FreesOnAbort(HandoffReceiver):
    def _quarantine(self, attempt):
        return super()._quarantine(attempt) + self._release(attempt)


class TrustsTheCommit(HandoffReceiver):
    def verified(self, attempt, checksums):
        return super().verified(attempt, self._open[attempt].result.checksums)


class FreesOnATimeOut(HandoffReceiver):
    def break_off(self, reason):
        return super().break_off(reason) + self.fenced()


class IgnoresTheFence(HandoffReceiver):
    def fenced(self):
        return []


class ForgetsAnEarlyAbort(HandoffSender):
    def receive(self, message):
        unknown = message.attempt not in self._attempts
        effects = super().receive(message)
        if unknown and not isinstance(message, Grant):
            self._attempts.pop(message.attempt, None)
        return effects


class ConfirmsBeforeItHasDrained(HandoffSender):
    def receive(self, message):
        effects = super().receive(message)
        if effects == [Task(Action.STOP, message.attempt)]:
            effects += self.drained(message.attempt)
        return effects


class AcceptsAnOldGrant(HandoffSender):
    def _forget_before(self, oldest_open):
        super()._forget_before(oldest_open)
        self._oldest_open = 0


class IgnoresAnAbortAfterItsCommit(HandoffSender):
    def receive(self, message):
        committed = getattr(self._attempts.get(message.attempt), "result", None)
        return [] if committed and isinstance(message, Abort) else super().receive(message)


class ForgetsARefusal(HandoffSender):
    def reject(self, attempt, reason):
        effects = super().reject(attempt, reason)
        del self._attempts[attempt]
        return effects


class RefusesInSilence(HandoffSender):
    def reject(self, attempt, reason):
        return []


class GivesUpInSilence(HandoffSender):
    """It expects an abort to have come before any attempt ends without a commit."""

    def drained(self, attempt):
        asked = self._attempts[attempt].state is Sending.DRAINING
        return super().drained(attempt) if asked else []


@pytest.mark.parametrize(
    ("planted", "found"),
    [
        (FreesOnAbort, "reused under a writer"),
        (TrustsTheCommit, "read unverified"),
        (FreesOnATimeOut, "reused under a writer"),
        (IgnoresTheFence, "leaked"),
        (ForgetsAnEarlyAbort, "reused under a writer"),
        (ConfirmsBeforeItHasDrained, "reused under a writer"),
        (AcceptsAnOldGrant, "reused under a writer"),
        (IgnoresAnAbortAfterItsCommit, "leaked"),
        (ForgetsARefusal, "reused under a writer"),
        (RefusesInSilence, "leaked"),
        (GivesUpInSilence, "leaked"),
    ],
)
def test_a_planted_bug_is_found(planted, found):
    side = "receiver_class" if issubclass(planted, HandoffReceiver) else "sender_class"
    with pytest.raises(Violation, match=found):
        explore(**{side: planted})
