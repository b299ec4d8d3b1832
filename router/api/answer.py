"""What the router's core has generated for a request, before any dialect spells it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from msgspec import msgpack

from protocol.requests import Delta, FinishReason, Logprobs
from router.api.preprocessor import ParsedRequest, Prompt
from router.text.events import Event
from router.text.harmony.parser import HarmonyParser
from router.text.output import OutputParser

# Logprobs that wait are packed in runs of this many. Freeing millions would pause the streams.
PACK_LOGPROBS = 256


class Choice:
    """Gathers one choice's events until a reply takes them: per step if streamed, else once."""

    def __init__(self, index: int, parsed: ParsedRequest, prompt: Prompt) -> None:
        self.index = index
        self.parsed = parsed
        self.prompt = prompt
        self.prompt_logprobs: Iterable[Logprobs] = ()  # The first token has no entry.
        self.tokens = 0
        self.finish_reason: FinishReason | None = None
        self.stop_reason: str | int | None = None  # This stop string or stop token ended it.
        # These hold what is new since the last call of `clear`.
        self.events: list[Event] = []
        self.token_ids: list[int] = []
        self._logprobs: list[Logprobs] = []
        self._packed_logprobs: tuple[bytes, ...] = ()  # These come before `_logprobs`.
        self.is_first = True  # Nothing has been cleared yet.
        options, stops = parsed.request.options, parsed.request.stop_strings
        keep_stop = options.include_stop_str_in_output
        parser_class = HarmonyParser if parsed.output.is_harmony else OutputParser
        self.parser = parser_class(
            parsed.output, parsed.pieces, stops, keep_stop, options.min_tokens
        )

    def add(self, delta: Delta) -> int:
        """Add new tokens, and return how many count. Those after a stop string do not."""
        token_ids, parser = delta.token_ids, self.parser
        if delta.finish_reason is None:
            self.events += parser.feed(token_ids)
        else:
            self._feed_last(delta)
        taken = len(token_ids)
        if parser.matched or delta.finish_reason:
            self.events += parser.finish(delta.finish_reason == "length" and not parser.matched)
            if parser.matched:
                self.finish_reason, self.stop_reason = "stop", parser.matched
                taken = parser.tokens - self.tokens
                token_ids = token_ids[:taken]
        self.tokens += taken
        self.token_ids += token_ids
        if delta.logprobs:
            self._logprobs += delta.logprobs[:taken]
            if len(self._logprobs) >= PACK_LOGPROBS:
                self._packed_logprobs += (msgpack.encode(self._logprobs),)
                self._logprobs = []
        return taken

    def logprobs(self) -> Iterator[Logprobs]:
        """Yield an entry for each of `token_ids`."""
        for packed in self._packed_logprobs:
            yield from msgpack.decode(packed, type=list[Logprobs])
        yield from self._logprobs

    def clear(self) -> None:
        self.is_first, self.events, self.token_ids = False, [], []
        self._logprobs, self._packed_logprobs = [], ()

    @property
    def ended_in_calls(self) -> bool:
        return self.finish_reason == "stop" and self.parser.called

    def _feed_last(self, delta: Delta) -> None:
        options, token_ids = self.parsed.request.options, delta.token_ids
        self.finish_reason = delta.finish_reason
        last = token_ids[-1] if token_ids and delta.finish_reason == "stop" else None
        if last in options.stop_token_ids:
            self.stop_reason = last
        if last in self.prompt.sampling.stop_token_ids and not options.include_stop_str_in_output:
            token_ids = token_ids[:-1]
        self.events += self.parser.feed(token_ids)


@dataclass
class Answer:
    """A request's choices, and its token counts so far."""

    trace_id: str
    model: str
    choices: list[Choice] = field(default_factory=list)  # Choice c of prompt p is at p * n + c.
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0

    @property
    def reasoning_tokens(self) -> int:
        return sum(choice.parser.reasoning_tokens for choice in self.choices)
