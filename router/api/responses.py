"""Writes the response to one request, whole or as a stream of server-sent events."""

import asyncio
import time

from aiohttp import HttpVersion11, web
from msgspec import Raw
from msgspec.json import Encoder

from protocol.requests import Delta, Prefilled
from router.api.choices import ChatChoice, Choice, CompletionChoice
from router.api.middleware import RequestContext
from router.api.preprocessor import ParsedRequest
from router.api.schema import ChatBody, JsonObject, StreamOptions
from router.errors import ApiError
from router.metrics import Metrics
from router.routing.generation import Generation

MAX_UNREAD_BYTES = 4 << 20
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}
_encode = Encoder().encode


class ResponseWriter:
    """Listens to a request's generations, and holds their output until all have ended."""

    def __init__(self, parsed: ParsedRequest, context: RequestContext, model_name: str) -> None:
        body, n, salt = parsed.body, parsed.body.n, parsed.body.cache_salt
        chat, trace_id, start = isinstance(body, ChatBody), context.trace_id, context.arrived_at
        self.error: ApiError | None = None
        self.ready = asyncio.Event()  # This is set once the response's status is known.
        self.generations: list[Generation] = []
        self._choices: list[Choice] = []  # Choice c of prompt p has the index p * n + c.
        choice_class = ChatChoice if chat else CompletionChoice
        for i, prompt in enumerate(parsed.prompts):
            emitted: list[list[int]] = [[] for _ in range(n)]
            self.generations.append(Generation(self, i, prompt, emitted, salt, trace_id, start))
            self._choices += (choice_class(i * n + c, parsed, prompt) for c in range(n))
        self._n, self._unfinished = n, len(self._choices)
        self._ended = asyncio.Event()
        self._context = context
        self._first_token_at = 0.0
        self._prompt_tokens = self._cached_tokens = self._completion_tokens = 0
        chat_object = "chat.completion.chunk" if body.stream else "chat.completion"
        self._envelope: JsonObject = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{context.trace_id}",
            "object": chat_object if chat else "text_completion",
            "created": int(time.time()),
            "model": model_name,
        }
        self._sent_once: JsonObject = {}  # A stream has these fields only in its first event.
        if chat and body.return_token_ids:
            self._sent_once["prompt_token_ids"] = parsed.prompts[0].token_ids

    def prefilled(self, generation: Generation, event: Prefilled) -> None:
        self._prompt_tokens += len(generation.prompt.token_ids)
        self._cached_tokens += event.cached_tokens
        for choice in self._choices[generation.index * self._n : (generation.index + 1) * self._n]:
            choice.prompt_logprobs = event.prompt_logprobs

    def advanced(self, generation: Generation, delta: Delta) -> bool:
        if not self._first_token_at:
            self._first_token_at = time.monotonic()
        choice = self._choices[generation.index * self._n + delta.choice]
        self._completion_tokens += choice.add(delta)
        self._emit(choice)
        if choice.finish_reason is None:
            return False
        self._unfinished -= 1
        if not self._unfinished:
            self._end()
        return True

    def failed(self, error: ApiError) -> None:
        self.error = self.error or error
        self._end()

    def usage(self) -> JsonObject:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }

    def body(self) -> bytes:
        # Each choice is encoded by a call of its own, so that none holds the GIL for long.
        choices = [Raw(_encode(choice.take())) for choice in self._choices]
        return _encode(dict(self._envelope, choices=choices, usage=self.usage(), **self._sent_once))

    def record(self, metrics: Metrics) -> None:
        metrics.prompt_tokens.inc(self._prompt_tokens)
        metrics.cached_tokens.inc(self._cached_tokens)
        metrics.generation_tokens.inc(self._completion_tokens)
        if self._first_token_at:
            metrics.time_to_first_token.observe(self._first_token_at - self._context.arrived_at)
        if not self._unfinished:
            now = time.monotonic()
            metrics.latency.observe(now - self._context.arrived_at)
            if (longest := max(choice.tokens for choice in self._choices)) > 1:
                metrics.time_per_output_token.observe((now - self._first_token_at) / (longest - 1))

    def _end(self) -> None:
        self.ready.set()
        self._ended.set()

    def _emit(self, choice: Choice) -> None:
        """A stream sends a choice's new output here. A whole response leaves it in the choice."""


class StreamingResponseWriter(ResponseWriter):
    """Writes each event straight to the socket, from the callback that brought its tokens.

    The headers wait for the first token, so that an earlier failure has a real status.
    """

    def __init__(self, parsed: ParsedRequest, context: RequestContext, model_name: str) -> None:
        super().__init__(parsed, context, model_name)
        self.unsent: list[bytes] = []  # These events wait for the headers to be sent.
        options = parsed.body.stream_options or StreamOptions()
        self._final_usage = options.include_usage
        self._running_usage = options.include_usage and options.continuous_usage_stats
        # The JSON around a choice is the same in most events, so it is encoded only once.
        self._prefix = b"data: " + _encode(self._envelope)[:-1] + b',"choices":['
        self._suffix = b'],"usage":null}\n\n' if self._final_usage else b"]}\n\n"
        self._transport: asyncio.Transport | None = None
        self._chunked = True
        self._unread_limit = MAX_UNREAD_BYTES

    async def send(self, request: web.Request) -> web.StreamResponse:
        """Return once the last event is written, though the client may not have read it."""
        response = web.StreamResponse(headers=_STREAM_HEADERS)
        response.headers["X-Request-Id"] = self._context.trace_id
        try:
            await response.prepare(request)
            self._chunked, self._transport = request.version >= HttpVersion11, request.transport
            self._write(b"".join(self.unsent))
            self.unsent.clear()
            await self._ended.wait()
            usage = {**self._envelope, "choices": [], "usage": self.usage()}
            done = (_event(usage) if self._final_usage else b"") + b"data: [DONE]\n\n"
            self._write(_event(self.error.body()) if self.error else done)
        finally:
            self._context.error = self.error
        return response

    def _emit(self, choice: Choice) -> None:
        first = choice.first
        if self._running_usage or self._sent_once:
            usage = {"usage": self.usage()} if self._running_usage else {}
            event = _event(self._envelope | {"choices": [choice.take()]} | usage | self._sent_once)
            self._sent_once = {}
        else:
            event = self._prefix + _encode(choice.take()) + self._suffix
        if first:  # An echoed prompt comes all at once, however fast the client reads.
            self._unread_limit += len(event)
        if self._transport is None:
            self.unsent.append(event)
            self.ready.set()
        else:
            self._write(event)

    def _write(self, events: bytes) -> None:
        transport = self._transport
        if transport is None or transport.is_closing():
            return
        if transport.get_write_buffer_size() > self._unread_limit:
            self.failed(ApiError(408, "the client reads too slowly", code="slow_reader"))
            transport.abort()
        else:
            transport.write(b"%x\r\n%b\r\n" % (len(events), events) if self._chunked else events)


def _event(payload: JsonObject) -> bytes:
    return b"data: " + _encode(payload) + b"\n\n"
