"""Measures how long a step waits for the masks of 128 choices that share a grammar.

Run `python -m benchmarks.masks TOKENIZER_JSON`. The time grows with the vocabulary, so give it a
real model's. Each choice takes a random token among those that its mask allows.
"""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np
from llguidance import LLMatcher
from tokenizers import Tokenizer

from engine.core.sequence import Sequence
from engine.sample.grammar import Grammars, mask_words
from protocol.requests import MAX_CHOICES, SamplingParams
from protocol.status import ModelInfo

STEPS = 160
GRAMMARS = {
    "any JSON object": LLMatcher.grammar_from_json_schema({"type": "object"}),
    "a rule for each character": LLMatcher.grammar_from_lark("start: c*\nc: /./"),
    "a regex with many states": LLMatcher.grammar_from_regex("(.*[aeiou].{8}){3}"),
    "the same after 24 digits": LLMatcher.grammar_from_regex("[0-9]{24}(.*[aeiou].{8}){3}"),
    "digits, then characters": LLMatcher.grammar_from_lark("start: /[0-9]{24}/ c*\nc: /./"),
}


def time_steps(grammars: Grammars, grammar: str, model: ModelInfo) -> list[tuple[float, int]]:
    """Return each step's milliseconds, and how many choices it held."""
    sampling, rng = SamplingParams(max_tokens=STEPS, grammar=grammar), np.random.default_rng(0)
    choices: list[Sequence] = []
    for index in range(MAX_CHOICES):
        choices.append(Sequence([0], 1, sampling, req_index=index, siblings=choices))
    grammars.compile(grammar).result()
    steps = []
    for _ in range(STEPS):
        skipped = grammars.budget.skipped(choices)
        batch = [choice for choice in choices if choice not in skipped]
        masks = np.empty((len(batch), mask_words(model.vocab_size)), np.int32)
        began = time.perf_counter()
        if failures := grammars.fill(masks, [(choice, []) for choice in batch]):
            raise RuntimeError(failures[0][1])
        steps.append((1000 * (time.perf_counter() - began), len(batch)))
        for choice, mask in zip(batch, masks, strict=True):
            allowed = np.unpackbits(mask.view(np.uint8), bitorder="little").nonzero()[0]
            choice.tokens.append(rng.choice(allowed))
            choice.computed += 1
    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tokenizer", type=Path, help="a model's tokenizer.json")
    file = parser.parse_args().tokenizer
    vocab_size = Tokenizer.from_file(str(file)).get_vocab_size()
    model = ModelInfo(max_model_len=256, vocab_size=vocab_size, eos_token_ids=(1,), prefix_block=16)
    grammars = Grammars(file, model)
    print(f"{'':28}{'median ms':>10}{'longest ms':>12}{'choices a step':>16}")
    for name, grammar in GRAMMARS.items():
        times, sizes = zip(*time_steps(grammars, grammar, model), strict=True)
        median, size = statistics.median(times), statistics.median(sizes)
        print(f"{name:28}{median:10.1f}{max(times):12.1f}{size:16.0f}")


if __name__ == "__main__":
    main()
