"""What Completions and Chat share: some fields, and replies that are lists of choices."""

import time
from abc import abstractmethod
from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta

from protocol.requests import LOWEST_LOGPROB, MAX_CHOICES, MAX_LOGPROBS, Count, Logprobs
from router.api.answer import Answer, Choice
from router.api.dialects import structured
from router.api.dialects.base import Reply
from router.api.pieces import LargeItems, encode, json_pieces
from router.api.schema import GenerationBody, Strict
from router.errors import ApiError
from router.text.conversation import Constraint, JsonObject

Alternatives = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]


class StreamOptions(Strict):
    """What a streamed reply includes beside its text."""

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None


class ChoicesBody(GenerationBody, kw_only=True):
    """The fields that Completions and Chat share."""

    max_tokens: Count | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    prompt_logprobs: Alternatives | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    response_format: structured.ResponseFormat | None = None
    structured_outputs: structured.StructuredOutputs | None = None
    guided_json: str | JsonObject | None = None
    guided_regex: str | None = None
    guided_choice: structured.Choices | None = None
    guided_grammar: str | None = None

    def constraint(self) -> Constraint | None:
        found = self.response_format.constraints() if self.response_format else []
        found += self.structured_outputs.constraints() if self.structured_outputs else []
        return structured.only_constraint(found + structured.named_constraints(self, "guided_"))


class ChoicesReply(Reply):
    """Puts choices and usage in an envelope. A stream has one chunk for each step of a choice."""

    def __init__(self, answer: Answer, body: ChoicesBody, id_prefix: str, kind: str) -> None:
        self._answer = answer
        self._return_token_ids = body.return_token_ids
        self._envelope: JsonObject = {
            "id": f"{id_prefix}-{answer.trace_id}",
            "object": kind,
            "created": int(time.time()),
            "model": answer.model,
        }
        options = body.stream_options or StreamOptions()
        self._final_usage = options.include_usage
        self._running_usage = options.include_usage and options.continuous_usage_stats
        self._begun = False
        # The JSON around a choice is the same in most chunks, so it is encoded only once.
        self._prefix = b"data: " + encode(self._envelope)[:-1] + b',"choices":['
        self._suffix = b'],"usage":null}\n\n' if self._final_usage else b"]}\n\n"

    def whole(self) -> Iterator[bytes]:
        choices = LargeItems(map(self._choice, self._answer.choices))
        reply = self._envelope | {"choices": choices, "usage": self._usage()}
        return json_pieces(reply | self._about_prompt())

    def step(self, choice: Choice) -> bytes:
        if self._begun and not self._running_usage:
            return self._prefix + encode(self._choice(choice)) + self._suffix
        return _event(self._chunk(choice))

    def large_step(self, choice: Choice) -> Iterator[bytes]:
        yield b"data: "
        yield from json_pieces(self._chunk(choice))
        yield b"\n\n"

    def ending(self) -> bytes:
        usage = self._envelope | {"choices": [], "usage": self._usage()}
        return (_event(usage) if self._final_usage else b"") + b"data: [DONE]\n\n"

    def failure(self, error: ApiError) -> bytes:
        return _event(error.body())

    @abstractmethod
    def _render(self, choice: Choice) -> JsonObject:
        """Spell what is new in a choice. A list that may be long is given as an iterator."""

    def _about_prompt(self) -> JsonObject:
        """Return further fields of the envelope, which a stream has only in its first chunk."""
        return {}

    def _chunk(self, choice: Choice) -> JsonObject:
        chunk = self._envelope | {"choices": LargeItems([self._choice(choice)])}
        if self._final_usage:
            chunk["usage"] = self._usage() if self._running_usage else None
        if not self._begun:
            self._begun = True
            chunk |= self._about_prompt()
        return chunk

    def _choice(self, choice: Choice) -> JsonObject:
        fields = self._render(choice)
        if choice.finish_reason:
            fields["stop_reason"] = choice.stop_reason
        if self._return_token_ids:
            fields["token_ids"] = choice.token_ids
        return fields

    def _usage(self) -> JsonObject:
        answer = self._answer
        return {
            "prompt_tokens": answer.prompt_tokens,
            "completion_tokens": answer.completion_tokens,
            "total_tokens": answer.prompt_tokens + answer.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": answer.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
        }


def token_text(choice: Choice, token_id: int) -> str:
    piece = choice.parsed.all_pieces[token_id]
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def alternatives(entry: Logprobs, count: int | None = None) -> Iterator[tuple[int, float]]:
    return zip(entry.top_ids[:count], entry.top_logprobs[:count], strict=True)


def ranked_prompt_logprobs(choice: Choice, count: int) -> Iterator[dict[int, JsonObject] | None]:
    """Spell vLLM's prompt_logprobs: for each token but the first, it and `count` alternatives."""

    def spell(token_id: int, logprob: float, rank: int) -> JsonObject:
        text = token_text(choice, token_id)
        return {"logprob": max(logprob, LOWEST_LOGPROB), "rank": rank, "decoded_token": text}

    yield None
    scored = zip(choice.prompt.token_ids[1:], choice.prompt_logprobs, strict=True)
    for token_id, entry in scored:
        tokens = {token_id: spell(token_id, entry.logprob, entry.rank)}
        for rank, (other, logprob) in enumerate(alternatives(entry, count), 1):
            tokens[other] = spell(other, logprob, rank)
        yield tokens


def _event(payload: JsonObject) -> bytes:
    return b"data: " + encode(payload) + b"\n\n"
