"""Measures how long the worst legal requests hold up a real decode worker's loop.

Run `python -m benchmarks.worker_stalls [WORD...]`, where the words choose cases. Each model has a
real KV layout and computes nothing, so what is left of each turn is the host's work, which a GPU
would wait for. Run it on an idle machine. It exits with 1 if a turn is over 100 ms.
"""

import argparse
import gc
import random
import tempfile
import time
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from llguidance import LLMatcher

from benchmarks.shapes import FLASH_8_LAYERS, QWEN3
from benchmarks.stack import save_model
from benchmarks.stall_cases import CONTEXT
from benchmarks.stalls import LIMIT_MS
from engine.batch import Batch
from engine.models.loader import default_block_size
from engine.runner.in_flight_step import InFlightStep
from engine.runner.model_runner import ModelRunner
from protocol.config import ReuseConfig
from protocol.requests import MAX_CHOICES
from router.api import schema
from router.routing.generation import BATCH_CHOICES_PER_WORKER, BATCH_TOKENS_PER_WORKER
from tests.engine.deepseek_v4.tiny import FLASH_LIKE
from tests.worker.rig import Rig

HOST_TIER_GIB = 1.0
VOCABULARY = 2048  # It is small, since a GPU would do the work on the logits.
COMMON = {"vocab_size": VOCABULARY, "eos_token_id": VOCABULARY - 1, "hidden_size": 64}
COMMON |= {"max_position_embeddings": CONTEXT}
NARROW = {
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 16,
}
DENSE = QWEN3 | NARROW | COMMON | {"intermediate_size": 64}
# The last two have the longest contexts for their sizes of page, as GLM-5 and Kimi-K2 do.
LAYOUTS = {
    "V4": FLASH_8_LAYERS | FLASH_LIKE | COMMON | {"sliding_window": 128},
    "pages of 64": DENSE,
    "pages of 16": DENSE | {"max_position_embeddings": CONTEXT // 4},
}


class Case(NamedTuple):
    """One request, with the fields of its SamplingParams, as a router gives it to one worker."""

    name: str
    tokens: int
    choices: int
    sampling: dict[str, Any]
    prompts: int = 1
    handoff: bool = True


def cases(context: int) -> Iterator[Case]:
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
    longest = context - 2048
    yield Case(f"{longest:,} tokens", longest, 1, {})
    for prompts in 2, 16, BATCH_CHOICES_PER_WORKER:
        tokens = BATCH_TOKENS_PER_WORKER // prompts
        choices = BATCH_CHOICES_PER_WORKER // prompts
        name = f"{prompts} prompts of {tokens:,} tokens, n={choices}"
        yield Case(name, tokens, choices, {}, prompts)
    for top, tokens in (0, min(longest, 699_000)), (20, 116_000):
        yield Case(f"{tokens:,} tokens, prompt_logprobs={top}", tokens, 1, {"prompt_logprobs": top})
        name = f"{tokens:,} tokens, prompt_logprobs={top}, no handoff"
        yield Case(name, tokens, 1, {"prompt_logprobs": top}, handoff=False)
    yield Case(f"{longest:,} tokens, no handoff", longest, 1, {}, handoff=False)
    for tokens in 10, 100_000, longest:
        for name, sampling in fields.items():
            yield Case(f"{tokens:,} tokens, n=128, {name}", tokens, MAX_CHOICES, sampling)


def compute_nothing(runner: ModelRunner, batch: Batch) -> torch.Tensor:
    return batch.select(torch.zeros(len(batch.token_ids), COMMON["hidden_size"]))


def score_nothing(step: InFlightStep, hidden: torch.Tensor) -> None:
    for part in step._prompt_slices:
        shape = len(part.following), 2 + 2 * part.alternatives
        step._prompt_logprobs.append(torch.zeros(shape, dtype=torch.int32))


def longest_turn_ms(rig: Rig, case: Case) -> float:
    """Run a request to its end, and then cancel it halfway, with its prompt cached."""
    loop, longest = rig.decode.loop, 0.0

    def run_once() -> bool:
        nonlocal longest
        began = time.perf_counter()
        stepped = type(loop).run_once(loop)
        longest = max(longest, time.perf_counter() - began)
        return stepped

    # The garbage collector would walk through lists, which a real worker never has.
    draws = (random.choices(range(VOCABULARY - 1), k=case.tokens) for _ in range(case.prompts))
    prompts = [array("I", tokens) for tokens in draws]
    request = {"choices": tuple(range(case.choices))} | ({} if case.handoff else {"prefill": None})
    settings = case.sampling | {"request": request}
    with mock.patch.object(loop, "run_once", run_once):
        answers = [rig.submit(prompt, 4, **settings) for prompt in prompts]
        rig.finish(*answers)
        if failures := [answer.failed for answer in answers if answer.failed]:
            raise RuntimeError(f"{case.name} failed: {failures[0].message}")
        answers = [rig.submit(prompt, 1000, **settings) for prompt in prompts]
        rig.run_until(lambda: all(len(answer.choices) == case.choices for answer in answers))
        for answer in answers:
            rig.cancel(answer)
        rig.settle()
    return 1000 * longest


def measure(layout: str, words: list[str]) -> Iterator[float]:
    sizes = {"kv_cache_tokens": 2 * CONTEXT, "max_num_seqs": 256, "max_num_batched_tokens": 8192}
    every = cases(LAYOUTS[layout]["max_position_embeddings"])
    chosen = [c for c in every if any(word in f"{layout}: {c.name}" for word in words)]
    if not chosen:
        return
    with tempfile.TemporaryDirectory() as folder:
        save_model(Path(folder), LAYOUTS[layout])
        sizes["block_size"] = default_block_size(Path(folder))
        reuse = ReuseConfig(kv_offloading_size=HOST_TIER_GIB)  # The presets have a host tier too.
        with Rig(folder, backend="shm", load_format="dummy", reuse=reuse, **sizes) as rig:
            gc.freeze()  # A serving worker does the same.
            for case in chosen:
                yield (turn_ms := longest_turn_ms(rig, case))
                print(f"{layout + ': ' + case.name:70}{turn_ms:6.0f} ms", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", help="only the cases whose names hold one of these")
    words = parser.parse_args().words or [""]
    torch.set_num_threads(1)
    with (
        mock.patch.object(ModelRunner, "_forward", compute_nothing),
        mock.patch.object(InFlightStep, "_score_prompts", score_nothing),
        mock.patch("tests.worker.rig.Node._poison_unused_pages"),
    ):
        worst = max(turn_ms for layout in LAYOUTS for turn_ms in measure(layout, words))
    raise SystemExit(worst > LIMIT_MS)


if __name__ == "__main__":
    main()
