"""DeepSeek-V4-Flash's first layers at their real widths, with random weights and FP4 experts.

    python -m benchmarks.deepseek_v4 [engine] [stack] [transformers] [--tiny]

engine: a decode step beside its floor, and the memory that a long prompt needs.
stack: 32 x (8192 / 1024) over HTTP, through a prefill and a decode worker.
transformers: decoding one request, with fewer layers for both, since its experts are bfloat16.
"""

import argparse
import gc
import random
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from benchmarks.engines import generator_of
from benchmarks.timer import Timer
from engine.core.sequence import Sequence
from engine.engine import Engine
from engine.kernels.experts.operands import GroupedWeight
from engine.layers.linear import Linear
from engine.layers.mlp import GatedMLP
from engine.layers.moe import MoE
from engine.models.deepseek_v4.attention import V4Attention
from engine.models.deepseek_v4.model import DeepseekV4, V4Layer
from engine.models.loader import load_model
from engine.runner.model_runner import ModelRunner
from hardware.distributed.parallel_state import ParallelState
from hardware.platform import resolve
from protocol.config import EngineConfig
from protocol.requests import SamplingParams
from tests.engine.deepseek_v4.published import FLASH, FP4

BATCH = 32
TIMED_STEPS = 128


@dataclass(frozen=True)
class Load:
    """The model's config, and the lengths of the requests that are timed."""

    config: dict
    prompt: int = 8192
    answer: int = 1024
    long_prompt: int = 128 << 10
    kv_cache_dtype: str = "auto"

    def settings(self) -> dict:
        return {
            "load_format": "dummy",
            "kv_cache_dtype": self.kv_cache_dtype,
            "max_num_seqs": BATCH,
            "max_model_len": self.long_prompt + self.answer,
            "kv_cache_tokens": (BATCH + 4) * (self.prompt + self.answer),
        }


class Subject:
    """One engine, and the experts that its last full decode step chose in each layer."""

    def __init__(self, load: Load, folder: str, ranks: ParallelState | None = None) -> None:
        setup = resolve(EngineConfig(folder=folder, **load.settings()))
        setup = replace(setup, ranks=ranks or ParallelState())
        self.model = load_model(setup, lambda stage: None)
        self.chosen: dict[int, torch.Tensor] = {}
        route = self.model.kernels.route

        def watched(logits, routing, token_ids):
            chosen, weights = route(logits, routing, token_ids)
            # Each replay of a graph refills the tensors of its capture.
            decoding = not setup.graphs or torch.cuda.is_current_stream_capturing()
            if decoding and len(logits) == BATCH:
                self.chosen[id(routing)] = chosen
            return chosen, weights

        self.model.kernels.route = watched
        self.engine = Engine(ModelRunner(self.model, setup))

    def decode_ms(self, requests: int, prompt: int) -> tuple[float, list[int]]:
        """Return a step's time, and how many experts each layer then used at the full batch."""
        vocabulary, rng = range(self.model.vocab_size), random.Random(requests)
        sampling = SamplingParams(max_tokens=2 * TIMED_STEPS + requests)
        running = [
            Sequence(rng.choices(vocabulary, k=prompt), prompt, sampling) for _ in range(requests)
        ]
        for sequence in running:
            self.engine.scheduler.add(sequence)
        times = []
        for goal in (4, 4 + TIMED_STEPS):
            while len(running[-1].tokens) < prompt + goal:
                self.engine.step()
            times.append(time.perf_counter())
        if (
            any(sequence.finish_reason for sequence in running)
            or self.engine.scheduler.counters.preemptions
        ):
            raise RuntimeError("the batch did not stay full")
        used = [len(chosen.unique()) for chosen in self.chosen.values()]
        for sequence in running:
            self.engine.scheduler.end(sequence)
        return 1000 * (times[1] - times[0]) / TIMED_STEPS, used


def size_of(part: object) -> int:
    """Count the bytes of the weights in a layer, or in any part of one."""
    if isinstance(part, Linear):
        part = part.method.weight
    if isinstance(part, (V4Layer, V4Attention, GatedMLP, MoE, GroupedWeight)):
        part = vars(part)
    if isinstance(part, dict):
        part = tuple(part.values())
    return sum(map(size_of, part)) if isinstance(part, tuple) else getattr(part, "nbytes", 0)


def step_bytes(model: DeepseekV4, experts_used: list[int], context: int) -> int:
    """Count the bytes of weights and KV rows that a step of the full batch cannot avoid reading."""
    config, total = model.config, size_of(model.vocabulary.lm_head.weight)
    for layer, used in zip(model.layers, experts_used, strict=True):
        unused = size_of(layer.moe.experts) * (1 - used / config.n_routed_experts)
        total += size_of(layer) - int(unused) - size_of(layer.moe.routing.by_token_id)
    for kv_group in model.kv_groups:
        rows = len(kv_group.live_rows(context))
        if kv_group.name == "csa":
            rows = min(rows, config.index_topk)
        if not kv_group.name.endswith("_raw"):
            total += BATCH * rows * kv_group.layers * kv_group.row_bytes
    return total


