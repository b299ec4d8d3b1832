"""What splitting buys: one prefill and one decode worker, against two unified workers.

    python -m benchmarks.splitting [--model MODEL] [--plot FILE] [flags of kvferry serve]

Each worker is pinned to a core of its own. Steady streams run while long prompts arrive.
"""

import argparse
import asyncio
import os
from itertools import pairwise
from pathlib import Path

import psutil
import uvloop

from benchmarks.clients import TIMEOUT_S, checked
from kvferry.bench.load import Bench
from kvferry.bench.plot import check_plottable
from kvferry.bench.results import Load, Workload, summarise
from kvferry.client import TimedRequest, connect
from tests.support.serving import serve

LAYOUTS = {
    "1 prefill + 1 decode": ("--prefill", 1, "--decode", 1),
    "2 unified": ("--prefill", 0, "--decode", 2),
}
STREAMS = Workload(num_prompts=8, input_len=32, output_len=384, seed=1)
ARRIVALS = Workload(num_prompts=8, input_len=1024, output_len=8, seed=2)
ARRIVAL_RATE = Load(request_rate=0.25)
HEAD_START_S = 2


async def mixed_load(url: str) -> tuple[list[TimedRequest], list[TimedRequest]]:
    """The streams, and the long prompts."""
    async with connect(url, None, None, TIMEOUT_S) as client:
        streams, arrivals = [await Bench.prepare(client, load) for load in (STREAMS, ARRIVALS)]
        await streams.warm_up(2)
        streaming = asyncio.create_task(streams.exchanges(Load()))
        await asyncio.sleep(HEAD_START_S)
        long = await arrivals.exchanges(ARRIVAL_RATE)
        return await streaming, long


def draw_gaps(streams: dict[str, TimedRequest], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    axes = figure.subplots()
    for name, stream in streams.items():
        seconds = [arrival - stream.sent for arrival in stream.arrivals[1:]]
        gaps = [1e3 * (b - a) for a, b in pairwise(stream.arrivals)]
        axes.plot(seconds, gaps, ".-", linewidth=0.6, markersize=3, label=name)
    axes.set(xlabel="seconds", ylabel="gap before each token, ms", yscale="log")
    axes.set_title("One stream, while long prompts arrive")
    axes.legend()
    figure.savefig(path, dpi=100)


def pin(pid: int, core: int) -> None:
    for thread in psutil.Process(pid).threads():
        os.sched_setaffinity(thread.id, {core})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--plot", type=Path)
    options, flags = parser.parse_known_args()
    if options.plot:
        check_plottable(options.plot)
    cores = sorted(os.sched_getaffinity(0))[:2]
    tails, first_streams = [], {}
    for name, layout in LAYOUTS.items():
        with serve(options.model, "--device", "cpu", "--cpu-threads", 1, *layout, *flags) as server:
            for worker, core in zip(server.workers(), cores, strict=True):
                pin(worker["pid"], core)
            streams, arrivals = uvloop.run(mixed_load(server.url))
        both = checked(summarise(streams + arrivals, Load(), {}))
        steady, long = (summarise(exchanges, Load(), {}) for exchanges in (streams, arrivals))
        first_streams[name] = streams[0]
        tails.append(steady.itl_ms.p99)
        print(
            f"{name}\n"
            f"  streams' gaps, ms: p50 {steady.itl_ms.p50:,.0f}, p99 {steady.itl_ms.p99:,.0f}, "
            f"max {steady.itl_ms.max:,.0f}\n"
            f"  long prompts' TTFT, ms: p50 {long.ttft_ms.p50:,.0f}, max {long.ttft_ms.max:,.0f}\n"
            f"  tokens/s: {both.output_throughput:.1f} output, "
            f"{both.total_token_throughput:.1f} total, over {both.duration_s:.0f} s",
            flush=True,
        )
    print(f"Splitting divides the p99 gap by {tails[1] / tails[0]:.1f}")
    if options.plot:
        draw_gaps(first_streams, options.plot)


if __name__ == "__main__":
    main()
