"""Writes the response to one request, whole or as a stream of server-sent events."""

import asyncio
import time

from aiohttp import HttpVersion11, web

from protocol.requests import Delta, Prefilled
from router.api.answer import Answer, Choice
from router.api.dialects.base import Dialect
from router.api.middleware import RequestContext, id_headers
from router.api.preprocessor import ParsedRequest
from router.errors import ApiError
from router.metrics import Metrics
from router.routing.generation import Generation

MAX_UNREAD_BYTES = 4 << 20
STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


class ResponseWriter:
    """Listens to a request's generations, and holds their output until all have ended."""

    def __init__(
        self, parsed: ParsedRequest, dialect: Dialect, answer: Answer, context: RequestContext
    ) -> None:
        n, salt = parsed.request.n, parsed.request.options.cache_salt
        trace_id, start = context.trace_id, context.arrived_at
        self.error: ApiError | None = None
        self.ready = asyncio.Event()  # This is set once the response's status is known.
        self.generations: list[Generation] = []
        for i, prompt in enumerate(parsed.prompts):
            emitted: list[list[int]] = [[] for _ in range(n)]
            self.generations.append(Generation(self, i, prompt, emitted, salt, trace_id, start))
            answer.choices += (Choice(i * n + c, parsed, prompt) for c in range(n))
        self.reply = dialect.reply(answer)
        self._dialect = dialect
        self._answer = answer
        self._n, self._unfinished = n, len(answer.choices)
        self._ended = asyncio.Event()
        self._context = context
        self._first_token_at = 0.0

    def prefilled(self, generation: Generation, event: Prefilled) -> None:
        answer, first = self._answer, generation.index * self._n
        answer.prompt_tokens += len(generation.prompt.token_ids)
        answer.cached_tokens += event.cached_tokens
        for choice in answer.choices[first : first + self._n]:
            choice.prompt_logprobs = event.prompt_logprobs

    def advanced(self, generation: Generation, delta: Delta) -> bool:
        if not self._first_token_at:
            self._first_token_at = time.monotonic()
        answer = self._answer
        choice = answer.choices[generation.index * self._n + delta.choice]
        answer.completion_tokens += choice.add(delta)
        self._emit(choice)
        if choice.finish_reason is None:
            return False
        self._unfinished -= 1
        if not self._unfinished:
            self._end()
        return True

    def failed(self, error: ApiError) -> None:
        self.error = self.error or self._dialect.reworded(error)
        self._end()

    def record(self, metrics: Metrics) -> None:
        answer = self._answer
        metrics.prompt_tokens.inc(answer.prompt_tokens)
        metrics.cached_tokens.inc(answer.cached_tokens)
        metrics.generation_tokens.inc(answer.completion_tokens)
        if self._first_token_at:
            metrics.time_to_first_token.observe(self._first_token_at - self._context.arrived_at)
        if not self._unfinished:
            now = time.monotonic()
            metrics.latency.observe(now - self._context.arrived_at)
            if (longest := max(choice.tokens for choice in answer.choices)) > 1:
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

    def __init__(
        self, parsed: ParsedRequest, dialect: Dialect, answer: Answer, context: RequestContext
    ) -> None:
        super().__init__(parsed, dialect, answer, context)
        self.unsent: list[bytes] = []  # These events wait for the headers to be sent.
        self._transport: asyncio.Transport | None = None
        self._chunked = True
        self._unread_limit = MAX_UNREAD_BYTES

    async def send(self, request: web.Request) -> web.StreamResponse:
        """Return once the last event is written, though the client may not have read it."""
        response = web.StreamResponse(headers=STREAM_HEADERS | id_headers(request))
        try:
            await response.prepare(request)
            self._chunked, self._transport = request.version >= HttpVersion11, request.transport
            self._write(b"".join(self.unsent))
            self.unsent.clear()
            await self._ended.wait()
            self._write(self.reply.failure(self.error) if self.error else self.reply.ending())
        finally:
            self._context.error = self.error
        return response

    def _emit(self, choice: Choice) -> None:
        events = self.reply.step(choice)
        if choice.is_first:  # An echoed prompt comes all at once, however fast the client reads.
            self._unread_limit += len(events)
        choice.clear()
        if self._transport is None:
            self.unsent.append(events)
            self.ready.set()
        elif events:  # An empty chunk would end the HTTP response.
            self._write(events)

    def _write(self, events: bytes) -> None:
        transport = self._transport
        if transport is None or transport.is_closing():
            return
        if transport.get_write_buffer_size() > self._unread_limit:
            self.failed(ApiError(408, "the client reads too slowly", code="slow_reader"))
            transport.abort()
        else:
            transport.write(b"%x\r\n%b\r\n" % (len(events), events) if self._chunked else events)
