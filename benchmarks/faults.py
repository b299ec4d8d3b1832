"""Serves random conversations under seeded faults in the simulator, and checks every read.

    python -m benchmarks.faults [--seeds 1000] [--first-seed 0] [--requests 1000]

Each seed has a cluster of its own. One that fails is named, and `--first-seed N --seeds 1 --log`
replays it exactly, with the product's log. Seeds are reported in order, so `--first-seed` also
continues a run that was interrupted.
"""

import argparse
import logging
import sys
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from benchmarks.simulator import fuzz

SEEDS_PER_LINE = 10


def try_seed(options: argparse.Namespace, seed: int) -> fuzz.Report | str:
    """Return the seed's report, or how it failed."""
    logging.basicConfig(level=logging.INFO if options.log else logging.ERROR)
    try:
        return fuzz.run(seed, options.requests)
    except Exception:
        return traceback.format_exc()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--seeds", type=int, default=1000)
    add("--first-seed", type=int, default=0)
    add("--requests", type=int, default=1000, help="for each seed")
    add("--jobs", type=int, help="processes; by default one for each core")
    add("--log", action="store_true", help="show what the router and the workers log")
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    counts: Counter[str] = Counter()
    failed = []
    with ProcessPoolExecutor(options.jobs) as processes:
        run_each = map if options.jobs == 1 else processes.map
        for seed, report in zip(seeds, run_each(partial(try_seed, options), seeds), strict=True):
            if isinstance(report, str):
                failed.append(seed)
                print(f"Seed {seed} FAILED:\n{report}", flush=True)
            else:
                counts += report.counts
            if (seed + 1) % SEEDS_PER_LINE == 0:
                print(f"Up to seed {seed}: {counts['requests']:,} requests passed", flush=True)
    for name, count in sorted(counts.items()):
        print(f"{count:13,} {name}")
    sys.exit(f"These seeds failed: {failed}" if failed else 0)


if __name__ == "__main__":
    main()
