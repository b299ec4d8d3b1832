"""Host time for one decode step, at the usual size and at ten times the batch or the context.

    python -m benchmarks.host_time

The model has one layer: a decode step is a graph, so the host's work does not depend on depth.
"""

import random
import time

import torch

from benchmarks.engines import build_engine
from benchmarks.shapes import MODELS
from engine.core.sequence import Sequence
from engine.engine import Engine
from protocol.requests import SamplingParams

SIZES = [(256, 1024), (2560, 1024), (256, 10240)]
STEPS = 128


def milliseconds_per_step(engine: Engine, batch: int, context: int) -> float:
    """Time reading one step, and planning and launching the next, without the wait between them."""
    sampling = SamplingParams(max_tokens=10_000)
    prompts = (random.choices(range(1000), k=context) for _ in range(batch))
    sequences = [Sequence(prompt, context, sampling) for prompt in prompts]
    for sequence in sequences:
        engine.scheduler.add(sequence)
    while not sequences[-1].answer:
        engine.step()
    spent = 0.0
    for _ in range(STEPS):
        torch.cuda.synchronize()
        started = time.perf_counter()
        engine.step()
        spent += time.perf_counter() - started
    if len(engine.scheduler.running) != batch:
        raise RuntimeError("the batch did not fit in the pool")
    for sequence in sequences:
        engine.scheduler.end(sequence)
    return 1000 * spent / STEPS


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU")
    model = MODELS["0.6B"] | {"num_hidden_layers": 1}
    engine = build_engine(model, max_num_seqs=2560, kv_cache_tokens=5_000_000)
    for batch, context in SIZES:
        spent = milliseconds_per_step(engine, batch, context)
        print(f"{batch:>5} sequences of {context:>6} tokens: {spent:.2f} ms a step", flush=True)


if __name__ == "__main__":
    main()
