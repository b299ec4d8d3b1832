"""The conversations that a benchmark sends."""

import random
from itertools import cycle, islice
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct

from kvferry.bench.results import Workload
from kvferry.client import CHAT
from kvferry.jsonl import read_records
from protocol.errors import ConfigError

DEFAULT_NUM_PROMPTS = 100
# After a space, each of these words is one token in the common vocabularies.
WORDS = (
    "time year people way day man thing woman life child world school state family student group "
    "country problem hand part place case week company system program question work night point "
    "home water room mother area money story fact month right study book eye job word business "
    "issue side kind head house service friend father power hour game line end member law car "
    "city name team minute idea body back face level office door health person art war history "
    "party result change morning reason research girl moment air teacher force road river light"
)


class BenchTurn(Struct, frozen=True):
    """One request to send. It is also the format of a record in a custom JSONL file."""

    prompt: str | list[int] | None = None
    messages: list[dict[str, Any]] | None = None
    output_tokens: Annotated[int, Meta(ge=1)] | None = None

    def __post_init__(self) -> None:
        if bool(self.prompt) == bool(self.messages):
            raise ValueError("a record needs either `prompt` or `messages`, not empty")


Transcript = list[tuple[BenchTurn, str]]  # It pairs each earlier turn with the server's answer.


def conversations(
    workload: Workload, token_ids: list[int], draws: random.Random
) -> list[list[BenchTurn]]:
    """Build the conversations. Synthetic prompts use `token_ids`, or words if that is empty."""
    if workload.dataset_path:
        return [[turn] for turn in _from_file(Path(workload.dataset_path), workload)]
    vocabulary: list[Any] = token_ids or [f" {word}" for word in WORDS.split()]

    def near(length: int) -> int:
        spread = int(length * workload.range_ratio)
        return draws.randint(length - spread, length + spread)

    def turn(prefix: list[Any]) -> BenchTurn:
        units = prefix + draws.choices(vocabulary, k=near(workload.input_len))
        return BenchTurn(units if token_ids else "".join(units), None, near(workload.output_len))

    prefix_len = workload.prefix_len if workload.dataset_name == "prefix_repetition" else 0
    prefixes = [draws.choices(vocabulary, k=prefix_len) for _ in range(workload.num_prefixes)]
    turns = workload.num_turns if workload.dataset_name == "multi_turn" else 1
    count = workload.num_prompts or DEFAULT_NUM_PROMPTS
    result = [[turn(prefix) for _ in range(turns)] for prefix in islice(cycle(prefixes), count)]
    # Unshuffled, a round-robin router might send each prefix to one worker by luck.
    draws.shuffle(result)
    return result


def _from_file(path: Path, workload: Workload) -> list[BenchTurn]:
    turns = read_records(path, BenchTurn)
    if workload.endpoint == CHAT and any(isinstance(turn.prompt, list) for turn in turns):
        raise ConfigError(f"{path} has prompts of token ids, which {CHAT} cannot take")
    if workload.endpoint != CHAT and any(turn.messages for turn in turns):
        raise ConfigError(f"{path} has `messages`, which need --endpoint {CHAT}")
    return list(islice(cycle(turns), workload.num_prompts or len(turns)))


def request_body(workload: Workload, history: Transcript, turn: BenchTurn) -> dict[str, Any]:
    """Build the request for `turn`, after the earlier turns and answers in `history`."""
    body: dict[str, Any] = {
        "max_tokens": turn.output_tokens or workload.output_len,
        "temperature": workload.temperature,
    }
    if workload.endpoint == CHAT:
        earlier = [
            {"role": role, "content": content}
            for asked, answer in history
            for role, content in (("user", asked.prompt), ("assistant", answer))
        ]
        body["messages"] = turn.messages or [*earlier, {"role": "user", "content": turn.prompt}]
    else:
        transcript = "".join(f"{asked.prompt}{answer}" for asked, answer in history)
        body["prompt"] = f"{transcript}{turn.prompt}" if history else turn.prompt
    return body | ({"ignore_eos": True} if workload.ignore_eos else {}) | workload.extra_body