def copy_bandwidth() -> float:
    """Measure how many bytes the card reads and writes per second."""
    source = torch.empty(2 << 30, dtype=torch.uint8, device="cuda")
    target, repeats = source.clone(), 20
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(repeats):
        target.copy_(source)
    torch.cuda.synchronize()
    return 2 * repeats * source.nbytes / (time.perf_counter() - started)


def measure_engine(load: Load, subject: Subject) -> None:
    step, used = subject.decode_ms(BATCH, load.prompt)
    nbytes = step_bytes(subject.model, used, load.prompt)
    print(f"Batch {BATCH}: {step:.2f} ms a step, which reads {nbytes / 1e9:.2f} GB; experts {used}")
    print(f"Batch 1: {subject.decode_ms(1, load.prompt)[0]:.2f} ms a step", flush=True)
    if not torch.cuda.is_available():
        return
    bandwidth = copy_bandwidth()
    floor = 1000 * nbytes / bandwidth
    print(f"Floor at {bandwidth / 1e12:.2f} TB/s: {floor:.2f} ms; {step / floor:.2f} x, at most 2")
    timer = Timer(generator_of(subject.engine), subject.model.vocab_size)
    for prompt in (load.prompt, load.long_prompt):
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        elapsed = timer.milliseconds(1, prompt, 1) / 1000
        extra = (torch.cuda.max_memory_allocated() - held) / (1 << 30)
        print(
            f"{prompt} prompt tokens: {elapsed:.3f} s, {extra:.2f} GiB of activations", flush=True
        )


def measure_stack(load: Load, folder: str) -> None:
    from benchmarks.clients import measure
    from kvferry.bench.results import Workload
    from kvferry.report import print_run
    from tests.support.serving import serve

    flags = [f"--{name.replace('_', '-')}={value}" for name, value in load.settings().items()]
    flags += [f"--{role}-gpu-memory-utilization=0.48" for role in ("prefill", "decode")]
    workload = Workload(num_prompts=BATCH, input_len=load.prompt, output_len=load.answer, seed=1)
    with serve(folder, *flags) as server:
        ids = list(range(load.config["vocab_size"]))
        print_run(measure(server.url, workload, BATCH, token_ids=ids))
        server.wait_until_idle()
        print(f"{server.total('kv_bytes_received') / 1e6:,.0f} MB crossed the pair", flush=True)


@torch.inference_mode()
def transformers_decode_ms(config: dict, prompt: int) -> float:
    import transformers

    device = "cuda" if torch.cuda.is_available() else "cpu"
    plain = {key: value for key, value in config.items() if key not in FP4}
    with torch.device("meta"):
        model = transformers.DeepseekV4ForCausalLM(transformers.DeepseekV4Config(**plain))
    model = model.to(torch.bfloat16).to_empty(device=device).eval()
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_floating_point():
            tensor.normal_(0, 0.02)
        else:
            tensor.random_(config["n_routed_experts"])
    tokens = torch.randint(config["vocab_size"], (1, prompt), device=device)

    def elapsed(count: int) -> float:
        started = time.perf_counter()
        model.generate(tokens, min_new_tokens=count, max_new_tokens=count, do_sample=False).cpu()
        return time.perf_counter() - started

    elapsed(5)
    return 1000 * (elapsed(33) - elapsed(1)) / 32


def compare_with_transformers(load: Load, folder: str) -> None:
    # Its attention over a whole long prompt would not fit beside the weights.
    theirs = transformers_decode_ms(load.config, load.prompt // 8)
    release_memory()
    ours, _ = Subject(load, folder).decode_ms(1, load.prompt)
    layers = load.config["num_hidden_layers"]
    print(f"Batch 1, {layers} layers: {ours:.2f} ms a token; transformers {theirs:.2f} ms")
    print(f"{theirs / ours:.1f} x its rate, at least 5", flush=True)


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def main() -> None:
    from benchmarks.stack import save_model

    parts = {
        "stack": (8, measure_stack),
        "engine": (8, lambda load, folder: measure_engine(load, Subject(load, folder))),
        "transformers": (4, compare_with_transformers),
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--kv-cache-dtype", choices=["auto", "fp8"], default="auto")
    parser.add_argument("--tiny", action="store_true", help="a small shape and load, for a CPU")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {min(unknown)}")
    config, sizes = FLASH, {}
    if options.tiny:
        from tests.engine.deepseek_v4.tiny import FLASH_LIKE

        config = FLASH | FLASH_LIKE | {"compress_ratios": FLASH["compress_ratios"]}
        sizes = {"prompt": 256, "answer": 512, "long_prompt": 1024}
    elif not torch.cuda.is_available():
        parser.error("the real widths need a GPU; try --tiny")
    else:
        print(torch.cuda.get_device_name(), f"torch {torch.__version__}")
    for name in options.parts or parts:
        layers, run = parts[name]
        shape = config | FP4 | {"num_hidden_layers": layers}
        with tempfile.TemporaryDirectory() as folder:
            save_model(Path(folder), shape)
            run(Load(shape, kv_cache_dtype=options.kv_cache_dtype, **sizes), folder)
        release_memory()


if __name__ == "__main__":
    main()
