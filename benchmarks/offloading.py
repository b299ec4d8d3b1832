"""The host tier's speed, with DeepSeek-V4-Flash's first 8 layers and the presets' FP8 cache.

    python -m benchmarks.offloading [--tiny]

It times a long conversation as it is computed and as it is reloaded, the reload beside a plain copy
from pinned memory, and decode steps while that conversation is offloaded.
"""

import argparse
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import torch

from benchmarks.stack import save_model
from engine.core.conversations import EndedSequence
from engine.core.sequence import Sequence
from protocol.config import EngineConfig, ReuseConfig, WorkerConfig
from protocol.requests import SamplingParams
from tests.engine.deepseek_v4.published import FLASH, FP4
from worker.loop import WorkerLoop
from worker.worker import Worker

LEAST_SHARE_OF_PINNED, MOST_STEP_COST, LEAST_SPEED_UP = 0.8, 0.02, 10
REPEATS = 5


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

    def resume(self, prompt: list[int], hashes: list[bytes]) -> tuple[float, float]:
        """Return the time to a first token from host memory, and the reload's bytes a second."""
        for block_hash in hashes:
            self.cache.prefixes.evict(block_hash)
        nbytes, reload_s = self.counters.reloaded_bytes, self.counters.reload_s
        seconds, _ = self.first_token(prompt)
        return seconds, (self.counters.reloaded_bytes - nbytes) / (
            self.counters.reload_s - reload_s
        )

    def step_s(self, batch: int, steps: int, offloaded: list[bytes] | None) -> float:
        """Return a decode step's mean time. The `offloaded` blocks are copied once meanwhile."""
        last = [self.add(self.text(256), 2 * steps) for _ in range(batch)][-1]
        self.run_until(lambda: len(last.answer) >= 4)
        goal, began = len(last.answer) + steps, time.perf_counter()
        if offloaded and self.cache.host:
            self.cache.host.forget(offloaded)
            for watcher in self.cache.end_watchers:
                watcher(EndedSequence(offloaded, 0, len(offloaded)))
        self.run_until(lambda: len(last.answer) >= goal)
        seconds = time.perf_counter() - began
        self.run_until(lambda: last.finish_reason and not self.loop.connector.awaits_device)
        return seconds / steps


def pinned_bytes_per_s(on_gpu: bool) -> float:
    source = torch.ones(1 << 28, dtype=torch.uint8, pin_memory=on_gpu)
    target, times = torch.empty_like(source, device="cuda" if on_gpu else "cpu"), []
    for _ in range(REPEATS):
        began = time.perf_counter()
        target.copy_(source)  # It returns once the copy is complete.
        times.append(time.perf_counter() - began)
    return len(source) / min(times)


def measure(subject: Subject, tokens: int, batch: int, steps: int) -> None:
    subject.first_token(subject.text(tokens))  # This compiles the kernels.
    computed_s, hashes = subject.first_token(prompt := subject.text(tokens))
    resumes = [subject.resume(prompt, hashes) for _ in range(REPEATS)]
    resumed_s, rate = map(statistics.median, zip(*resumes, strict=True))
    pinned = pinned_bytes_per_s(subject.loop.engine.runner.pool.gpu is not None)
    pairs = [[subject.step_s(batch, steps, h) for h in (None, hashes)] for _ in range(REPEATS)]
    alone_s, beside_s = map(statistics.median, zip(*pairs, strict=True))
    rows = {
        f"First token of {tokens:,}: {computed_s:.3f} s computed, {resumed_s:.3f} s reloaded": (
            computed_s >= LEAST_SPEED_UP * resumed_s
        ),
        f"Reload: {rate / 1e9:.1f} GB/s, against {pinned / 1e9:.1f} for a plain copy": (
            rate >= LEAST_SHARE_OF_PINNED * pinned
        ),
        f"Step at batch {batch}: {alone_s * 1e3:.2f} ms, {beside_s * 1e3:.2f} while offloading": (
            beside_s <= (1 + MOST_STEP_COST) * alone_s
        ),
    }
    for text, met in rows.items():
        print(f"{text}. The target is {'met' if met else 'MISSED'}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tiny", action="store_true", help="a small shape and load, for a CPU")
    config, (tokens, batch, steps, host_gib) = FLASH, (100_000, 32, 128, 4.0)
    if parser.parse_args().tiny:
        from tests.engine.deepseek_v4.tiny import FLASH_LIKE

        config = FLASH | FLASH_LIKE | {"compress_ratios": FLASH["compress_ratios"]}
        tokens, batch, steps, host_gib = 1000, 2, 5, 0.1
    elif not torch.cuda.is_available():
        parser.error("the real widths need a GPU; try --tiny")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        save_model(Path(folder), config | FP4 | {"num_hidden_layers": 8})
        engine = EngineConfig(
            folder=folder,
            load_format="dummy",
            kv_cache_dtype="fp8",
            max_num_seqs=batch,
            max_model_len=tokens + 1,
            # The batches of every repeat fit beside both conversations, so none is evicted.
            kv_cache_tokens=2 * tokens + 2 * REPEATS * batch * 1024,
        )
        reuse = ReuseConfig(kv_offloading_size=host_gib)
        worker = Worker(WorkerConfig(id="prefill", role="prefill", engine=engine, reuse=reuse), "-")
        loop = worker.build(stack)
        assert isinstance(loop, WorkerLoop)
        measure(Subject(loop), tokens, batch, steps)


if __name__ == "__main__":
    main()
