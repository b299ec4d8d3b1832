"""What FP8 weights and an FP8 KV cache cost in perplexity, on GSM8K's questions and answers.

python -m benchmarks.perplexity MODEL_FOLDER test.jsonl
"""

import argparse
import json
import math
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer

from engine.core.scheduler_output import SchedulerOutput, TableWrite
from engine.runner.model_runner import ModelRunner
from engine.runner.startup import load_runner
from protocol.config import EngineConfig

WINDOW = 512
VARIANTS: dict[str, dict[str, Any]] = {
    "neither": {},
    "FP8 weights": {"quantization": "fp8"},
    "FP8 KV cache": {"kv_cache_dtype": "fp8"},
    "both": {"quantization": "fp8", "kv_cache_dtype": "fp8"},
}


def loss(runner: ModelRunner, tokens: list[int]) -> float:
    """Return the mean negative log-probability of every token but the first."""
    plan = SchedulerOutput([0], [0], [len(tokens)], tokens)
    for kv_group, pages in enumerate(runner.layout.pages):
        plan.table_writes.append(TableWrite(kv_group, 0, 0, list(range(pages))))
    hidden: list[torch.Tensor] = []
    runner.launch(plan, inspect_hidden=hidden.append)
    logits = runner.logits(hidden[0][:-1]).cpu()
    return torch.nn.functional.cross_entropy(logits, torch.tensor(tokens[1:])).item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("problems", type=Path)
    parser.add_argument("--windows", type=int, default=16, help=f"of {WINDOW} tokens each")
    arguments = parser.parse_args()
    problems = map(json.loads, arguments.problems.read_text().splitlines())
    text = "\n\n".join(f"{problem['question']}\n{problem['answer']}" for problem in problems)
    tokens = Tokenizer.from_file(str(arguments.folder / "tokenizer.json")).encode(text).ids
    starts = range(0, len(tokens) - WINDOW + 1, WINDOW)[: arguments.windows]
    baseline = None
    for name, settings in VARIANTS.items():
        config = EngineConfig(folder=str(arguments.folder), kv_cache_tokens=WINDOW, **settings)
        runner = load_runner(config)
        losses = [loss(runner, tokens[start : start + WINDOW]) for start in starts]
        perplexity = math.exp(sum(losses) / len(losses))
        baseline = baseline or perplexity
        print(f"{name:<13} {perplexity:.3f} {perplexity / baseline - 1:+.1%}", flush=True)


if __name__ == "__main__":
    main()
