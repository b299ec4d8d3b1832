"""Renders one choice of a response, in the format of OpenAI's completions or chat."""

import secrets
from collections.abc import Iterator, Sequence

from protocol.requests import LOWEST_LOGPROB, Delta, Logprobs
from router.api.preprocessor import ParsedRequest, Prompt
from router.api.schema import JsonObject
from router.text.events import CallArguments, CallStart, Event, Reasoning, Text
from router.text.output import OutputParser
from router.text.tokenizer import TokenPieces


class Choice:
    """Gathers a choice's output until `take` hands it over: per step if streamed, else once."""

    def __init__(self, index: int, parsed: ParsedRequest, prompt: Prompt) -> None:
        body = parsed.body
        self.index = index
        self.tokens = 0
        self.finish_reason: str | None = None
        self.prompt_logprobs: list[Logprobs] | None = None
        self._parsed = parsed
        self._prompt = prompt
        stops = [body.stop] if isinstance(body.stop, str) else body.stop
        keep_stop = body.include_stop_str_in_output
        self._parser = OutputParser(parsed.output, parsed.pieces, stops, keep_stop, body.min_tokens)
        self._stop_reason: str | int | None = None
        self.first = True  # Nothing has been taken yet.
        self._events: list[Event] = []
        self._token_ids: list[int] = []
        self._logprobs: list[Logprobs] | None = None if prompt.sampling.logprobs is None else []

    def add(self, delta: Delta) -> int:
        """Add new tokens, and return how many count. Those after a stop string do not."""
        token_ids, parser = delta.token_ids, self._parser
        if delta.finish_reason is None:
            self._events += parser.feed(token_ids)
        else:
            self._finish(delta)
        taken = len(token_ids)
        if delta.finish_reason or parser.matched:
            self._events += parser.finish(delta.finish_reason == "length")
        if parser.matched:
            self.finish_reason, self._stop_reason = "stop", parser.matched
            taken = parser.tokens - self.tokens
            token_ids = token_ids[:taken]
        self.tokens += taken
        self._token_ids += token_ids
        if self._logprobs is not None and delta.logprobs:
            self._logprobs += delta.logprobs[:taken]
        return taken

    def take(self) -> JsonObject:
        fields = self._render()
        if self.finish_reason:
            fields["stop_reason"] = self._stop_reason
        if self._parsed.body.return_token_ids:
            fields["token_ids"] = self._token_ids
        self.first, self._events, self._token_ids = False, [], []
        if self._logprobs:
            self._logprobs = []
        return fields

    def _finish(self, delta: Delta) -> None:
        body, token_ids = self._parsed.body, delta.token_ids
        self.finish_reason = delta.finish_reason
        last = token_ids[-1] if token_ids and delta.finish_reason == "stop" else None
        if last in body.stop_token_ids:
            self._stop_reason = last
        if last in self._prompt.sampling.stop_token_ids and not body.include_stop_str_in_output:
            token_ids = token_ids[:-1]
        self._events += self._parser.feed(token_ids)

    def _joined(self, kind: type[Text | Reasoning]) -> str:
        return "".join([event.text for event in self._events if isinstance(event, kind)])

    def _render(self) -> JsonObject:
        raise NotImplementedError

    def _token_text(self, token_id: int) -> str:
        piece = self._parsed.all_pieces[token_id]
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


