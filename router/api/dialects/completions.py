"""OpenAI's /v1/completions: plain prompts in, and plain text out."""

from array import array
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate, chain
from typing import Any

from protocol.requests import LOWEST_LOGPROB, Count, Logprobs
from router.api.answer import Answer, Choice
from router.api.dialects.base import Dialect, Reply
from router.api.dialects.choices import (
    Alternatives,
    ChoicesBody,
    ChoicesReply,
    alternatives,
    ranked_prompt_logprobs,
    token_text,
)
from router.api.request import InferenceRequest
from router.api.schema import parse_body
from router.errors import invalid
from router.text.conversation import JsonObject
from router.text.events import Text

DEFAULT_MAX_TOKENS = 16
MAX_PROMPTS = 1024  # This limits the number of prompts times n.


class CompletionBody(ChoicesBody, kw_only=True):
    """The body of /v1/completions."""

    prompt: str | list[Count | str | list[Count]]
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: Alternatives | None = None
    best_of: int | None = None


class CompletionsDialect(Dialect):
    """A request to /v1/completions."""

    def __init__(self, raw: bytes) -> None:
        self._body = body = parse_body(raw, CompletionBody)
        if body.best_of not in (None, 1, body.n):
            raise invalid("best_of", "is supported only when it equals n")
        if body.max_tokens == 0 and not body.echo and body.prompt_logprobs is None:
            raise invalid("max_tokens", "must be at least 1, without echo or prompt_logprobs")
        counts = body.prompt_logprobs, body.logprobs if body.echo else None
        self.request = InferenceRequest(
            body,
            prompts=_prompts(body),
            constraint=body.constraint(),
            add_special_tokens=body.add_special_tokens,
            n=body.n,
            max_tokens=body.max_tokens,
            default_max_tokens=DEFAULT_MAX_TOKENS,
            logprobs=body.logprobs,
            prompt_logprobs=max((count for count in counts if count is not None), default=None),
            echo=body.echo,
        )

    def reply(self, answer: Answer) -> Reply:
        return CompletionsReply(answer, self._body)


class CompletionsReply(ChoicesReply):
    """The reply of /v1/completions, whose choices may echo their prompts."""

    def __init__(self, answer: Answer, body: CompletionBody) -> None:
        super().__init__(answer, body, "cmpl", "text_completion")
        self._body = body
        # The text of each choice's next token begins at this character.
        self._offsets = [0] * len(answer.choices)

    def _render(self, choice: Choice) -> JsonObject:
        body = self._body
        text = "".join([event.text for event in choice.events if type(event) is Text])
        fields: JsonObject = {
            "index": choice.index,
            "text": choice.prompt.echo + text if choice.is_first else text,
            "logprobs": None if body.logprobs is None else self._logprobs(choice),
            "finish_reason": choice.finish_reason,
        }
        if choice.is_first and body.return_token_ids:
            fields["prompt_token_ids"] = iter(choice.prompt.token_ids)
        if choice.is_first and body.prompt_logprobs is not None:
            fields["prompt_logprobs"] = ranked_prompt_logprobs(choice, body.prompt_logprobs)
        return fields

    def _logprobs(self, choice: Choice) -> JsonObject:
        echo = choice.is_first and self._body.echo

        def token_ids() -> Iterator[int]:
            return chain(choice.prompt.token_ids if echo else (), choice.token_ids)

        def entries() -> Iterator[Logprobs | None]:
            return chain([None] * echo, choice.prompt_logprobs if echo else (), choice.logprobs())

        pairs = zip(token_ids(), entries(), strict=True)
        return {
            "tokens": (token_text(choice, token_id) for token_id in token_ids()),
            "token_logprobs": (entry and max(entry.logprob, LOWEST_LOGPROB) for entry in entries()),
            "top_logprobs": (entry and self._top(choice, token, entry) for token, entry in pairs),
            "text_offset": self._text_offsets(choice, echo),
        }

    def _text_offsets(self, choice: Choice, echo: bool) -> Iterator[int]:
        if echo:
            prompt, pieces = choice.prompt, choice.parsed.all_pieces
            lengths = [_characters(pieces[token_id]) for token_id in prompt.token_ids]
            # The tokenizer may have put tokens in front that the echoed text does not show.
            first = len(prompt.echo) - sum(lengths)
            yield from (max(0, offset) for offset in accumulate(lengths[:-1], initial=first))
            self._offsets[choice.index] = len(prompt.echo)
        for token_id in choice.token_ids:
            yield self._offsets[choice.index]
            self._offsets[choice.index] += _characters(choice.parsed.pieces[token_id])

    def _top(self, choice: Choice, token_id: int, entry: Logprobs) -> dict[str, float]:
        top: dict[str, float] = {}
        candidates = [*alternatives(entry, self._body.logprobs), (token_id, entry.logprob)]
        for candidate, logprob in candidates:
            top.setdefault(token_text(choice, candidate), max(logprob, LOWEST_LOGPROB))
        return top


def _characters(piece: bytes) -> int:
    """Every byte begins a character, except UTF-8's continuation bytes."""
    return sum(byte & 0xC0 != 0x80 for byte in piece)


def _prompts(body: CompletionBody) -> "list[str | array[int]]":
    if isinstance(body.prompt, str):
        return [body.prompt]
    items: list[Any] = body.prompt
    with suppress(TypeError):  # An item that is no token id makes it a batch.
        return [array("I", items)]
    if len(set(map(type, items))) > 1:
        raise invalid("prompt", "mixes strings, token ids and lists")
    if len(items) * body.n > MAX_PROMPTS:
        raise invalid("prompt", f"the number of prompts times n is over {MAX_PROMPTS}")
    return [item if isinstance(item, str) else array("I", item) for item in items]
