"""Runs rank ops on a scheduler's tensor-parallel ranks. With one rank, nothing is sent."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec import Struct

from hardware.pending import Pending
from protocol.config import HandoffConfig
from protocol.errors import RankError
from protocol.kv_transfer import rank_ops
from protocol.kv_transfer.rank_ops import RankOp, RankResult
from transport.channel import ZmqChannel
from transport.ranks.transfer_worker import TransferWorker

if TYPE_CHECKING:
    from torch.cuda import Event


class RankInfo(Struct, frozen=True):
    """What a rank tells the others at start-up."""

    rank: int  # It counts within the whole worker, across data-parallel ranks.
    address: str
    writer: bytes  # It describes the rank's process, so that a target can fence it.


class RankGroup:
    """The first rank's handle on all ranks of its tensor-parallel group, itself included."""

    def __init__(
        self,
        transfer_worker: TransferWorker,
        channel: ZmqChannel,
        members: Sequence[RankInfo],
        config: HandoffConfig,
        followers_copy: bool = False,
    ) -> None:
        self.followers_copy = followers_copy  # If so, they can run CopyFromLeader.
        self.transfer_worker = transfer_worker
        self.members = members
        self._channel = channel
        self._config = config
        self._followers = [channel.dial(member.address) for member in members[1:]]
        self._call_id = 0
        # Each call that a follower has yet to answer keeps its results so far, by rank.
        self._replies: dict[int, dict[int, RankResult]] = {}
        self._heartbeat: Pending[list[RankResult]] | None = None
        self._heartbeat_id, self._heartbeat_at = 0, 0.0
        self._stats: list[dict[str, int]] = []
        self._revoked: list[str] = []

    def __len__(self) -> int:
        return len(self.members)

    def collective_rpc(self, op: RankOp, after: "Event | None" = None) -> Pending[list[RankResult]]:
        """Start an op on every rank. The result lists their outcomes by rank.

        `after` marks this rank's newest step. Every other rank waits for its own.
        """
        replies: dict[int, RankResult] = {}
        if self._followers:
            self._call_id += 1
            self._replies[self._call_id] = replies
            self._broadcast(rank_ops.RankCall(call_id=self._call_id, op=op))
        own = self.transfer_worker.start(op, after)
        return Pending(
            lambda: own.done() and len(replies) == len(self._followers),
            lambda: [own.result(), *(replies[rank] for rank in sorted(replies))],
        )

    def leader_rpc(self, op: RankOp) -> Pending[list[RankResult]]:
        """Start an op on this rank alone, as if it were the whole group."""
        own = self.transfer_worker.start(op)
        return Pending(own.done, lambda: [own.result()])

    def relay(self, frame: bytes) -> None:
        self._broadcast(rank_ops.ReplayStep(frame=frame))

    def receive(self, reply: rank_ops.RankReply) -> None:
        if reply.call_id in self._replies and 0 < reply.rank < len(self):
            self._replies[reply.call_id][reply.rank] = reply.result
            if len(self._replies[reply.call_id]) == len(self._followers):
                del self._replies[reply.call_id]

    def poll(self, now: float) -> None:
        """Keep up the heartbeat. A silent rank raises RankError, which is every op's deadline."""
        if self._heartbeat is None:
            if self._followers and now - self._heartbeat_at >= self._config.repeat_s:
                self._heartbeat = self.collective_rpc(rank_ops.Heartbeat())
                self._heartbeat_id, self._heartbeat_at = self._call_id, now
        elif results := self._heartbeat.poll():
            self._stats = [result.stats for result in results[1:]]
            self._revoked += [pairing for result in results for pairing in result.revoked]
            self._heartbeat = None
        elif now - self._heartbeat_at > (timeout_s := self._config.peer_timeout_s):
            silent = min(set(range(1, len(self))) - self._replies[self._heartbeat_id].keys())
            raise RankError(f"rank {self.members[silent].rank} gave no answer for {timeout_s:g} s")

    def revoked(self) -> list[str]:
        """Return the pairings that have lost access to some rank's pool since the last call."""
        revoked, self._revoked = self._revoked + self.transfer_worker.revoked(), []
        return revoked

    def stats(self) -> dict[str, int]:
        """Return the transport's figures over all ranks. Any thread may call it."""
        ranks = [self.transfer_worker.endpoint.stats(), *self._stats]
        return {
            name: (max if name == "region_bytes" else sum)([rank.get(name, 0) for rank in ranks])
            for name in ranks[0]
        }

    def _broadcast(self, message: rank_ops.RankCall | rank_ops.ReplayStep) -> None:
        for member, follower in zip(self.members[1:], self._followers, strict=True):
            if not self._channel.send(follower, message):
                raise RankError(f"rank {member.rank} has stopped reading its steps")
