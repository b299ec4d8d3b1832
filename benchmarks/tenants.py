"""Measures a quiet tenant's time to first token, alone and under another tenant's flood.

    python -m benchmarks.tenants
    python -m benchmarks.tenants --url URL --quiet-key KEY --loud-key KEY

The first runs the real dispatcher and schedulers on modelled time, and also shows the same flood
under one key. The second measures a running cluster. It exits with 1 if the p95 more than doubles.
"""

import argparse
import asyncio
import contextlib
import random
import statistics
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import NamedTuple

from benchmarks.conversations import flash_kv_groups
from benchmarks.simulator import clock
from benchmarks.simulator.cluster import Cluster, ClusterShape
from benchmarks.simulator.workers import RankConfig
from kvferry.client import COMPLETIONS, connect

# This sends a tenant's prompt for an answer of some length, and returns the time to first token.
Send = Callable[[str, list[int], int], Awaitable[float]]
QUIET_PROMPT, QUIET_ANSWER = 1000, 16


class Flood(NamedTuple):
    """Clients that each send their next request as soon as the last has ended."""

    clients: int
    prompt: int
    answer: int

    def __str__(self) -> str:
        return f"{self.clients} x ({self.prompt} in, {self.answer} out)"


NO_FLOOD = Flood(0, 0, 0)
FLOODS = [Flood(400, 100, 200), Flood(400, 1000, 200), Flood(100, 4000, 200), Flood(8, 30_000, 400)]


class Result(NamedTuple):
    p95_s: float
    flood_tokens_per_s: float


async def measure(send: Send, flood: Flood, requests: int, gap_s: float) -> Result:
    draws, served, now = random.Random(str(flood)), 0, asyncio.get_running_loop().time
    pauses = random.Random(0)

    async def loud() -> None:
        nonlocal served
        while True:
            await send("loud", list(draws.randbytes(flood.prompt)), flood.answer)
            served += flood.prompt + flood.answer

    flooding = [asyncio.create_task(loud()) for _ in range(flood.clients)]
    await asyncio.sleep(20 * gap_s)
    began, served, quiet = now(), 0, []
    for _ in range(requests):
        await asyncio.sleep(pauses.expovariate(1 / gap_s))
        prompt = list(draws.randbytes(QUIET_PROMPT))
        quiet.append(asyncio.ensure_future(send("quiet", prompt, QUIET_ANSWER)))
    rate = served / (now() - began)
    waits = await asyncio.gather(*quiet)
    for task in flooding:
        if not task.cancel():
            task.result()  # A flood that has failed proves nothing.
    return Result(statistics.quantiles(waits, n=20)[-1], rate)


async def modelled(flood: Flood, requests: int, gap_s: float, one_key: bool = False) -> Result:
    async def send(tenant: str, prompt: list[int], max_tokens: int) -> float:
        outcome, _ = cluster.submit(prompt, max_tokens, tenant="loud" if one_key else tenant)
        await asyncio.shield(outcome.ended)
        return outcome.first_token_at - outcome.sent_at

    cluster = Cluster(ClusterShape(RankConfig(flash_kv_groups(False), kv_cache_tokens=1 << 20)))
    if not one_key:
        cluster.dispatcher.fair_share.set_weights({"loud": 1, "quiet": 1})
    return await cluster.serve(measure(send, flood, requests, gap_s))


@contextlib.asynccontextmanager
async def sending_to(url: str, keys: dict[str, str]) -> AsyncIterator[Send]:
    async def send(tenant: str, prompt: list[int], max_tokens: int) -> float:
        body = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True}
        while (timed := await clients[tenant].stream(COMPLETIONS, body)).error:
            if tenant == "quiet" or not timed.error.startswith("HTTP 429"):
                raise RuntimeError(timed.error)
        return timed.arrivals[0] - timed.sent

    async with contextlib.AsyncExitStack() as stack:
        clients = {
            tenant: await stack.enter_async_context(connect(url, key, None, 3600))
            for tenant, key in keys.items()
        }
        yield send


def main() -> None:
    def run(flood: Flood) -> Result:
        async def real() -> Result:
            keys = {"quiet": options.quiet_key, "loud": options.loud_key}
            async with sending_to(options.url, keys) as send:
                return await measure(send, flood, *load)

        return asyncio.run(real()) if options.url else clock.run(modelled(flood, *load))

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for flag in "--url", "--quiet-key", "--loud-key":
        parser.add_argument(flag)
    parser.add_argument("--requests", type=int, default=60, help="of the quiet tenant")
    parser.add_argument("--gap-s", type=float, default=1.0, help="between those, on average")
    parser.add_argument("--flood", type=int, nargs=3, metavar=("CLIENTS", "PROMPT", "ANSWER"))
    options = parser.parse_args()
    load, worst = (options.requests, options.gap_s), 0.0
    alone = run(NO_FLOOD).p95_s
    print(f"alone: p95 {alone:.3f} s")
    for flood in [Flood(*options.flood)] if options.flood else FLOODS:
        p95_s, rate = run(flood)
        worst = max(worst, p95_s / alone)
        line = f"{flood}: p95 {p95_s:.3f} s, {p95_s / alone:.2f} x; flood {rate:,.0f} tokens/s"
        if not options.url:
            p95_s, rate = clock.run(modelled(flood, *load, one_key=True))
            line += f"; under one key {p95_s:.1f} s and {rate:,.0f} tokens/s"
        print(line, flush=True)
    raise SystemExit(worst > 2)


if __name__ == "__main__":
    main()