class CompletionChoice(Choice):
    """A choice of /v1/completions, which may echo its prompt."""

    _offset = 0  # The next token's text begins at this character.

    def _render(self) -> JsonObject:
        fields: JsonObject = {
            "index": self.index,
            "text": (self._prompt.echo if self.first else "") + self._joined(Text),
            "logprobs": None if self._logprobs is None else self._render_logprobs(self._logprobs),
            "finish_reason": self.finish_reason,
        }
        if self.first and self._parsed.body.return_token_ids:
            fields["prompt_token_ids"] = self._prompt.token_ids
        return fields

    def _render_logprobs(self, generated: list[Logprobs]) -> JsonObject:
        token_ids = self._token_ids
        entries: list[Logprobs | None] = list(generated)
        offsets = []
        if self.first and self._prompt.sampling.prompt_logprobs is not None:
            token_ids = [*self._prompt.token_ids, *token_ids]
            entries = [None, *(self.prompt_logprobs or ()), *entries]
            offsets = list(self._offsets(self._prompt.token_ids, self._parsed.all_pieces))
            # The tokenizer may have put tokens in front that the echoed text does not show.
            unseen = self._offset - len(self._prompt.echo)
            offsets = [max(0, offset - unseen) for offset in offsets]
            self._offset -= unseen
        pairs = list(zip(token_ids, entries, strict=True))
        return {
            "tokens": [self._token_text(token_id) for token_id in token_ids],
            "token_logprobs": [entry and max(entry.logprob, LOWEST_LOGPROB) for entry in entries],
            "top_logprobs": [entry and self._top(token_id, entry) for token_id, entry in pairs],
            "text_offset": [*offsets, *self._offsets(self._token_ids, self._parsed.pieces)],
        }

    def _offsets(self, token_ids: Sequence[int], pieces: TokenPieces) -> Iterator[int]:
        for token_id in token_ids:
            yield self._offset
            # Every byte begins a character, except UTF-8's continuation bytes.
            self._offset += sum(byte & 0xC0 != 0x80 for byte in pieces[token_id])

    def _top(self, token_id: int, entry: Logprobs) -> dict[str, float]:
        top: dict[str, float] = {}
        for candidate, logprob in [*_alternatives(entry), (token_id, entry.logprob)]:
            top.setdefault(self._token_text(candidate), max(logprob, LOWEST_LOGPROB))
        return top


class ChatChoice(Choice):
    """A choice of /v1/chat/completions, split into reasoning, content and tool calls."""

    _calls = 0

    def _render(self) -> JsonObject:
        streamed = self._parsed.body.stream
        message: JsonObject = {"role": "assistant"} if self.first else {}
        content, finish_reason = self._joined(Text), self.finish_reason
        if reasoning := self._joined(Reasoning):
            message["reasoning_content"] = reasoning
        if calls := self._render_calls(streamed):
            message["tool_calls"] = calls
        if finish_reason == "stop" and self._parser.called:
            finish_reason = "tool_calls"
        if content or self.first:
            message["content"] = content or (None if self._calls else "")
        return {
            "index": self.index,
            "delta" if streamed else "message": message,
            "logprobs": None if self._logprobs is None else self._render_logprobs(self._logprobs),
            "finish_reason": finish_reason,
        }

    def _render_calls(self, streamed: bool) -> list[JsonObject]:
        calls: list[JsonObject] = []
        for event in self._events:
            if isinstance(event, CallStart):
                call: JsonObject = {"id": f"call_{secrets.token_hex(12)}", "type": "function"}
                call["function"] = {"name": event.name, "arguments": ""}
                calls.append(call | {"index": self._calls} if streamed else call)
                self._calls += 1
            elif isinstance(event, CallArguments):
                calls = calls or [{"index": self._calls - 1, "function": {"arguments": ""}}]
                calls[-1]["function"]["arguments"] += event.text
        return calls

    def _render_logprobs(self, entries: list[Logprobs]) -> JsonObject:
        content = [
            self._token(token_id, entry.logprob)
            | {"top_logprobs": [self._token(*other) for other in _alternatives(entry)]}
            for token_id, entry in zip(self._token_ids, entries, strict=True)
        ]
        return {"content": content, "refusal": None}

    def _token(self, token_id: int, logprob: float) -> JsonObject:
        return {
            "token": self._token_text(token_id),
            "logprob": max(logprob, LOWEST_LOGPROB),
            "bytes": list(self._parsed.all_pieces[token_id]),
        }


def _alternatives(entry: Logprobs) -> Iterator[tuple[int, float]]:
    return zip(entry.top_ids, entry.top_logprobs, strict=True)
