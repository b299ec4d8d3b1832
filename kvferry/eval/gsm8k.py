"""GSM8K: its questions, the few-shot prompt, and the scoring of answers."""

import asyncio
import re
from decimal import Decimal
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from kvferry.bench.results import Load, Run, summarise
from kvferry.client import COMPLETIONS, Client, TimedRequest
from kvferry.jsonl import read_records
from kvferry.report import progress_bar
from protocol.errors import ConfigError

HUB_DATASET = "openai/gsm8k"
_MARK = "####"
_NEXT_QUESTION = "Question:"
_NUMBER = re.compile(r"(?:(?<![\w)])-)?\$?(?:\d+(?:,\d{3})*(?:\.\d+)?|\.\d+)")


class Problem(Struct, frozen=True):
    """One record of the data set."""

    question: Annotated[str, Meta(min_length=1)]
    answer: str | int | float  # This is a worked solution, or the number alone.

    def __post_init__(self) -> None:
        if final_number(str(self.answer)) is None:
            raise ValueError("its `answer` has no number")


class GradedAnswer(Struct, frozen=True, kw_only=True):
    """The model's answer to one question, beside the expected number."""

    expected: str
    given: str | None  # This is None if the text has no number, or the request failed.
    text: str
    error: str | None


class Score(Struct, frozen=True, kw_only=True, tag_field="format", tag="kvferry-gsm8k"):
    """The saved result. Fields may be added, not changed."""

    version: int = 1
    model: str
    num_shots: int
    accuracy: float  # It is over all questions, so a failed request is a wrong answer.
    correct: int
    invalid: int
    run: Run
    answers: list[GradedAnswer]


def final_number(text: str) -> str | None:
    """Return the first number after the mark, or else the last in the text, in a normal form."""
    working, _, result = text.partition(_MARK)
    numbers = _NUMBER.findall(result)[:1] or _NUMBER.findall(working)[-1:]
    if not numbers:
        return None
    return f"{Decimal(re.sub('[$,]', '', numbers[0])).normalize():f}"


def load_problems(
    path: Path | None, shots_path: Path | None, num_shots: int
) -> tuple[list[Problem], list[Problem]]:
    """Return the examples and the questions. A lone file's first records are the examples."""
    questions = read_records(path, Problem) if path else _from_hub("test")
    if shots_path:
        shots = read_records(shots_path, Problem)
    elif path:
        shots, questions = questions, questions[num_shots:]
    else:
        shots = _from_hub("train")
    if len(shots) < num_shots or not questions:
        source = shots_path or path or HUB_DATASET
        raise ConfigError(f"{source} has {len(shots)} records, too few for --num-shots {num_shots}")
    return shots[:num_shots], questions


def _from_hub(split: str) -> list[Problem]:
    from huggingface_hub import hf_hub_download

    try:
        from pyarrow import parquet
    except ImportError:
        raise ConfigError(
            "the hub keeps GSM8K as Parquet: pip install pyarrow, or give --dataset-path"
        ) from None
    name = f"main/{split}-00000-of-00001.parquet"
    try:
        file = hf_hub_download(HUB_DATASET, name, repo_type="dataset")
    except Exception as error:  # The hub's client passes on its HTTP libraries' errors.
        reason = str(error).strip().partition("\n")[0]
        raise ConfigError(f"cannot fetch {HUB_DATASET}, so give --dataset-path: {reason}") from None
    return msgspec.convert(parquet.read_table(file).to_pylist(), list[Problem])


async def score(
    client: Client, shots: list[Problem], questions: list[Problem], max_tokens: int, load: Load
) -> Score:
    examples = "".join(f"{_ask(shot)} {shot.answer}\n\n" for shot in shots)
    settings = {"max_tokens": max_tokens, "temperature": 0, "stop": [_NEXT_QUESTION]}
    slots = asyncio.Semaphore(load.max_concurrency or len(questions))
    with progress_bar("GSM8K", len(questions)) as advance:

        async def ask(problem: Problem) -> TimedRequest:
            async with slots:
                body = {"prompt": examples + _ask(problem)} | settings
                exchange = await client.stream(COMPLETIONS, body)
            advance(bool(exchange.error))
            return exchange

        # The first goes alone, and leaves the examples in the prefix cache for the rest.
        exchanges = [await ask(questions[0]), *await asyncio.gather(*map(ask, questions[1:]))]
    answers = [
        GradedAnswer(
            expected=str(final_number(str(problem.answer))),
            given=None if e.error else final_number(e.text.partition(_NEXT_QUESTION)[0]),
            text=e.text,
            error=e.error,
        )
        for problem, e in zip(questions, exchanges, strict=True)
    ]
    correct = sum(answer.given == answer.expected for answer in answers)
    return Score(
        model=client.model,
        num_shots=len(shots),
        accuracy=correct / len(answers),
        correct=correct,
        invalid=sum(answer.given is None and not answer.error for answer in answers),
        run=summarise(exchanges, load, {}),
        answers=answers,
    )


def _ask(problem: Problem) -> str:
    return f"{_NEXT_QUESTION} {problem.question}\nAnswer:"
