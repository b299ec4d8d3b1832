"""A scheduler's tensor-parallel ranks, as their first sees them. With one rank, nothing is sent."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec import Struct

from protocol.config import HandoffConfig
from protocol.errors import RankError
from protocol.kv_transfer.rank_ops import Ask, Chore, Done, RankReply, Step, Survey
from protocol.requests import Message
from transport.channel import ZmqChannel
from transport.ranks.transfer_worker import TransferWorker, Work

if TYPE_CHECKING:
    from torch.cuda import Event


class RankInfo(Struct, frozen=True):
    """What a rank tells the others at start-up."""

    rank: int  # within the whole worker
    address: str
    writer: bytes  # the transport's description of its process


class Errand:
    """One chore on every rank."""

    def __init__(self, own: Work, ranks: int) -> None:
        self.answers: dict[int, Done] = {}  # of the other ranks
        self._own, self._ranks = own, ranks

    def poll(self) -> list[Done] | None:
        """By rank, once the last of them is done."""
        own = self._own.poll()
        if own is None or len(self.answers) < self._ranks - 1:
            return None
        return [own, *(self.answers[rank] for rank in range(1, self._ranks))]


def first_error(results: Sequence[Done]) -> str:
    for rank, done in enumerate(results):
        if done.error:
            return f"rank {rank}: {done.error}" if len(results) > 1 else done.error
    return ""


class RankGroup:
    def __init__(
        self,
        transfer_worker: TransferWorker,
        channel: ZmqChannel,
        members: Sequence[RankInfo],
        config: HandoffConfig,
    ) -> None:
        self.transfer_worker = transfer_worker
        self.members = members
        self._channel = channel
        self._config = config
        self._lines = [channel.dial(member.address) for member in members[1:]]
        self._tickets = itertools.count()
        self._unanswered: dict[int, Errand] = {}
        self._survey: Errand | None = None
        self._surveyed_at = 0.0
        self._stats: list[dict[str, int]] = []
        self._revoked: list[str] = []

    def __len__(self) -> int:
        return len(self.members)

    def ask(self, chore: Chore, after: "Event | None" = None) -> Errand:
        """`after` marks this rank's newest step. Every other rank waits for its own."""
        ticket = next(self._tickets)
        if self._lines:
            self._tell(Ask(ticket=ticket, chore=chore))
        errand = Errand(self.transfer_worker.start(chore, after), len(self))
        if self._lines:
            self._unanswered[ticket] = errand
        return errand

    def relay(self, frame: bytes) -> None:
        self._tell(Step(frame=frame))

    def receive(self, answer: RankReply) -> None:
        if (errand := self._unanswered.get(answer.ticket)) and 0 < answer.rank < len(self):
            errand.answers[answer.rank] = answer.done
            if len(errand.answers) == len(self._lines):
                del self._unanswered[answer.ticket]

    def poll(self, now: float) -> None:
        """Raises once a rank has fallen silent, which is the deadline of every chore."""
        if self._survey is None:
            if self._lines and now - self._surveyed_at >= self._config.repeat_s:
                self._survey, self._surveyed_at = self.ask(Survey()), now
        elif results := self._survey.poll():
            self._stats = [done.stats for done in results[1:]]
            self._revoked += [pairing for done in results for pairing in done.revoked]
            self._survey = None
        elif now - self._surveyed_at > self._config.peer_timeout_s:
            silent = min(set(range(1, len(self))) - self._survey.answers.keys())
            raise RankError(
                f"rank {self.members[silent].rank} gave no answer for "
                f"{self._config.peer_timeout_s:g} s"
            )

    def revoked(self) -> list[str]:
        """The pairings that have lost their way into some rank's pool since the last call."""
        revoked, self._revoked = self._revoked + self.transfer_worker.revoked(), []
        return revoked

    def stats(self) -> dict[str, int]:
        """For any thread."""
        ranks = [self.transfer_worker.endpoint.stats(), *self._stats]
        return {
            name: (max if name == "region_bytes" else sum)([rank.get(name, 0) for rank in ranks])
            for name in ranks[0]
        }

    def _tell(self, message: Message) -> None:
        for member, line in zip(self.members[1:], self._lines, strict=True):
            if not self._channel.send(line, message):
                raise RankError(f"rank {member.rank} has stopped reading its steps")
