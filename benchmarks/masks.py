"""Measures how long a step waits for the masks of one request with a grammar.

Run `python -m benchmarks.masks TOKENIZER_JSON`. The time grows with the vocabulary, so give it a
real model's. Each choice takes random tokens among those that its grammar allows, so every draft
needs a mask and is accepted. It exits with 1 if a step waits over 100 ms.
"""

import argparse
import gc
import statistics
import time
from collections.abc import Iterator
from itertools import islice, product
from pathlib import Path

import numpy as np
from llguidance import LLMatcher
from tokenizers import Tokenizer

from benchmarks.stalls import LIMIT_MS
from engine.core.sequence import Sequence
from engine.core.step_builder import PlannedDrafts
from engine.sample.grammar import Grammars
from engine.sample.grammar_matcher import mask_words
from protocol.requests import MAX_CHOICES, SamplingParams
from protocol.status import ModelInfo

SECONDS = 8  # Each case runs this long.
STEP_S = 0.001  # The model takes this long, during which a background thread can work.
EOS = 1
CHOICES_AND_DRAFTS = (MAX_CHOICES, 0), (2, 3), (1, 5), (1, 16)
LONG_STRING = {"type": "string", "minLength": 30_000}
GRAMMARS = {
    "any JSON object": LLMatcher.grammar_from_json_schema({"type": "object"}),
    "a string that counts characters": LLMatcher.grammar_from_json_schema(LONG_STRING),
    "a rule for each character": LLMatcher.grammar_from_lark("start: c*\nc: /./"),
    "digits, then characters": LLMatcher.grammar_from_lark("start: /[0-9]{24}/ c*\nc: /./"),
    "a regex with many states": LLMatcher.grammar_from_regex("(.*[aeiou].{8}){3}"),
    "the same after 24 digits": LLMatcher.grammar_from_regex("[0-9]{24}(.*[aeiou].{8}){3}"),
    "right recursion": LLMatcher.grammar_from_lark("start: s\ns: /[a-e]/ s | /[a-e]/"),
    "an ambiguous grammar": LLMatcher.grammar_from_lark("start: s\ns: s s | /[a-z]/"),
}


def random_answer(matcher: LLMatcher, rng: np.random.Generator) -> Iterator[int]:
    while True:
        allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8).nonzero()[0]
        token = int(rng.choice(allowed[allowed != EOS] if len(allowed) > 1 else allowed))
        if not matcher.is_stopped():
            matcher.consume_token(token)
        yield token


def time_steps(
    grammars: Grammars, grammar: str, model: ModelInfo, count: int, drafts: int
) -> Iterator[float]:
    """Yield the milliseconds for which each step waits, with `count` choices."""
    sampling, rng = SamplingParams(max_tokens=1 << 20, grammar=grammar), np.random.default_rng(0)
    compiled = grammars.compiler.compile(grammar, object())
    choices = [Sequence([0], 1, sampling, req_index=i, grammar=compiled) for i in range(count)]
    # The answers come from a lexer of their own, so that they do not warm the one that is timed.
    start = LLMatcher(grammars.compiler._tokenizer, grammar, log_level=0)
    answers = {choice: random_answer(start.deep_copy(), rng) for choice in choices}
    compiled.result()
    deadline, failures = time.monotonic() + SECONDS, []
    while time.monotonic() < deadline and not failures:
        began = time.perf_counter()
        time.sleep(STEP_S)  # This is timed, since a thread that keeps the GIL would prolong it.
        skipped = grammars.plan(choices, [])
        batch = [choice for choice in choices if choice not in skipped]
        planned = {choice: PlannedDrafts(drafts) for choice in batch if len(choice.tokens) > 1}
        grammars.shorten_drafts(planned, batch)
        planning_s = time.perf_counter() - began - STEP_S
        lengths = (planned[choice].length if choice in planned else 0 for choice in batch)
        drafted = [(c, list(islice(answers[c], n))) for c, n in zip(batch, lengths, strict=True)]
        rows = sum(1 + len(accepted) for _, accepted in drafted)
        masks = np.empty((rows, mask_words(model.vocab_size)), np.int32)
        began = time.perf_counter()
        failures = grammars.fill(masks, drafted) if drafted else []
        yield 1000 * (planning_s + time.perf_counter() - began)
        for choice, accepted in drafted:
            choice.tokens.extend([*accepted, next(answers[choice])])
            choice.computed += 1 + len(accepted)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tokenizer", type=Path, help="a model's tokenizer.json")
    file = parser.parse_args().tokenizer
    size = Tokenizer.from_file(str(file)).get_vocab_size()
    model = ModelInfo(max_model_len=1 << 20, vocab_size=size, eos_token_ids=(EOS,), prefix_block=16)
    grammars, worst = Grammars(file, model), 0.0
    gc.freeze()  # A serving worker does the same.
    print(f"{'':52}{'median ms':>10}{'longest ms':>12}")
    for (name, grammar), (count, drafts) in product(GRAMMARS.items(), CHOICES_AND_DRAFTS):
        times = list(time_steps(grammars, grammar, model, count, drafts))
        case, worst = f"{name}, n={count}, {drafts} drafts", max(worst, *times)
        print(f"{case:52}{statistics.median(times):10.1f}{max(times):12.1f}", flush=True)
    raise SystemExit(worst > LIMIT_MS)


if __name__ == "__main__":
    main()
