"""Runs the engine's own kernel trials as AMD assembly, beside their references.

    python -m tests.cdna.trials [PATTERN ...] [--arch gfx950] [--wide] [--set FIELD=VALUE ...]

A PATTERN is a regular expression, sought in names such as "v4-experts-fp8".
"""

import argparse
import ast
import re
import sys
import time
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

from engine.kernels.operands import KVCache
from engine.selfcheck.deepseek_v4 import V4_TRIALS, V4Shape, check_v4_kernel
from engine.selfcheck.kernels import TRIALS, TrialShape, check_kernel
from protocol.config import EngineConfig
from tests.cdna.emulator.cards import CARDS, worker_setup
from tests.cdna.emulator.dispatch import emulating
from tests.cdna.emulator.launches import in_new_process

# The heads have their real widths, and the token counts reach the tiles of decodes and of prompts.
DENSE = TrialShape(
    hidden=384,
    inner=256,
    heads=4,
    kv_heads=1,
    vocab=1000,
    token_counts=(1, 20, 300),
    decode_positions=(0, 16, 200),
    chunks=((0, 70), (150, 20)),
)
V4 = V4Shape(
    hidden=384,
    inner=256,
    heads=16,
    top_k=32,
    window=40,
    experts=4,
    per_token=2,
    token_counts=(3, 140),
    decode_positions=(3, 383),
    chunks=((126, 3),),
)
# Each family has its trials, its check, a small shape, and the shape that `kvferry doctor` uses.
FAMILIES = {
    "dense": (TRIALS, check_kernel, DENSE, TrialShape()),
    "v4": (V4_TRIALS, check_v4_kernel, V4, V4Shape()),
}
NAMES = [
    f"{family}-{operation}-{precision}"
    for family, (trials, *_) in FAMILIES.items()
    for operation in trials
    for precision in ("bf16", "fp8")
]


@contextmanager
def pools_over_2_gib():
    """Triton addresses a large tensor with other instructions, and a worker's KV pool is one."""
    from triton.backends.amd.compiler import HIPBackend

    pools = {}

    def cache(pages, *arguments, **options):
        pools[pages.untyped_storage().data_ptr()] = pages
        return KVCache(pages, *arguments, **options)

    def is_within_2gb(tensor):
        return tensor.untyped_storage().data_ptr() not in pools

    with (
        mock.patch("engine.selfcheck.kernels.KVCache", cache),
        mock.patch("engine.selfcheck.deepseek_v4.KVCache", cache),
        mock.patch.object(HIPBackend, "is_within_2gb", is_within_2gb),
    ):
        yield


def run_trial(arch, name, wide=False, **changes):
    """Gives the check's result, and how often each kernel was launched."""
    family, operation, precision = name.split("-")
    _, check, *shapes = FAMILIES[family]
    shape = replace(shapes[wide], fp8=precision == "fp8", **changes)
    setup = worker_setup(arch, EngineConfig(folder=""))
    short_splits = mock.patch("engine.kernels.attention.LEAST_PROMPT_SPLIT", 64)
    with emulating(arch) as launches, pools_over_2_gib(), short_splits:
        return check(operation, setup, shape), launches


def report(arch, names, wide, changes):
    passed = True
    for name in names:
        started = time.process_time()
        check, launches = run_trial(arch, name, wide, **changes)
        passed &= check.passed
        kernels = " ".join(kernel.rpartition(".")[2] for kernel in launches)
        print(
            f"{'passed' if check.passed else 'FAILED'} {arch} {name}: error {check.error:.2g} "
            f"of {check.tolerance}, {time.process_time() - started:.1f} s, {kernels}",
            flush=True,
        )
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("patterns", nargs="*", metavar="PATTERN", type=re.compile)
    parser.add_argument("--arch", choices=CARDS, action="append")
    parser.add_argument("--wide", action="store_true", help="use the real widths")
    parser.add_argument("--set", action="append", default=[], help='such as "token_counts=(1,)"')
    options = parser.parse_args()
    settings = (setting.partition("=") for setting in options.set)
    changes = {field: ast.literal_eval(value) for field, _, value in settings}
    patterns = options.patterns or [re.compile("")]
    names = [name for name in NAMES if any(pattern.search(name) for pattern in patterns)]
    if not names:
        parser.error(f"no trial matches; there are {', '.join(NAMES)}")
    cards = options.arch or CARDS
    passed = [in_new_process(report, arch, names, options.wide, changes) for arch in cards]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
