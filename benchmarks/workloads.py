"""Six of the side-by-side benchmark's rows, on kvferry's engine, by their short names.

python -m benchmarks.workloads [W1 W2 ...] [--quantization fp8] [--kv-cache-dtype fp8]
"""

import argparse
import gc

import torch

from benchmarks.side_by_side import ROWS, add_engine_flags, measure

# Each name gives a model, and the place of a row in that model's list.
WORKLOADS = {
    "W1": ("8B", 0),
    "W2": ("8B", 1),
    "W3": ("8B", 2),
    "W4": ("8B", 3),
    "W5": ("0.6B", 0),
    "W6": ("0.6B", 1),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(WORKLOADS), metavar="WORKLOAD")
    add_engine_flags(parser)
    settings = vars(parser.parse_args())
    names = settings.pop("names")
    if unknown := set(names) - set(WORKLOADS):
        parser.error(f"there is no workload {min(unknown)}")
    chosen = [WORKLOADS[name] for name in names]
    for model in dict(chosen):
        measure("kvferry", model, [ROWS[model][at] for own, at in chosen if own == model], settings)
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
