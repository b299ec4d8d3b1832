"""Simulated workers: a real scheduler and cache, inside a model of the role around them."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from benchmarks.simulator.clock import now
from benchmarks.simulator.timing import Timing
from engine.core.kv_cache_manager import KVCacheManager
from engine.core.kv_events import KVEventPublisher
from engine.core.scheduler import EngineOutput, Scheduler
from engine.core.scheduler_output import ModelRunnerOutput
from engine.core.sequence import Sequence
from protocol.config import Role
from protocol.layout import KVCacheGroup, PoolLayout, layout_for_tokens, prefix_block, prefix_rule
from protocol.requests import Delta, Failed, Generate, Message, Outputs, Prefilled, WatchCache
from protocol.status import ModelInfo, PairStatus, WorkerStatus
from router.routing.link import LinkOwner

VOCAB_SIZE = 256  # Python shares the objects of small integers, which keeps long prompts cheap.
ANSWER_TOKEN = 0


@dataclass(frozen=True)
class RankConfig:
    """One scheduler's settings. The limits are those that a GPU gets by default."""

    kv_groups: tuple[KVCacheGroup, ...]
    kv_cache_tokens: int
    max_num_seqs: int = 256
    max_num_batched_tokens: int = 8192
    min_remote_tokens: int | None = None

    @property
    def layout(self) -> PoolLayout:
        return layout_for_tokens(
            self.kv_groups, self.kv_cache_tokens, self.max_num_seqs, self.max_num_batched_tokens
        )

    @property
    def model(self) -> ModelInfo:
        return ModelInfo(
            max_model_len=self.kv_cache_tokens,
            vocab_size=VOCAB_SIZE,
            eos_token_ids=(),
            prefix_block=prefix_block(self.kv_groups),
            prefix_rule=prefix_rule(self.kv_groups),
        )


class Rank:
    """One scheduler, and the router's connection to it. Messages take no time."""

    role: Role
    up = True

    def __init__(self, id: str, config: RankConfig, wake: Callable[[], None]) -> None:
        self.id = id
        self.config = config
        self._layout = config.layout
        self.cache = KVCacheManager(self._layout)
        self.scheduler = Scheduler(self.cache, config.max_num_seqs, config.max_num_batched_tokens)
        self.router: LinkOwner | None = None
        self._wake = wake
        self._feed = KVEventPublisher(self.cache)

    def status(self) -> WorkerStatus:
        config, scheduler = self.config, self.scheduler
        return WorkerStatus(
            id=self.id,
            role=self.role,
            state="ready",
            address=self.id,
            model=config.model,
            max_num_seqs=config.max_num_seqs,
            max_num_batched_tokens=config.max_num_batched_tokens,
            kv_cache_tokens=config.kv_cache_tokens,
            min_remote_tokens=config.min_remote_tokens,
            running=len(scheduler.running) + len(scheduler.receiving),
            waiting=len(scheduler.waiting),
            pages=self.cache.counts(),
            pairs=self._pairs(),
        )

    def send(self, message: Message) -> None:
        if not isinstance(message, WatchCache):
            raise NotImplementedError(f"{self.id} does not simulate {type(message).__name__}")

    def close(self) -> None:
        self.router = None

    def advance(self, output: EngineOutput) -> None:
        """Act on what the scheduler has done."""
        if self.router and (news := self._feed.news()):
            self.router.received(news)

    def _pairs(self) -> list[PairStatus]:
        return []


class PrefillRank(Rank):
    role = "prefill"

    def __init__(self, id: str, config: RankConfig, wake: Callable[[], None]) -> None:
        super().__init__(id, config, wake)
        self._jobs: dict[Sequence, Callable[[int], None]] = {}

    def compute(self, wanted: Sequence, done: Callable[[int], None]) -> None:
        """Compute a decode worker's prompt, and call `done` with its cached tokens."""
        sequence = Sequence(wanted.tokens, len(wanted.tokens), None, cache_salt=wanted.cache_salt)
        sequence.kv.hashes = wanted.kv.hashes and wanted.kv.hashes.fork()
        self._jobs[sequence] = done
        self.scheduler.add(sequence)
        self._wake()

    def advance(self, output: EngineOutput) -> None:
        for sequence in output.prefilled:
            self.scheduler.end(sequence)
            self._jobs.pop(sequence)(sequence.cached_tokens)
        super().advance(output)


