"""One engine against another on the same card, with random weights and one measuring function.

    python -m benchmarks.side_by_side kvferry|vllm MODEL [PATTERN ...] [--profile]

MODEL names a shape in shapes.py. A PATTERN keeps only the rows whose names contain it. Each figure
is printed beside what vLLM 0.26.0 gave on an H100. On any other card, run both engines.
"""

import argparse
import gc
import json
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from benchmarks.engines import start_kvferry, start_vllm
from benchmarks.shapes import MODELS, gpt_oss_step_bytes, mla_step_bytes
from benchmarks.timer import Timer

ENGINES = {"kvferry": start_kvferry, "vllm": start_vllm}
K = 1024
H100_BYTES_PER_MS = 3.1e9
STEP_BYTES = {"v3": mla_step_bytes, "glm": mla_step_bytes, "gpt-oss": gpt_oss_step_bytes}


class Row(NamedTuple):
    """One figure: its name, which ends in its unit, how to measure it, and vLLM's on an H100."""

    name: str
    measure: Callable[[Timer], float]
    vllm: float | None
    decodes: tuple[int, int] | None = None  # A timed step has this batch, and this mean context.

    def report(self, figure: float) -> str:
        line = f"{self.name:<42} {figure:>10,.2f}"
        if self.vllm is None:
            return line
        speedup = figure / self.vllm if self.name.endswith("tokens/s") else self.vllm / figure
        return f"{line}   {speedup:.2f} x vLLM's {self.vllm:,} on an H100"


def first_token(prompt: int, vllm: float, cached: int = 0, runs: int = 3) -> Row:
    name = f"first token of {prompt}{f' after {cached} cached' if cached else ''}, ms"
    return Row(name, lambda timer: timer.first_token_ms(prompt, cached, runs), vllm)


def step(
    batch: int,
    prompt: int,
    vllm: float,
    runs: int = 1,
    kind: str = "",
    **sampling: Any,
) -> Row:
    name = f"step of {batch} x {prompt}{kind and ' with '}{kind}, ms"
    decodes = batch, prompt + 192
    return Row(name, lambda timer: timer.step_ms(batch, prompt, runs, **sampling), vllm, decodes)


def step_sharing(lengths: Sequence[int]) -> Row:
    tokens = " to ".join(map(str, sorted({min(lengths), max(lengths)})))
    name = f"step of {len(lengths)} sharing {tokens}, ms"
    return Row(name, lambda timer: timer.step_after_prefix_ms(lengths), None)


def throughput(batch: int, prompt: int, answer: int, vllm: float) -> Row:
    name = f"{batch} x ({prompt} / {answer}), tokens/s"
    return Row(name, lambda timer: timer.tokens_per_second(batch, prompt, answer), vllm)


ROWS = {
    "v4": [
        step(1, 8 * K, 4.55, runs=3),
        step(32, 8 * K, 7.86),
        step(256, K, 19.3),
        first_token(128, 17.7, runs=7),
        first_token(8 * K, 152),
        first_token(128 * K, 2441, runs=1),
        first_token(512, 78.4, cached=64 * K),
        step(1, 128 * K - 512, 4.89),
        throughput(32, 8 * K, K, 23441),
    ],
    "8B": [
        step(1, 128, 6.81, runs=3),
        first_token(8 * K, 225),
        throughput(32, 8 * K, K, 10565),
        throughput(256, K, 256, 26291),
        first_token(128, 13.0, runs=7),
        first_token(32 * K, 1289),
        first_token(512, 49.1, cached=32 * K),
        step(64, 512, 9.72, kind="top-p", temperature=0.7, top_p=0.9, top_k=20),
        step(64, 512, 10.52, kind="a penalty", temperature=0.7, top_p=0.9, presence_penalty=1.5),
    ],
    "0.6B": [
        step(1, 128, 2.03, runs=3),
        throughput(256, K, 256, 75503),
        first_token(128, 10.5, runs=7),
    ],
    "moe": [step(1, 128, 2.05, runs=3), step(128, K, 10.59), first_token(8 * K, 58.3)],
    "gpt-oss": [
        step(1, 128, 1.95, runs=3),
        step(32, 8 * K, 7.74),
        step(256, K, 12.25),
        first_token(128, 12.3, runs=7),
        first_token(8 * K, 78.1),
        first_token(512, 37.5, cached=32 * K),
        throughput(32, 8 * K, K, 28813),
    ],
    "v3": [
        first_token(8 * K, 91.7),
        first_token(K, 62.9, cached=32 * K),
        step(32, K, 11.2),
        step(32, 8 * K, 11.63),
        step(1, 8 * K, 2.07),
        step_sharing([32 * K] * 32),
        step_sharing(range(K, 33 * K, K)),
    ],
    "glm": [
        first_token(8 * K, 82.2),
        first_token(K, 34.7, cached=32 * K),
        step(32, K, 9.82),
        step(32, 8 * K, 9.79),
        step(1, 8 * K, 2.42),
    ],
}


