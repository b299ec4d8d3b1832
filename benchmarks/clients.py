"""`kvferry bench` as a function, for the benchmarks that start their own servers."""

import uvloop

from kvferry.bench.load import Bench
from kvferry.bench.results import Load, Run, Workload
from kvferry.client import connect

TIMEOUT_S = 1800


def measure(
    url: str,
    workload: Workload,
    concurrency: int,
    token_ids: list[int],
    model: str | None = None,
) -> Run:
    """After a warm-up. With no `token_ids`, the prompts are words."""

    async def run() -> Run:
        async with connect(url, None, model, TIMEOUT_S) as client:
            bench = Bench(client, workload, token_ids)
            await bench.warm_up(1)
            return await bench.run(Load(max_concurrency=concurrency))

    return checked(uvloop.run(run()))


def checked(run: Run) -> Run:
    if run.failed:
        raise SystemExit(f"requests failed: {run.errors}")
    return run
