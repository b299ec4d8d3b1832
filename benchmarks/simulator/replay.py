"""Replays recorded conversations against a simulated cluster, in a closed loop."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from benchmarks.simulator import clock
from benchmarks.simulator.cluster import Cluster, ClusterShape, Outcome
from benchmarks.simulator.memory import VOCAB_SIZE
from kvferry.bench.traces import BestHit, Conversation, Subagent, Trace, prompt_tokens
from router.routing.misses import MissReason

# As in the public benchmarks of this load, each conversation starts part of the way through,
# and pauses are cut short.
START_RANGE = (0.25, 0.75)
MAX_PAUSE_S = 300.0
_VOCABULARY = np.arange(VOCAB_SIZE, dtype=np.uint8)


@dataclass
class Result:
    outcomes: list[Outcome] = field(default_factory=list)
    best: BestHit = field(default_factory=BestHit)
    # This is the most that the conversations ever came to. Tokens that they are done with count
    # for one more pause, since until then no server can know that they will not be asked for.
    peak_live_tokens: int = 0
    prompt_tokens_computed: int = 0  # The workers count these, with what they computed twice.
    computed_tokens: dict[MissReason, float] = field(default_factory=dict)

    @property
    def hit_rate(self) -> float:
        return sum(outcome.cached_tokens for outcome in self.outcomes) / self.best.prompt_tokens


class _Clients:
    """Keeps a number of conversations going until they have sent their turns between them."""

    def __init__(self, cluster: Cluster, turns: int) -> None:
        self.result = Result()
        self._cluster = cluster
        self._turns_left = turns
        self._live_tokens = 0

    async def run(self, queue: Iterator[tuple[Conversation, int]], conversations: int) -> Result:
        async def one_after_another() -> None:
            while self._turns_left:
                await self._converse(*next(queue))

        await asyncio.gather(*(one_after_another() for _ in range(conversations)))
        self.result.computed_tokens = self._cluster.computed_tokens()
        self.result.prompt_tokens_computed = self._cluster.total("prompt_tokens_computed")
        return self.result

    async def _converse(self, conversation: Conversation, scope: int) -> None:
        background: list[asyncio.Task[None]] = []
        length = 0
        for turn in conversation.turns:
            await asyncio.sleep(min(turn.pause_s, MAX_PAUSE_S))
            if not self._turns_left:
                break
            self._turns_left -= 1
            kept = min(length, self.result.best.add(turn, scope))
            self._let_go(length - kept)
            length = turn.prompt_len + turn.output_len
            self._count_live(length - kept)
            token_ids = prompt_tokens(turn, scope, _VOCABULARY).tolist()
            self.result.outcomes.append(await self._cluster.complete(token_ids, turn.output_len))
            del token_ids
            launched = [(s, asyncio.create_task(self._launch(s, scope))) for s in turn.subagents]
            background += (task for _, task in launched)
            await asyncio.gather(*(task for subagent, task in launched if subagent.awaited))
        await asyncio.gather(*background)
        self._let_go(length)

    def _count_live(self, tokens: int) -> None:
        self._live_tokens += tokens
        self.result.peak_live_tokens = max(self.result.peak_live_tokens, self._live_tokens)

    def _let_go(self, tokens: int) -> None:
        asyncio.get_running_loop().call_later(MAX_PAUSE_S, self._count_live, -tokens)

    async def _launch(self, subagent: Subagent, scope: int) -> None:
        await asyncio.sleep(min(subagent.delay_s, MAX_PAUSE_S))
        await self._converse(subagent.conversation, scope)


def replay(trace: Trace, shape: ClusterShape, conversations: int, turns: int, seed: int) -> Result:
    """Send `turns` turns in all, from `conversations` conversations at a time."""

    async def main() -> Result:
        cluster = Cluster(shape)
        queue = trace.instances(seed, START_RANGE)
        return await cluster.serve(_Clients(cluster, turns).run(queue, conversations))

    return clock.run(main())
