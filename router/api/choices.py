"""One choice of a reply, in the shapes of OpenAI's completions and chat."""

import secrets
from collections.abc import Iterator, Sequence
from typing import Any

from protocol.requests import LOWEST_LOGPROB, Delta, Logprobs
from router.api.preprocessor import ParsedRequest, Prompt
from router.api.schema import ChatBody, JsonObject
from router.text.detokenizer import Detokenizer
from router.text.parsers import ReasoningParser, ToolParser
from router.text.tokenizer import Pieces


class Choice:
    """Gathers a choice's output until `take` hands it over: per step if streamed, else once."""

    def __init__(self, index: int, job: ParsedRequest, prompt: Prompt, pieces: Pieces) -> None:
        body = job.body
        self.index = index
        self.tokens = 0
        self.finish_reason: str | None = None
        self.prompt_logprobs: list[Logprobs] | None = None
        self._job = job
        self._prompt = prompt
        self._pieces = pieces  # special tokens included
        self._detokenizer = Detokenizer(
            job.pieces,
            [body.stop] if isinstance(body.stop, str) else body.stop,
            body.include_stop_str_in_output,
            body.min_tokens,
        )
        self._stop_reason: str | int | None = None
        self.untouched = True
        self._text = ""
        self._token_ids: list[int] = []
        self._logprobs: list[Logprobs] | None = None if prompt.sampling.logprobs is None else []

    def add(self, delta: Delta) -> int:
        """Returns how many of the tokens count: those after a stop string do not."""
        token_ids, detokenizer = delta.token_ids, self._detokenizer
        if delta.finish_reason is None:
            self._text += detokenizer.feed(token_ids)
        else:
            self._finish(delta)
        taken = len(token_ids)
        if detokenizer.matched:
            self.finish_reason, self._stop_reason = "stop", detokenizer.matched
            taken = detokenizer.tokens - self.tokens
            token_ids = token_ids[:taken]
        self.tokens += taken
        self._token_ids += token_ids
        if self._logprobs is not None and delta.logprobs:
            self._logprobs += delta.logprobs[:taken]
        return taken

    def take(self) -> JsonObject:
        shown = self._shape()
        if self.finish_reason:
            shown["stop_reason"] = self._stop_reason
        if self._job.body.return_token_ids:
            shown["token_ids"] = self._token_ids
        self.untouched, self._text, self._token_ids = False, "", []
        if self._logprobs:
            self._logprobs = []
        return shown

    def _finish(self, delta: Delta) -> None:
        body, token_ids = self._job.body, delta.token_ids
        self.finish_reason = delta.finish_reason
        last = token_ids[-1] if token_ids and delta.finish_reason == "stop" else None
        if last in body.stop_token_ids:
            self._stop_reason = last
        if last in self._prompt.sampling.stop_token_ids and not body.include_stop_str_in_output:
            token_ids = token_ids[:-1]
        self._text += self._detokenizer.feed(token_ids) + self._detokenizer.flush()

    def _shape(self) -> JsonObject:
        raise NotImplementedError

    def _name(self, token_id: int) -> str:
        piece = self._pieces[token_id]
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


