"""Six workloads on one engine with dummy weights, each beside its floor and the peer's figure.

    python -m benchmarks.workloads [W1 W2 ...] [--quantization fp8] [--kv-cache-dtype fp8]

The peer is mini-sglang 20fcd7f in bfloat16, as measured on the card named.
"""

import argparse
import gc
import json
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch

from engine.engine import Engine
from engine.runner.model_runner import load_runner
from protocol.config import EngineConfig
from protocol.requests import SamplingParams

QWEN3 = {
    "architectures": ["Qwen3ForCausalLM"],
    "vocab_size": 151936,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_theta": 1e6,
    "max_position_embeddings": 40960,
}
SHAPE_KEYS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
MODELS = {
    "8B": QWEN3 | dict(zip(SHAPE_KEYS, (36, 4096, 12288, 32), strict=True)),
    "0.6B": QWEN3
    | dict(zip(SHAPE_KEYS, (28, 1024, 3072, 16), strict=True), tie_word_embeddings=True),
}


class Workload(NamedTuple):
    """One timed workload, with the figures that its result is compared with."""

    model: str
    requests: int
    prompt: int
    answer: int
    peer: dict[str, float]
    h100_floor: float  # It assumes bfloat16, and that nothing overlaps.

    @property
    def unit(self) -> str:
        if self.requests > 1:
            return "tokens/s"
        return "ms to first token" if self.answer == 1 else "ms per token"


WORKLOADS = {
    "W1": Workload("8B", 1, 128, 257, {"H100": 6.91, "H200": 5.32}, 4.9),
    "W2": Workload("8B", 1, 8192, 1, {"H100": 244, "H200": 242}, 195),
    "W3": Workload("8B", 32, 8192, 1024, {"H100": 10164, "H200": 12887}, 11900),
    "W4": Workload("8B", 256, 1024, 256, {"H100": 26504, "H200": 29184}, 30600),
    "W5": Workload("0.6B", 1, 128, 257, {"H100": 1.63, "H200": 1.69}, 0.4),
    "W6": Workload("0.6B", 256, 1024, 256, {"H100": 78792, "H200": 97202}, 100700),
}
_draws = random.Random(0)


def build_engine(model: dict[str, Any], **settings: Any) -> Engine:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(model))
        return Engine(load_runner(EngineConfig(folder=folder, load_format="dummy", **settings)))


def seconds(engine: Engine, requests: int, prompt: int, answer: int) -> float:
    """Time greedy answers, with no stop token, to fresh random prompts all submitted at once."""
    vocabulary = range(engine.runner.info.vocab_size)
    prompts = [_draws.choices(vocabulary, k=prompt) for _ in range(requests)]
    started = time.perf_counter()
    answers = engine.generate(prompts, SamplingParams(max_tokens=answer))
    elapsed = time.perf_counter() - started
    if any(len(tokens) != answer for tokens in answers):
        raise RuntimeError("an answer was cut short")
    return elapsed


def measure(engine: Engine, workload: Workload) -> float:
    _, requests, prompt, answer, *_ = workload
    seconds(engine, 1, prompt, 2)
    if requests > 1:
        return requests * (prompt + answer) / seconds(engine, requests, prompt, answer)

    def median_ms(tokens: int) -> float:
        return 1000 * statistics.median(seconds(engine, 1, prompt, tokens) for _ in range(3))

    return median_ms(1) if answer == 1 else (median_ms(answer) - median_ms(1)) / (answer - 1)


def report(name: str, figure: float, device_name: str) -> str:
    workload = WORKLOADS[name]
    card = "H200" if "H200" in device_name else "H100"
    shape = f"{workload.requests} x ({workload.prompt} / {workload.answer})"
    return (
        f"{name} {workload.model:>4} {shape:<19} {figure:>10,.2f} {workload.unit:<17} "
        f"H100 floor {workload.h100_floor:>7,}   {card} peer {workload.peer[card]:>6,}   "
        f"{figure / workload.peer[card]:.3f} x peer"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(WORKLOADS), metavar="WORKLOAD")
    parser.add_argument("--quantization", choices=["fp8"])
    parser.add_argument("--kv-cache-dtype", choices=["auto", "fp8"], default="auto")
    parser.add_argument("--enforce-eager", action="store_true")
    parser.add_argument("--kernels", type=json.loads, default={}, help='as {"linear": "torch"}')
    settings = vars(parser.parse_args())
    names = settings.pop("names")
    if unknown := set(names) - set(WORKLOADS):
        parser.error(f"there is no workload {min(unknown)}")
    if not torch.cuda.is_available():
        parser.error("these workloads need a GPU")
    print(torch.cuda.get_device_name(), f"torch {torch.__version__}", settings)
    for model in MODELS:
        if chosen := [name for name in names if WORKLOADS[name].model == model]:
            engine = build_engine(MODELS[model], **settings)
            gc.freeze()  # A worker does the same.
            for name in chosen:
                figure = measure(engine, WORKLOADS[name])
                print(report(name, figure, engine.runner.device_name), flush=True)
            del engine
            gc.unfreeze()
            gc.collect()
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