class DecodeRank(Rank):
    """Serves requests of one choice, which are never cancelled."""

    role = "decode"

    def __init__(
        self,
        id: str,
        config: RankConfig,
        wake: Callable[[], None],
        prefills: Mapping[str, PrefillRank],
        timing: Timing,
    ) -> None:
        super().__init__(id, config, wake)
        self._prefills = prefills
        self._timing = timing
        self._requests: dict[Sequence, Generate] = {}
        self._announced: set[Sequence] = set()
        self._events: list[Prefilled | Delta | Failed] = []

    def send(self, message: Message) -> None:
        if not isinstance(message, Generate):
            return super().send(message)
        prompt, configured = list(message.prompt), self.config.min_remote_tokens
        sequence = Sequence(prompt, len(prompt), message.sampling, cache_salt=message.cache_salt)
        if message.prefill:
            threshold = message.min_remote_tokens if configured is None else configured
            sequence.min_remote_tokens = threshold
        self._requests[sequence] = message
        self.scheduler.add(sequence)
        return self._wake()

    def advance(self, output: EngineOutput) -> None:
        for sequence, token, _, reason in output.sampled:
            self._announce(sequence)
            request_id = self._requests[sequence].request_id
            self._events.append(
                Delta(request_id=request_id, token_ids=[token], finish_reason=reason)
            )
            if reason:
                del self._requests[sequence]
                self._announced.remove(sequence)
        for sequence in output.reserved:
            self._grant(sequence)
        super().advance(output)
        if self.router and self._events:
            events, self._events = self._events, []
            self.router.received(Outputs(events=events))

    def _pairs(self) -> list[PairStatus]:
        return [PairStatus(peer=peer, healthy=True) for peer in self._prefills]

    def _grant(self, sequence: Sequence) -> None:
        granted_at = now()
        nbytes = self._layout.bytes_of(self.cache.missing_rows(sequence)[1])

        def computed(cached_tokens: int) -> None:
            delay_s, prefill_s = self._timing.transfer(nbytes), now() - granted_at
            asyncio.get_running_loop().call_later(delay_s, received, cached_tokens, prefill_s)

        def received(cached_tokens: int, prefill_s: float) -> None:
            self.scheduler.received(sequence, cached_tokens)
            self._announce(sequence, prefill_s)
            self.advance(EngineOutput())
            self._wake()

        self._prefills[self._requests[sequence].prefill or ""].compute(sequence, computed)

    def _announce(self, sequence: Sequence, prefill_s: float | None = None) -> None:
        if sequence not in self._announced:
            self._announced.add(sequence)
            request_id, cached = self._requests[sequence].request_id, sequence.cached_tokens
            self._events.append(
                Prefilled(request_id=request_id, cached_tokens=cached, prefill_s=prefill_s)
            )


class Worker:
    """Ranks with data-parallel attention. They step together, at the pace of the slowest."""

    def __init__(self, id: str, timing: Timing) -> None:
        self.id = id
        self.ranks: list[Rank] = []
        self._timing = timing
        self._has_work = asyncio.Event()

    def wake(self) -> None:
        self._has_work.set()

    def status(self) -> WorkerStatus:
        ranks = [rank.status() for rank in self.ranks]
        role, model = ranks[0].role, ranks[0].model
        return WorkerStatus(id=self.id, role=role, state="ready", model=model, ranks=ranks)

    async def run(self) -> None:
        """Steps are not overlapped, since the host's time is not modelled."""
        while True:
            self._has_work.clear()
            steps = []
            for rank in self.ranks:
                if rank.scheduler.running or rank.scheduler.waiting:
                    step = rank.scheduler.schedule(output := EngineOutput())
                    rank.advance(output)
                    steps += [(rank, step)] if step else []
            if not steps:
                await self._has_work.wait()
                continue
            await asyncio.sleep(max(self._timing.step(step.plan) for _, step in steps))
            for rank, step in steps:
                tokens = [ANSWER_TOKEN] * len(step.plan.sampled)
                rank.scheduler.update_from_output(
                    step, ModelRunnerOutput(tokens), output := EngineOutput()
                )
                rank.advance(output)