class CompletionChoice(Choice):
    _offset = 0  # in characters, of the next token

    def _shape(self) -> JsonObject:
        shown: JsonObject = {
            "index": self.index,
            "text": self._prompt.echo + self._text if self.untouched else self._text,
            "logprobs": None if self._logprobs is None else self._shape_logprobs(self._logprobs),
            "finish_reason": self.finish_reason,
        }
        if self.untouched and self._job.body.return_token_ids:
            shown["prompt_token_ids"] = self._prompt.token_ids
        return shown

    def _shape_logprobs(self, generated: list[Logprobs]) -> JsonObject:
        token_ids = self._token_ids
        entries: list[Logprobs | None] = list(generated)
        offsets = []
        if self.untouched and self._prompt.sampling.prompt_logprobs is not None:
            token_ids = [*self._prompt.token_ids, *token_ids]
            entries = [None, *(self.prompt_logprobs or ()), *entries]
            offsets = list(self._offsets(self._prompt.token_ids, self._pieces))
            # The tokenizer may have put tokens in front that the echoed text does not show.
            unseen = self._offset - len(self._prompt.echo)
            offsets = [max(0, offset - unseen) for offset in offsets]
            self._offset -= unseen
        pairs = list(zip(token_ids, entries, strict=True))
        return {
            "tokens": [self._name(token_id) for token_id in token_ids],
            "token_logprobs": [entry and max(entry.logprob, LOWEST_LOGPROB) for entry in entries],
            "top_logprobs": [entry and self._top(token_id, entry) for token_id, entry in pairs],
            "text_offset": [*offsets, *self._offsets(self._token_ids, self._job.pieces)],
        }

    def _offsets(self, token_ids: Sequence[int], pieces: Pieces) -> Iterator[int]:
        for token_id in token_ids:
            yield self._offset
            self._offset += sum(byte & 0xC0 != 0x80 for byte in pieces[token_id])

    def _top(self, token_id: int, entry: Logprobs) -> dict[str, float]:
        top: dict[str, float] = {}
        for candidate, logprob in [*_alternatives(entry), (token_id, entry.logprob)]:
            top.setdefault(self._name(candidate), max(logprob, LOWEST_LOGPROB))
        return top


class ChatChoice(Choice):
    def __init__(self, index: int, job: ParsedRequest, prompt: Prompt, pieces: Pieces) -> None:
        super().__init__(index, job, prompt, pieces)
        form = job.form
        self._reasoning = ReasoningParser(form.inside_reasoning) if form.reasoning else None
        self._tools = ToolParser(form.tool_format, form.tool_names) if form.tool_format else None
        self._one_call = isinstance(job.body, ChatBody) and not job.body.parallel_tool_calls
        self._calls = 0

    def _shape(self) -> JsonObject:
        streamed = self._job.body.stream
        message: JsonObject = {"role": "assistant"} if self.untouched else {}
        content, finish_reason = self._text, self.finish_reason
        if self._reasoning:
            reasoning, content = self._reasoning.feed(content, finish_reason is not None)
            if reasoning:
                message["reasoning_content"] = reasoning
        if self._tools:
            content, calls = self._tools.feed(content, finish_reason is not None)
            if self._one_call:
                calls = calls[: 1 - self._calls]
            if calls:
                message["tool_calls"] = [self._shape_call(*call, streamed) for call in calls]
            if self._calls and finish_reason == "stop":
                finish_reason = "tool_calls"
        if content or self.untouched:
            message["content"] = content or (None if self._calls else "")
        return {
            "index": self.index,
            "delta" if streamed else "message": message,
            "logprobs": None if self._logprobs is None else self._shape_logprobs(self._logprobs),
            "finish_reason": finish_reason,
        }

    def _shape_call(self, name: str, arguments: str, streamed: bool) -> JsonObject:
        call: JsonObject = {
            "id": f"call_{secrets.token_hex(12)}",
            "type": "function",
            "function": {"name": name, "arguments": arguments},
        }
        if streamed:
            call["index"] = self._calls
        self._calls += 1
        return call

    def _shape_logprobs(self, entries: list[Logprobs]) -> JsonObject:
        content = [
            self._token(token_id, entry.logprob)
            | {"top_logprobs": [self._token(*other) for other in _alternatives(entry)]}
            for token_id, entry in zip(self._token_ids, entries, strict=True)
        ]
        return {"content": content, "refusal": None}

    def _token(self, token_id: int, logprob: float) -> dict[str, Any]:
        return {
            "token": self._name(token_id),
            "logprob": max(logprob, LOWEST_LOGPROB),
            "bytes": list(self._pieces[token_id]),
        }


def _alternatives(entry: Logprobs) -> Iterator[tuple[int, float]]:
    return zip(entry.top_ids, entry.top_logprobs, strict=True)