def print_profile(timer: Timer, batch: int, prompt: int, answer: int) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as run:
        timer.milliseconds(batch, prompt, answer)
    kernels = sorted(run.key_averages(), key=lambda kernel: -kernel.device_time_total)
    total, launches = sum(k.device_time_total for k in kernels), sum(k.count for k in kernels)
    print(f"\n{batch} x ({prompt} / {answer}): {total / 1000:.1f} ms in {launches} launches")
    for kernel in kernels[:22]:
        print(f"{kernel.device_time_total / 1000:9.2f} ms {kernel.count:6d} x {kernel.key[:110]}")


def measure(
    engine: str, model: str, rows: Sequence[Row], settings: dict[str, Any], profile: bool = False
) -> None:
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU")
    limits: dict[str, Any] = {"max_num_seqs": 256, "max_model_len": 40 * K}
    if model == "v4":  # The presets ship the FP8 cache.
        limits |= {"max_model_len": 129 * K, "kv_cache_dtype": "fp8"}
    started = time.perf_counter()
    timer = Timer(ENGINES[engine](MODELS[model], **limits | settings), MODELS[model]["vocab_size"])
    card, elapsed = torch.cuda.get_device_name(), time.perf_counter() - started
    print(
        f"{engine}, {model}, {card}, torch {torch.__version__}, {settings}: up in {elapsed:.0f} s"
    )
    gc.freeze()  # A worker does the same.
    for row in rows:
        print(row.report(figure := row.measure(timer)), flush=True)
        if row.decodes and model in STEP_BYTES:
            fp8_cache = settings.get("kv_cache_dtype") == "fp8"
            floor = STEP_BYTES[model](MODELS[model], *row.decodes, fp8_cache) / H100_BYTES_PER_MS
            print(
                f"    {figure / floor:.2f} x the H100's memory floor of {floor:.2f} ms", flush=True
            )
    if profile:
        for shape in ((1, 8 * K, 1), (1, 16, 100), (32, 16, 100)):
            print_profile(timer, *shape)
    gc.unfreeze()


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    """A flag that is not given stays out of the parsed options."""
    flags = parser.add_argument_group("engine settings", argument_default=argparse.SUPPRESS)
    flags.add_argument("--quantization", choices=["fp8"])
    flags.add_argument("--kv-cache-dtype", choices=["auto", "fp8"])
    flags.add_argument("--enforce-eager", action="store_true")
    flags.add_argument("--kernels", type=json.loads, help='for kvferry, as {"linear": "torch"}')
    flags.add_argument("--tuned-tiles", help="for kvferry, a table from `kvferry tune`")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("engine", choices=ENGINES)
    parser.add_argument("model", choices=ROWS)
    parser.add_argument("patterns", nargs="*", default=[""], metavar="PATTERN")
    parser.add_argument("--profile", action="store_true", help="list the kernels of three runs")
    add_engine_flags(parser)
    settings = vars(parser.parse_args())
    engine, model, patterns, profile = map(settings.pop, ("engine", "model", "patterns", "profile"))
    rows = [row for row in ROWS[model] if any(pattern in row.name for pattern in patterns)]
    if not rows:
        parser.error(f"no row matches; there are {'; '.join(row.name for row in ROWS[model])}")
    measure(engine, model, rows, settings, profile)


if __name__ == "__main__":
    main()
