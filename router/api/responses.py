"""The reply to one request: its choices, its usage, and its way to the client."""

import asyncio
import time

from aiohttp import HttpVersion11, web
from msgspec import Raw
from msgspec.json import Encoder

from protocol.requests import Delta, Prefilled
from router.api.choices import ChatChoice, Choice, CompletionChoice
from router.api.middleware import Exchange
from router.api.preprocessor import ParsedRequest
from router.api.schema import ChatBody, JsonObject, StreamOptions
from router.errors import ApiError
from router.metrics import Metrics
from router.routing.generation import Generation
from router.text.tokenizer import Pieces

MAX_UNREAD_BYTES = 4 << 20
_encode = Encoder().encode


class ResponseWriter:
    """Listens to a job's generations, and holds their output until all have ended."""

    def __init__(
        self, job: ParsedRequest, exchange: Exchange, model_name: str, pieces: Pieces
    ) -> None:
        body = job.body
        self.error: ApiError | None = None
        self.ended = asyncio.Event()
        self.generations = [
            Generation(
                self,
                i,
                prompt,
                [[] for _ in range(body.n)],
                body.cache_salt,
                exchange.trace_id,
                exchange.arrived_at,
            )
            for i, prompt in enumerate(job.prompts)
        ]
        self._chat = isinstance(body, ChatBody)
        kind = ChatChoice if self._chat else CompletionChoice
        self._choices: list[list[Choice]] = [
            [kind(i * body.n + choice, job, prompt, pieces) for choice in range(body.n)]
            for i, prompt in enumerate(job.prompts)
        ]
        self._unfinished = len(job.prompts) * body.n
        self._arrived_at = exchange.arrived_at
        self._first_token_at = 0.0
        self._prompt_tokens = self._cached_tokens = self._completion_tokens = 0
        chat_object = "chat.completion.chunk" if body.stream else "chat.completion"
        self._envelope: JsonObject = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{exchange.trace_id}",
            "object": chat_object if self._chat else "text_completion",
            "created": int(time.time()),
            "model": model_name,
        }
        self._said_once: JsonObject = {}
        if self._chat and body.return_token_ids:
            self._said_once["prompt_token_ids"] = job.prompts[0].token_ids

    def prefilled(self, generation: Generation, event: Prefilled) -> None:
        self._prompt_tokens += len(generation.prompt.token_ids)
        self._cached_tokens += event.cached_tokens
        for choice in self._choices[generation.index]:
            choice.prompt_logprobs = event.prompt_logprobs

    def advanced(self, generation: Generation, delta: Delta) -> bool:
        if not self._first_token_at:
            self._first_token_at = time.monotonic()
        choice = self._choices[generation.index][delta.choice]
        self._completion_tokens += choice.add(delta)
        self._show(choice)
        if choice.finish_reason is None:
            return False
        self._unfinished -= 1
        if not self._unfinished:
            self.ended.set()
        return True

    def failed(self, error: ApiError) -> None:
        self.error = self.error or error
        self.ended.set()

    def usage(self) -> JsonObject:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }

    def whole(self) -> bytes:
        choices = [Raw(_encode(choice.take())) for group in self._choices for choice in group]
        return _encode(
            {**self._envelope, "choices": choices, "usage": self.usage(), **self._said_once}
        )

    def record(self, metrics: Metrics) -> None:
        metrics.prompt_tokens.inc(self._prompt_tokens)
        metrics.cached_tokens.inc(self._cached_tokens)
        metrics.generation_tokens.inc(self._completion_tokens)
        if self._first_token_at:
            metrics.time_to_first_token.observe(self._first_token_at - self._arrived_at)
        if not self._unfinished:
            now = time.monotonic()
            metrics.latency.observe(now - self._arrived_at)
            longest = max(choice.tokens for group in self._choices for choice in group)
            if longest > 1:
                metrics.time_per_output_token.observe((now - self._first_token_at) / (longest - 1))

    def _show(self, choice: Choice) -> None:
        pass


class StreamingResponseWriter(ResponseWriter):
    """Writes each event straight to the socket, from the callback that brought its tokens.

    The headers wait for the first token, so that an earlier failure has a real status.
    """

    def __init__(
        self, job: ParsedRequest, exchange: Exchange, model_name: str, pieces: Pieces
    ) -> None:
        super().__init__(job, exchange, model_name, pieces)
        self.began = asyncio.Event()
        options = job.body.stream_options or StreamOptions()
        self._final_usage = options.include_usage
        self._running_usage = options.include_usage and options.continuous_usage_stats
        self._head = b"data: " + _encode(self._envelope)[:-1] + b',"choices":['
        self._tail = b'],"usage":null}\n\n' if self._final_usage else b"]}\n\n"
        self._early: list[bytes] = []
        self._transport: asyncio.Transport | None = None
        self._chunked = True
        self._unread_limit = MAX_UNREAD_BYTES

    @property
    def has_output(self) -> bool:
        return bool(self._early)

    async def send(self, request: web.Request, response: web.StreamResponse) -> None:
        """Returns once the last event is written, though the client may not have read it."""
        await response.prepare(request)
        self._chunked = request.version >= HttpVersion11
        self._transport = request.transport
        self._write(b"".join(self._early))
        self._early.clear()
        await self.ended.wait()
        last = b""
        if self.error:
            last = _event(self.error.body())
        elif self._final_usage:
            last = _event({**self._envelope, "choices": [], "usage": self.usage()})
        self._write(last if self.error else last + b"data: [DONE]\n\n")

    def failed(self, error: ApiError) -> None:
        super().failed(error)
        self.began.set()

    def _show(self, choice: Choice) -> None:
        opening = choice.untouched
        if self._running_usage or self._said_once:
            usage = {"usage": self.usage()} if self._running_usage else {}
            event = _event(
                {**self._envelope, "choices": [choice.take()], **usage, **self._said_once}
            )
            self._said_once = {}
        else:
            event = self._head + _encode(choice.take()) + self._tail
        if opening:  # an echoed prompt comes all at once, however fast the client reads
            self._unread_limit += len(event)
        if self._transport is None:
            self._early.append(event)
            self.began.set()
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
