"""The host tier's speed, with DeepSeek-V4-Flash's shapes and the presets' FP8 cache.

    python -m benchmarks.offloading [reload] [worker] [--tiny]

reload: a long conversation's KV of all 43 layers, reloaded and verified, beside a pinned copy.
worker: the first 8 layers, with random weights. It times that conversation's first token, computed
and reloaded, and decode steps with and without its offload. The status is 1 if a target is missed.
"""

import argparse
import gc
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.conversations import flash_kv_groups
from benchmarks.stack import save_model
from engine.core.conversations import EndedSequence
from engine.core.sequence import Sequence
from hardware.memory import allocate_pool
from hardware.pending import spawn
from protocol.config import EngineConfig, ReuseConfig, TransportConfig, WorkerConfig
from protocol.layout import PageRows, PoolLayout, prefix_block
from protocol.requests import SamplingParams
from tests.engine.deepseek_v4.published import FLASH, FP4
from transport.host_tier import HostTier
from worker.loop import WorkerLoop
from worker.worker import Worker

LEAST_SHARE_OF_PINNED, MOST_STEP_COST, LEAST_SPEED_UP = 0.8, 0.02, 10
REPEATS = 6
SHORT_PROMPT = 128

Row = tuple[str, bool | None]  # A line of the report says whether its target is met, if it has one.


class Load(NamedTuple):
    """The model's config, and the sizes of what is timed."""

    config: dict
    tokens: int = 100_000
    batch: int = 32
    steps: int = 48  # The conversation is offloaded once in this many steps.
    # A step's time wanders by more than an offload costs, so many runs are compared in pairs.
    pairs: int = 30
    host_gib: float = 1.0
    gpu: int | None = 0


def median_s(action: Callable[[], object], prepare: Callable[[], object] = lambda: None) -> float:
    """The first run is left out, since it fills the allocators' caches."""
    times = []
    for _ in range(1 + REPEATS):
        prepare()
        began = time.perf_counter()
        action()
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


def finish(*copies: Coroutine[Any, Any, None]) -> None:
    pending = list(map(spawn, copies))
    while pending := [each for each in pending if not each.done()]:
        time.sleep(0)


def measure_reload(load: Load) -> Iterator[Row]:
    kv_groups, dice = flash_kv_groups(), random.Random(0)
    tokens = load.tokens - load.tokens % prefix_block(kv_groups)
    entries = [range(group.first_live_page(tokens), group.pages_for(tokens)) for group in kv_groups]
    layout = PoolLayout(kv_groups, tuple(map(len, entries)))
    rows = [
        [PageRows(i, entry * g.rows_per_page, g.rows_per_page) for i, entry in enumerate(own)]
        for g, own in zip(kv_groups, entries, strict=True)
    ]
    pages = [dice.sample(range(count), count) for count in layout.pages]
    pool, nbytes = allocate_pool(layout.nbytes, load.gpu), layout.bytes_of(rows)
    tier, target = HostTier(pool, layout, layout), pool.tensor[:nbytes]

    def wipe() -> None:
        """A reload that copied too little then fails its checksums."""
        pool.tensor.zero_().max().item()

    def reload_rate(count: int) -> float:
        seconds = median_s(lambda: finish(*(tier.reload(rows, pages) for _ in range(count))), wipe)
        return count * nbytes / seconds / 1e9

    pool.tensor.random_().max().item()  # Reading a result waits for the device.
    offload_s = median_s(lambda: finish(tier.offload(rows, pages, None)))
    yield f"Offload of {nbytes / 1e6:.0f} MB: {nbytes / offload_s / 1e9:.1f} GB/s", None
    source = torch.ones(nbytes, dtype=torch.uint8, pin_memory=load.gpu is not None)
    pinned, alone = nbytes / median_s(lambda: target.copy_(source)) / 1e9, reload_rate(1)
    text = f"Reload: {alone:.1f} GB/s, or {alone / pinned:.0%} of a pinned copy's {pinned:.1f}"
    yield text, alone >= LEAST_SHARE_OF_PINNED * pinned
    yield f"Four reloads at once: {reload_rate(4):.1f} GB/s", None
    for programs in (16, 256, 4096):
        tier.memory.reading.programs = programs
        yield f"Reload with {programs} programs: {reload_rate(1):.1f} GB/s", None


