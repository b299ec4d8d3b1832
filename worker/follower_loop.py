"""The loop of a tensor-parallel rank that has no scheduler."""

import time

from engine.runner.model_runner import ModelRunner
from engine.runner.tp_follower import TPFollower
from hardware.pending import Pending
from protocol.errors import RankError
from protocol.kv_transfer.rank_ops import RankCall, RankReply, RankResult, ReplayStep
from transport.channel import Address, ZmqChannel
from transport.ranks.transfer_worker import TransferWorker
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
        self._open: dict[int, Pending[RankResult]] = {}  # The keys are call ids.
        channel.accept(ReplayStep | RankCall)

    def run_once(self, wait_s: float = 0.0) -> bool:
        """Wait up to `wait_s` for messages, handle them, and return whether a step ran."""
        stepped = False
        for sender, message in self._channel.receive(wait_s):
            if self._leader not in (None, sender):
                raise RankError(LEADER_LOST)  # Steps may have been lost with the connection.
            self._leader = sender
            if isinstance(message, RankCall):
                after = self._follower.event
                self._open[message.call_id] = self.transfer_worker.start(message.op, after)
            else:
                self._reply()  # Replies go first, or a commit would wait behind the launch.
                self._follower.replay(message.frame)
                stepped = True
        self._reply()
        self.turns += stepped or not self._follower.busy
        return stepped

    def part(self, wait_s: float) -> None:
        """Finish the rank ops by which the leader ends its pairs."""
        self.run_once(wait_s)

    def pause(self) -> float:
        """Return the next turn's `wait_s`, after a short sleep if the GPU is being polled."""
        if not self._open:
            return IDLE_WAIT_S
        if not self._on_gpu:
            return HOST_WAIT_S
        time.sleep(GPU_NAP_S)
        return 0.0

    def _reply(self) -> None:
        for call_id, pending in list(self._open.items()):
            if result := pending.poll():
                del self._open[call_id]
                assert self._leader is not None
                reply = RankReply(call_id=call_id, rank=self._rank, result=result)
                if not self._channel.send(self._leader, reply):
                    raise RankError(LEADER_LOST)
