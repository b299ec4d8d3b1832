"""Sends a workload at a given concurrency or arrival rate."""

import asyncio
import random
from asyncio import Semaphore
from collections.abc import Callable

from msgspec.structs import replace

from kvferry.bench.prompts import WORDS, BenchTurn, Transcript, conversations, request_body
from kvferry.bench.results import Load, Run, Workload, summarise
from kvferry.client import COMPLETIONS, Client, TimedRequest
from kvferry.report import progress_bar
from protocol.errors import KvferryError

WARM_UP_TOKENS = 16


class Bench:
    """Runs a workload of synthetic or custom prompts against one server.

    Each run generates new synthetic prompts, so that it finds no earlier run's in the prefix cache.
    """

    def __init__(self, client: Client, workload: Workload, token_ids: list[int]) -> None:
        self.client, self.workload, self.token_ids = client, workload, token_ids
        self._draws = random.Random(workload.seed)

    @classmethod
    async def prepare(cls, client: Client, workload: Workload) -> "Bench":
        """Get valid token ids from the server's /tokenize, since ids give exact lengths."""
        single = workload.dataset_name in ("random", "prefix_repetition")
        ids = await client.tokenize(WORDS) if single and workload.endpoint == COMPLETIONS else []
        return cls(client, workload, sorted(set(ids)))

    async def warm_up(self, requests: int) -> None:
        """Send uncounted requests, and fail early if the server refuses their kind."""
        brief = replace(
            self.workload,
            dataset_name="random",
            dataset_path=None,
            num_prompts=1,
            input_len=WARM_UP_TOKENS if self.workload.dataset_path else self.workload.input_len,
            output_len=min(self.workload.output_len, WARM_UP_TOKENS),
        )
        for _ in range(requests):
            [[turn]] = conversations(brief, self.token_ids, self._draws)
            if error := (await self._send([], turn)).error:
                raise KvferryError(f"the warm-up request failed: {error}")

    async def run(self, load: Load) -> Run:
        return summarise(await self.exchanges(load), load, self.workload.goodput_ms)

    async def exchanges(self, load: Load) -> list[TimedRequest]:
        planned = conversations(self.workload, self.token_ids, self._draws)
        slots = Semaphore(load.max_concurrency or len(planned))
        exchanges: list[TimedRequest] = []
        with progress_bar(str(load), sum(map(len, planned))) as advance:

            def record(exchange: TimedRequest) -> None:
                exchanges.append(exchange)
                advance(bool(exchange.error))

            clock, tasks = asyncio.get_running_loop().time, []
            due = clock()
            for conversation in planned:
                await asyncio.sleep(due - clock())
                tasks.append(asyncio.create_task(self._converse(conversation, slots, record)))
                due += self._draws.expovariate(load.request_rate) if load.request_rate else 0
            await asyncio.gather(*tasks)
        return exchanges

    async def _converse(
        self, turns: list[BenchTurn], slots: Semaphore, record: Callable[[TimedRequest], None]
    ) -> None:
        history: Transcript = []
        async with slots:
            for turn in turns:
                exchange = await self._send(history, turn)
                record(exchange)
                history.append((turn, exchange.text))
                if exchange.error:
                    break
        for _ in turns[len(history) :]:
            record(TimedRequest(error="not sent, because an earlier turn failed"))

    async def _send(self, history: Transcript, turn: BenchTurn) -> TimedRequest:
        body = request_body(self.workload, history, turn)
        return await self.client.stream(self.workload.endpoint, body)