class Subject:
    """One worker's loop. Its role is prefill, which lets sequences run without a router."""

    def __init__(self, loop: WorkerLoop) -> None:
        self.loop, self.cache, self.counters = loop, loop.engine.cache, loop.counters
        self._random = random.Random(0)

    def text(self, tokens: int) -> list[int]:
        return self._random.choices(range(self.loop.engine.runner.info.vocab_size), k=tokens)

    def add(self, prompt: list[int], max_tokens: int) -> Sequence:
        sequence = Sequence(prompt[:], len(prompt), SamplingParams(max_tokens=max_tokens))
        self.loop.engine.scheduler.add(sequence)
        return sequence

    def run_until(self, condition: Callable[[], object]) -> float:
        began, wait_s = time.perf_counter(), 0.0
        while not condition():
            wait_s = 0.0 if self.loop.run_once(wait_s) else self.loop.pause()
        return time.perf_counter() - began

    def first_token(self, prompt: list[int]) -> tuple[float, list[bytes]]:
        """Return its time, and the prompt's hashes once they have been offloaded."""
        sequence = self.add(prompt, 1)
        seconds = self.run_until(lambda: sequence.finish_reason)
        self.run_until(lambda: not self.loop.connector.awaits_device)
        return seconds, self.cache.block_hashes(sequence, sequence.kv.cached_blocks)

    def resume_s(self, prompt: list[int], hashes: list[bytes]) -> float:
        """Return the time to a first token, when only the host has the prompt."""
        self.cache.prefixes.evict(hashes)
        expected = self.counters.reloaded_tokens + len(hashes) * self.cache.block
        seconds, _ = self.first_token(prompt)
        if self.counters.reloaded_tokens != expected:
            raise RuntimeError("the prompt was not reloaded whole")
        return seconds

    def step_s(self, watched: Sequence, steps: int, offloaded: list[bytes]) -> float:
        """Return a decode step's mean time. The `offloaded` blocks are copied once meanwhile."""
        assert self.cache.host
        self.cache.host.forget(offloaded)
        self._run_steps(watched, 2)
        before, began = self.counters.offloaded_bytes, time.perf_counter()
        for watcher in self.cache.end_watchers if offloaded else ():
            watcher(EndedSequence(offloaded, 0, len(offloaded)))
        self._run_steps(watched, steps)
        seconds = time.perf_counter() - began
        if bool(offloaded) != (self.counters.offloaded_bytes > before) or self.counters.preemptions:
            raise RuntimeError("the batch did not stay full, or the offload outlasted its steps")
        return seconds / steps

    def _run_steps(self, watched: Sequence, steps: int) -> None:
        goal = len(watched.tokens) + steps
        self.run_until(lambda: len(watched.tokens) >= goal)


def measure_worker(load: Load) -> Iterator[Row]:
    answer = (2 * load.pairs + 2) * (load.steps + 4) + load.batch
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        subject = start_worker(stack, folder, load, answer)
        subject.first_token(subject.text(load.tokens // 10))
        computed_s, hashes = subject.first_token(prompt := subject.text(load.tokens))
        resumed_s = statistics.median(subject.resume_s(prompt, hashes) for _ in range(REPEATS))
        text = f"First token of {load.tokens:,}: {computed_s:.3f} s, or {resumed_s:.3f} s reloaded"
        yield text, computed_s >= LEAST_SPEED_UP * resumed_s

        last = [subject.add(subject.text(SHORT_PROMPT), answer) for _ in range(load.batch)][-1]
        subject.run_until(lambda: len(last.answer) >= load.steps)
        alone: list[float] = []
        beside: list[float] = []
        # The order alternates, as steps slow down with the context.
        for repeat in range(load.pairs):
            for times, offloaded in [(alone, []), (beside, hashes)][:: (-1) ** repeat]:
                times.append(subject.step_s(last, load.steps, offloaded))
        costs = [b / a - 1 for a, b in zip(alone, beside, strict=True)]
        cost, step_ms = statistics.mean(costs), 1e3 * statistics.median(alone)
        error = statistics.stdev(costs) / len(costs) ** 0.5
        text = (
            f"Step at batch {load.batch}: {step_ms:.2f} ms, and {cost:+.1%} with an offload every "
            f"{load.steps} steps (standard error {error:.1%})"
        )
        yield text, cost <= MOST_STEP_COST


def start_worker(stack: ExitStack, folder: str, load: Load, answer: int) -> Subject:
    save_model(Path(folder), load.config | FP4 | {"num_hidden_layers": 8})
    engine = EngineConfig(
        folder=folder,
        load_format="dummy",
        kv_cache_dtype="fp8",
        max_num_seqs=load.batch,
        max_model_len=load.tokens + 1,
        # The batch fits beside the conversation, so that nothing is evicted.
        kv_cache_tokens=2 * (load.tokens + load.batch * (SHORT_PROMPT + answer)),
    )
    config = WorkerConfig(
        id="prefill",
        role="prefill",
        engine=engine,
        transport=TransportConfig(backend="tcp"),
        reuse=ReuseConfig(kv_offloading_size=load.host_gib),
    )
    loop = Worker(config, "-").build(stack)
    assert isinstance(loop, WorkerLoop)
    gc.freeze()  # A serving worker does the same.
    return Subject(loop)


def main() -> None:
    parts = {"reload": measure_reload, "worker": measure_worker}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default all")
    parser.add_argument("--tiny", action="store_true", help="a small shape and load, for a CPU")
    options, load, missed = parser.parse_args(), Load(FLASH), False
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {', '.join(sorted(unknown))}")
    if options.tiny:
        from tests.engine.deepseek_v4.tiny import FLASH_LIKE

        config = FLASH | FLASH_LIKE | {"compress_ratios": FLASH["compress_ratios"]}
        load = Load(config, tokens=1000, batch=2, steps=4, pairs=4, host_gib=0.1, gpu=None)
    elif not torch.cuda.is_available():
        parser.error("the real widths need a GPU; try --tiny")
    for part in options.parts or parts:
        for text, met in parts[part](load):
            verdict = {True: ". The target is met", False: ". The target is MISSED", None: ""}[met]
            print(text + verdict, flush=True)
            missed |= met is False
        gc.collect()  # Memory that was freed during the next part's graph capture would break it.
    sys.exit(missed)


if __name__ == "__main__":
    main()
