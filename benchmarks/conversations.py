"""The prefix cache's hit rate on recorded conversations of coding agents, in the simulator.

    python -m benchmarks.conversations [TRACES] [--conversations 8 16 64] [--ranks 1 8]

The model is DeepSeek-V4-Flash with the presets' FP8 cache, on one prefill and one decode worker.
A first run in an endless pool finds the pool that holds the conversations: the most tokens that
they ever come to, counting those that ended within the longest pause. The other runs get shares of
that, divided evenly among the ranks of each worker. So does the host tier, with --host-share.

The load is 64 recorded conversations of coding agents, from kv-cache-tester (its first 64 traces).
They run in a closed loop, with their subagents and their pauses of up to 300 s. Each starts 25 to
75% of the way through, so its first turn is a long, cold prompt. The best hit rate is that of a
cache that never evicts, on the same turns.

The simulator (`benchmarks/simulator`) runs the real dispatcher and workers without tensors. Its
time is modelled, on Flash with all 43 layers. There is one prefill and one decode worker, of 1 or 8
DP ranks, and each live conversation sends 30 turns on average, with one seed.

The pool that holds them has come to 175,000 to 270,000 tokens for each live conversation.
"""

import argparse
import itertools
import json
import math
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.simulator.cluster import ClusterShape
from benchmarks.simulator.replay import Result, replay
from benchmarks.simulator.workers import RankConfig
from engine.models.deepseek_v4.drafters import DrafterShape
from engine.models.deepseek_v4.kv_layout import v4_kv_layout
from engine.models.registry import read_config
from kvferry.bench.traces import Trace, read_trace
from protocol.config import ReuseConfig
from protocol.errors import ConfigError
from protocol.layout import KVCacheGroup
from tests.engine.deepseek_v4.published import FLASH

TRACES = Path(__file__).parents[2] / "shared/data/traces/coding-agents.tar.xz"
ENDLESS_TOKENS_PER_CONVERSATION = 1 << 20
MOST_POINTS_BELOW_BEST = 2.0
MOST_EXCESS_WITH_HOST_TIER = 0.1
HEADER = (
    f"{'computed because':>66}{'first token, s':>30}\n"
    "ranks  each   pool/rank  share     hit    best     new evicted  window   other     p50     p90"
    "  excess"
)


class Row(NamedTuple):
    ranks: int
    conversations: int
    pool_tokens: int
    share: float
    rates: list[float]  # The hit rate, the best possible one, and each reason for a miss.
    first_token_s: np.ndarray
    excess: float  # The tokens computed were more, by this share, than those never seen before.

    @property
    def misses_target(self) -> bool:
        return self.share >= 1 and 100 * (self.rates[1] - self.rates[0]) > MOST_POINTS_BELOW_BEST

    def __str__(self) -> str:
        sizes = f"{self.ranks:5} {self.conversations:5} {self.pool_tokens:11,} {self.share:6.2f}"
        rates = "".join(f"{rate:8.1%}" for rate in self.rates)
        waits = "".join(f"{seconds:8.2f}" for seconds in self.first_token_s)
        return f"{sizes}{rates}{waits}{self.excess:8.1%}"


def flash_kv_groups(mtp: bool = False) -> tuple[KVCacheGroup, ...]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(FLASH))
        config, drafter = read_config(Path(folder))[1], DrafterShape("mtp", 1) if mtp else None
    return v4_kv_layout(config, torch.float8_e4m3fn, drafter).groups


def measure(trace: Trace, options: argparse.Namespace, size: tuple[int, int]) -> list[Row]:
    """Run one number of ranks and of conversations in each size of pool."""
    (ranks, each), kv_groups = size, flash_kv_groups(options.mtp)
    longest = max(turn.prompt_len + turn.output_len for turn in trace.all_turns())

    def run(pool_tokens: int, host_tokens: int = 0) -> Result:
        rank = RankConfig(
            kv_groups,
            pool_tokens,
            min_remote_tokens=options.min_remote_tokens,
            kv_offloading_tokens=host_tokens,
            reuse=ReuseConfig(kv_fetch=not options.no_kv_fetch),
        )
        shape = ClusterShape(rank, prefill=options.prefill, dp=ranks)
        return replay(trace, shape, ranks * each, ranks * each * options.turns, options.seed)

    pools, live_tokens = options.pool_tokens, 0
    if not pools:
        live_tokens = run(each * ENDLESS_TOKENS_PER_CONVERSATION).peak_live_tokens
        pools = [math.ceil(share * live_tokens / ranks) for share in options.shares]
    rows = []
    # No pool is smaller than the longest request, which it would have to refuse.
    for pool_tokens in dict.fromkeys(max(longest, pool) for pool in pools):
        result = run(pool_tokens, math.ceil(options.host_share * live_tokens / ranks))
        waits = [outcome.first_token_at - outcome.sent_at for outcome in result.outcomes]
        computed = [n / result.best.prompt_tokens for n in result.computed_tokens.values()]
        rates = [result.hit_rate, result.best.rate, *computed]
        share = pool_tokens * ranks / (live_tokens or result.peak_live_tokens)
        unseen = result.best.prompt_tokens * (1 - result.best.rate)
        excess = result.prompt_tokens_computed / unseen - 1
        waits_s = np.percentile(waits, (50, 90))
        rows.append(Row(ranks, each, pool_tokens, share, rates, waits_s, excess))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("traces", nargs="?", type=Path, default=TRACES, help="kv-cache-tester's traces")
    add("--conversations", type=int, nargs="+", default=[8, 16, 64], help="for each rank")
    add("--ranks", type=int, nargs="+", default=[1, 8], help="of each worker")
    add("--shares", type=float, nargs="+", default=[1.0, 0.5], help="sizes of the pool")
    sizes = parser.add_mutually_exclusive_group().add_argument
    sizes("--pool-tokens", type=int, nargs="+", help="for each rank, in place of --shares")
    sizes("--host-share", type=float, default=0.0, help="the size of the host tier")
    add("--no-kv-fetch", action="store_true")
    add("--turns", type=int, default=30, help="for each conversation that runs at a time")
    add("--prefill", type=int, choices=[0, 1], default=1, help="0 leaves prompts to decode ranks")
    add("--min-remote-tokens", type=int)
    add("--mtp", action="store_true", help="cache the MTP module's window too")
    add("--jobs", type=int, help="processes; by default one for each core")
    add("--seed", type=int, default=0)
    options = parser.parse_args()
    try:
        trace = read_trace(options.traces)
    except ConfigError as error:
        parser.error(str(error))
    trace = trace.within(FLASH["max_position_embeddings"])
    print(HEADER, flush=True)
    rows, runs = [], itertools.product(options.ranks, options.conversations)
    with ProcessPoolExecutor(options.jobs) as processes:
        for row in itertools.chain.from_iterable(
            processes.map(partial(measure, trace, options), runs)
        ):
            print(row, flush=True)
            rows.append(row)
    if options.host_share >= 1:
        target = f"At most {MOST_EXCESS_WITH_HOST_TIER:.0%} excess with a host tier that holds them"
        missed = any(row.excess > MOST_EXCESS_WITH_HOST_TIER for row in rows)
    else:
        target = f"Within {MOST_POINTS_BELOW_BEST:g} points of the best in a pool that holds them"
        missed = any(row.misses_target for row in rows)
    print(f"{target}: {'MISSED' if missed else 'met'}")


if __name__ == "__main__":
    main()
