"""The loop of a tensor-parallel rank that has no scheduler."""

import time

from engine.runner.model_runner import ModelRunner
from engine.runner.tp_follower import TPFollower
from protocol.errors import RankError
from protocol.kv_transfer.rank_ops import Ask, RankReply, Step
from transport.channel import Address, ZmqChannel
from transport.ranks.transfer_worker import TransferWorker, Work
from worker.loop import GPU_NAP_S, HOST_WAIT_S, IDLE_WAIT_S

LEADER_LOST = "it lost the connection to the rank that holds its scheduler"


class FollowerLoop:
    """Replays the steps of the rank that has the scheduler (the leader), and runs its rank ops."""

    def __init__(
        self,
        runner: ModelRunner,
        transfer_worker: TransferWorker,
        channel: ZmqChannel,
        tp_rank: int,
    ) -> None:
        self.turns = 0
        self.transfer_worker = transfer_worker
        self._channel = channel
        self._follower = TPFollower(runner)
        self._on_gpu = runner.pool.gpu is not None
        self._rank = tp_rank
        self._leader: Address | None = None
        self._open: dict[int, Work] = {}
        channel.accept(Step | Ask)

    def turn(self, wait_s: float = 0.0) -> bool:
        """Wait up to `wait_s` for messages, handle them, and return whether a step ran."""
        stepped = False
        for sender, message in self._channel.receive(wait_s):
            if self._leader not in (None, sender):
                raise RankError(LEADER_LOST)  # Steps may have been lost with the connection.
            self._leader = sender
            if isinstance(message, Ask):
                self._open[message.ticket] = self.transfer_worker.start(
                    message.chore, self._follower.event
                )
            else:
                self._answer()  # Replies go first, or a commit would wait behind the launch.
                self._follower.replay(message.frame)
                stepped = True
        self._answer()
        self.turns += stepped or not self._follower.busy
        return stepped

    def pause(self) -> float:
        if not self._open:
            return IDLE_WAIT_S
        if not self._on_gpu:
            return HOST_WAIT_S
        time.sleep(GPU_NAP_S)
        return 0.0

    def _answer(self) -> None:
        for ticket, work in list(self._open.items()):
            if done := work.poll():
                del self._open[ticket]
                assert self._leader is not None
                answer = RankReply(ticket=ticket, rank=self._rank, done=done)
                if not self._channel.send(self._leader, answer):
                    raise RankError(LEADER_LOST)
