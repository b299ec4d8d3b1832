"""The host's time to look a prompt up in the prefix cache, and for a step while a request waits.

    python -m benchmarks.lookup

The streams are DeepSeek-V4-Flash's. There are no tensors, so it needs no GPU.
"""

import random
import statistics
import time

from benchmarks.conversations import flash_kv_groups
from engine.core.kv_cache_manager import KVCacheManager
from engine.core.scheduler import EngineOutput, Scheduler
from engine.core.scheduler_output import ModelRunnerOutput
from engine.core.sequence import Sequence, SequenceStatus
from protocol.layout import layout_for_tokens

LENGTHS = (1 << 17, 1 << 19, 1 << 20)
WAITING_STEPS = 2048


def prompt(token_ids: list[int]) -> Sequence:
    return Sequence(token_ids, len(token_ids), sampling=None)


def compute(scheduler: Scheduler, sequence: Sequence) -> None:
    scheduler.add(sequence)
    while sequence.status is not SequenceStatus.PREFILLED:
        if step := scheduler.schedule(output := EngineOutput()):
            scheduler.update_from_output(step, ModelRunnerOutput([]), output)


def measure(length: int) -> tuple[float, float]:
    """Return the milliseconds of a lookup, with its hashing, and of a step while it waits."""
    cache = KVCacheManager(layout_for_tokens(flash_kv_groups(), 2 * length, 256, 8192))
    scheduler = Scheduler(cache, 256, 8192)
    document = random.Random(0).choices(range(129_280), k=length)
    compute(scheduler, first := prompt(document))
    scheduler.end(first)
    # The worst case is a match of every block with no window, so that all of them are searched.
    cache.prefixes.windows.evict(cache.prefixes.windows.pages_of)
    lookups = []
    for _ in range(5):
        question, started = prompt(document), time.perf_counter()
        cache.find_cached_prefix(question)
        lookups.append(time.perf_counter() - started)

    compute(scheduler, first := prompt(document))
    scheduler.end(first)
    compute(scheduler, prompt([0] * length))  # It keeps its pages, so the next has too few.
    scheduler.add(waiting := prompt(document + document[:4096]))
    scheduler.schedule(EngineOutput())
    started = time.perf_counter()
    for _ in range(WAITING_STEPS):
        scheduler.schedule(EngineOutput())
    step_s = (time.perf_counter() - started) / WAITING_STEPS
    if waiting.status is not SequenceStatus.WAITING or waiting.work.uncached > length // 2:
        raise RuntimeError("the request was meant to wait, with its prefix cached")
    return 1000 * statistics.median(lookups), 1000 * step_s


def main() -> None:
    for length in LENGTHS:
        lookup_ms, step_ms = measure(length)
        print(
            f"{length:9,} tokens: a lookup takes {lookup_ms:5.1f} ms (at most 50), "
            f"and a step while it waits {step_ms:.3f} ms (under 0.1)",
            flush=True,
        )


if __name__ == "__main__":
    main()
