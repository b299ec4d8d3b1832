"""Starts a data set's conversations: by its clock, or each when another ends."""

import asyncio
import random
import time
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

from msgspec.structs import replace

from kvferry.bench.load import WARM_UP_TOKENS, Bench
from kvferry.bench.replay.chat_source import ChatSource
from kvferry.bench.replay.figures import summarise_turns
from kvferry.bench.replay.sender import TurnSender
from kvferry.bench.replay.source import Planned, ReplaySource
from kvferry.bench.replay.tasks import task_group
from kvferry.bench.replay.trace_source import TraceSource
from kvferry.bench.results import Load, Run, Workload
from kvferry.bench.sharegpt import Chat, read_sharegpt
from kvferry.bench.traces import Trace, read_trace
from kvferry.client import CHAT, Client
from kvferry.report import progress_bar
from protocol.errors import ConfigError, KvferryError

MAX_LIVE_CONVERSATIONS = 65_536
MAX_CONVERSATIONS = 1_000_000
# Without this, a run that only --duration ends would hammer a dead server until then.
_MAX_FAILURES_IN_A_ROW = 100
Recorded = Trace | list[Chat]


def read_dataset(workload: Workload) -> Recorded:
    if not workload.dataset_path:
        raise ConfigError(f"--dataset-name {workload.dataset_name} needs --dataset-path")
    if workload.dataset_name == "sharegpt":
        return read_sharegpt(Path(workload.dataset_path))
    return read_trace(workload.dataset_path, workload.hash_block_size)


async def replay(
    client: Client, workload: Workload, load: Load, dataset: Recorded | None = None
) -> Run:
    """Replay once, from a cold cache. `dataset` stands in for the workload's file."""
    runner = await Replay.prepare(client, workload, dataset or read_dataset(workload))
    return await runner.run(load)


class Replay:
    """Runs a recorded data set under one load after another, each from a cold cache."""

    def __init__(self, synthetic: Bench, workload: Workload, source: ReplaySource) -> None:
        self.token_ids, self.fit = synthetic.token_ids, source.fit
        self._synthetic, self._workload, self._source = synthetic, workload, source
        self._runs = 0

    @classmethod
    async def prepare(cls, client: Client, workload: Workload, dataset: Recorded) -> "Replay":
        if not isinstance(dataset, Trace):
            workload = replace(workload, endpoint=CHAT)
        # A synthetic benchmark of short prompts finds valid token ids, and does the warming up.
        brief = replace(workload, dataset_name="random", input_len=WARM_UP_TOKENS)
        synthetic = await Bench.prepare(client, brief)
        limit = workload.max_model_len or await client.max_model_len()
        if isinstance(dataset, Trace):
            source: ReplaySource = TraceSource(dataset, workload, synthetic.token_ids, limit)
        else:
            source = await ChatSource.prepare(client, dataset, workload, limit)
        return cls(synthetic, workload, source)

    async def warm_up(self, requests: int) -> None:
        await self._synthetic.warm_up(requests)

    async def run(self, load: Load) -> Run:
        workload, count = self._workload, self._conversations(load)
        live = self._live_conversations(load, count)
        self._runs += 1
        plan: Iterable[Planned] = self._source.plan(self._runs)
        total = None
        if count:
            plan = list(islice(plan, count))
            total = sum(planned.turns for planned in plan)
        with progress_bar(load.describe(self._source.timed), total) as advance:
            sender = TurnSender(self._synthetic.client, workload, advance)
            started = await self._start_all(plan, sender, load, live, endless=not count)
        if not sender.turns:
            raise KvferryError(
                "the server refused every turn as too long: lower --length-scale"
                if sender.refused_as_too_long
                else "--duration ended before the first turn was sent"
            )
        return replace(
            summarise_turns(sender.turns, load, workload.goodput_ms),
            conversations=started,
            self_timed=self._source.timed,
            turns_left_out=self.fit.turns - self.fit.kept,
            turns_too_long=sender.refused_as_too_long,
        )

    def _conversations(self, load: Load) -> int | None:
        """Return how many conversations a run starts, or None if its duration decides."""
        workload, source = self._workload, self._source
        if source.timed:
            if load.request_rate:
                raise ConfigError("this trace has timestamps: use --time-scale, not --request-rate")
            return source.size
        if workload.duration_s and not workload.num_prompts:
            return None
        count = workload.num_prompts or max(source.size, load.max_concurrency or 0)
        if count > MAX_CONVERSATIONS:
            raise ConfigError(f"a run has at most {MAX_CONVERSATIONS:,} conversations")
        return count

    def _live_conversations(self, load: Load, count: int | None) -> int:
        paced = self._source.timed or load.request_rate
        unlimited = MAX_LIVE_CONVERSATIONS if paced else count or self._source.size
        if (live := load.max_concurrency or unlimited) > MAX_LIVE_CONVERSATIONS:
            raise ConfigError(f"--max-concurrency must be at most {MAX_LIVE_CONVERSATIONS:,}")
        return live

    async def _start_all(
        self, plan: Iterable[Planned], sender: TurnSender, load: Load, live: int, endless: bool
    ) -> int:
        """Start the conversations, wait until they have ended, and return how many there were."""
        slots, draws = asyncio.Semaphore(live), random.Random(self._workload.seed)
        started, arrival = 0, sender.began

        async def converse(planned: Planned, due: float) -> None:
            try:
                await planned.play(sender, due)
            finally:
                slots.release()

        async with task_group() as start:
            for planned in plan:
                await slots.acquire()
                due = arrival + planned.start_s
                gave_up = endless and sender.failures_in_a_row >= _MAX_FAILURES_IN_A_ROW
                if gave_up or not await sender.wait_until(due):
                    break
                # In a closed loop a conversation is due when there is room, so it is never late.
                paced = self._source.timed or load.request_rate
                start(converse(planned, due if paced else time.perf_counter()))
                started += 1
                arrival += draws.expovariate(load.request_rate) if load.request_rate else 0
        return started
