"""Measures how long the worst legal requests hold up a real decode worker's loop.

Run `python -m benchmarks.worker_stalls [WORD...]`, where the words choose cases. The model has V4's
KV layout and computes nothing, so what is left of each turn is the host's work, which a GPU would
wait for. Run it on an idle machine. It exits with 1 if a turn is over 100 ms.
"""

import argparse
import gc
import random
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from llguidance import LLMatcher

from benchmarks.shapes import FLASH_8_LAYERS
from benchmarks.stack import save_model
from benchmarks.stall_cases import CONTEXT
from benchmarks.stalls import LIMIT_MS
from engine.batch import Batch
from engine.runner.model_runner import ModelRunner
from protocol.requests import MAX_CHOICES
from router.api import schema
from tests.engine.deepseek_v4.tiny import FLASH_LIKE
from tests.worker.rig import Rig

VOCABULARY = 2048  # It is small, since a GPU would do the work on the logits.
SHAPE = FLASH_8_LAYERS | FLASH_LIKE | {"vocab_size": VOCABULARY, "eos_token_id": VOCABULARY - 1}
SHAPE |= {"sliding_window": 128, "max_position_embeddings": CONTEXT}
LONGEST_PROMPT = 1_040_000


class Case(NamedTuple):
    """One request, with the fields of its SamplingParams."""

    name: str
    tokens: int
    choices: int
    sampling: dict[str, Any]


def cases() -> Iterator[Case]:
    properties = {f"p{i}": {"type": "string"} for i in range(4000)}
    wide = {"type": "object", "properties": properties, "required": [*properties]}
    allowed = [*range(VOCABULARY)] * (schema.MAX_ALLOWED_TOKEN_IDS // VOCABULARY)
    fields = {
        "nothing else": {},
        "penalties": {"frequency_penalty": 1.0},
        "1,024 biases": {"logit_bias": dict.fromkeys(range(schema.MAX_LOGIT_BIASES), 1.0)},
        "2^18 allowed tokens": {"allowed_token_ids": tuple(allowed)},
        "20 logprobs": {"logprobs": 20},
        "a schema of 4,000 properties": {"grammar": LLMatcher.grammar_from_json_schema(wide)},
    }
    yield Case("1M tokens", LONGEST_PROMPT, 1, {})
    for size, tokens in ("10", 10), ("100k", 100_000), ("1M", LONGEST_PROMPT):
        for name, sampling in fields.items():
            yield Case(f"{size} tokens, n=128, {name}", tokens, MAX_CHOICES, sampling)


def compute_nothing(runner: ModelRunner, batch: Batch) -> torch.Tensor:
    return batch.select(torch.zeros(len(batch.token_ids), SHAPE["hidden_size"]))


def longest_turn_ms(rig: Rig, case: Case) -> float:
    """Run a request to its end, and then cancel it halfway, with its prompt cached."""
    loop, longest = rig.decode.loop, 0.0

    def run_once() -> bool:
        nonlocal longest
        began = time.perf_counter()
        stepped = type(loop).run_once(loop)
        longest = max(longest, time.perf_counter() - began)
        return stepped

    prompt = random.choices(range(VOCABULARY - 1), k=case.tokens)
    settings = case.sampling | {"request": {"choices": tuple(range(case.choices))}}
    with mock.patch.object(loop, "run_once", run_once):
        if failed := rig.ask(prompt, 4, **settings).failed:
            raise RuntimeError(f"{case.name} failed: {failed.message}")
        answer = rig.submit(prompt, 1000, **settings)
        rig.run_until(lambda: len(answer.choices) == case.choices)
        rig.cancel(answer)
        rig.settle()
    return 1000 * longest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", help="only the cases whose names hold one of these")
    words, worst = parser.parse_args().words or [""], 0.0
    torch.set_num_threads(1)
    sizes = {"kv_cache_tokens": 2 * CONTEXT, "max_num_seqs": 256, "max_num_batched_tokens": 8192}
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(ModelRunner, "_forward", compute_nothing),
        mock.patch("tests.worker.rig.Node._poison_unused_pages"),
    ):
        save_model(Path(folder), SHAPE)
        with Rig(folder, backend="shm", load_format="dummy", **sizes) as rig:
            gc.freeze()  # A serving worker does the same.
            for case in [c for c in cases() if any(word in c.name for word in words)]:
                worst = max(worst, turn_ms := longest_turn_ms(rig, case))
                print(f"{case.name:58}{turn_ms:6.0f} ms", flush=True)
    raise SystemExit(worst > LIMIT_MS)


if __name__ == "__main__":
    main()
