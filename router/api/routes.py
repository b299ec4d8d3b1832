"""The routes that generate, count tokens and describe the model."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from datetime import datetime, timezone
from functools import partial
from typing import Any

from aiohttp import web

from protocol.status import ModelInfo
from router.api.answer import Answer
from router.api.cluster_view import cluster_response
from router.api.dialects.base import Dialect
from router.api.dialects.chat import ChatDialect
from router.api.dialects.completions import CompletionsDialect
from router.api.dialects.messages import MessagesDialect
from router.api.dialects.responses import ResponsesDialect
from router.api.dialects.tokenize import DetokenizeBody, TokenizeBody, text_to_tokenize
from router.api.middleware import REQUEST_CONTEXT, json_response, read_body, speaks_anthropic
from router.api.preprocessor import ParsedRequest, RequestPreprocessor, check_vocabulary
from router.api.schema import AnyBody, parse_body
from router.api.turnstile import Result, Turnstile
from router.api.writer import STREAM_HEADERS, ResponseWriter, StreamingResponseWriter
from router.config import RouterConfig
from router.errors import ApiError, invalid, no_worker_ready
from router.metrics import Metrics
from router.routing.dispatcher import Dispatcher

# A body up to this size is handled on the event loop, which is quicker than waking a thread.
INLINE_BYTES = 8 << 10
# A body over this size holds the GIL for milliseconds, so such bodies pass a Turnstile.
HEAVY_BYTES = 128 << 10
# A whole reply of up to this many tokens is rendered on the event loop.
INLINE_TOKENS = 1024


@dataclass
class InferenceRoutes:
    """Admits each request, has it preprocessed, submits it to the Dispatcher, and answers it."""

    config: RouterConfig
    preprocessor: RequestPreprocessor
    dispatcher: Dispatcher
    metrics: Metrics
    threads: Executor
    grammar_threads: Executor

    def __post_init__(self) -> None:
        self._registry = self.dispatcher.registry
        self._turnstile = Turnstile(self.threads)
        self._started = int(time.time())
        self._preparing = 0  # This many requests have been admitted, and are not yet in the queue.

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/completions", partial(self.generate, CompletionsDialect)),
            web.post("/v1/chat/completions", partial(self.generate, ChatDialect)),
            web.post("/v1/responses", partial(self.generate, ResponsesDialect)),
            web.post("/v1/responses/input_tokens", partial(self.count_tokens, ResponsesDialect)),
            web.post("/v1/messages", partial(self.generate, MessagesDialect)),
            web.post("/v1/messages/count_tokens", partial(self.count_tokens, MessagesDialect)),
            web.post("/tokenize", self.tokenize),
            web.post("/detokenize", self.detokenize),
            web.get("/v1/models", self.models),
            web.get("/v1/models/{name:.+}", self.model),
            web.get("/v1/cluster", self.cluster),
        ]

    async def generate(self, kind: type[Dialect], request: web.Request) -> web.StreamResponse:
        answer = Answer(REQUEST_CONTEXT.get().trace_id, self.config.served_model_name)
        with self._admitted():
            dialect, size = await self._translate(request, kind)
            try:
                parsed = await self._preprocess(dialect, size)
            except ApiError as error:
                if not dialect.streams_error(error):
                    raise dialect.reworded(error) from None
                REQUEST_CONTEXT.get().error = refusal = dialect.reworded(error.with_traceback(None))
                events = dialect.reply(answer).failure(refusal)
                return web.Response(body=events, headers=STREAM_HEADERS)
        if len(parsed.prompts) > self.config.max_queued_requests:
            raise invalid("prompt", "holds more prompts than the router's queue can")
        self._check_queue(len(parsed.prompts))
        writer_class = StreamingResponseWriter if parsed.request.options.stream else ResponseWriter
        writer = writer_class(parsed, dialect, answer, REQUEST_CONTEXT.get())
        try:
            for generation in writer.generations:
                self.dispatcher.submit(generation)
            await writer.ready.wait()
            if isinstance(writer, StreamingResponseWriter) and writer.unsent:
                return await writer.send(request)
        finally:
            # A client that disconnects cancels this task, wherever it waits. Popping also breaks
            # the reference cycle that would keep the prompts until a full garbage collection.
            while writer.generations:
                self.dispatcher.cancel(writer.generations.pop())
            writer.record(self.metrics)
        if writer.error:
            raise writer.error
        has_logprobs = (parsed.request.logprobs, parsed.request.prompt_logprobs) != (None, None)
        slow = has_logprobs or answer.completion_tokens > INLINE_TOKENS
        return json_response(await self._run(slow, writer.reply.whole))

    async def count_tokens(
        self, kind: type[ResponsesDialect | MessagesDialect], request: web.Request
    ) -> web.Response:
        with self._admitted():
            dialect, size = await self._translate(request, kind)
            try:
                count = await self._prepare(size, self.preprocessor.count_tokens, dialect.request)
            except ApiError as error:
                raise dialect.reworded(error) from None
        return json_response(kind.token_count(count))

    async def tokenize(self, request: web.Request) -> web.Response:
        def encode(body: TokenizeBody) -> list[int]:
            given, special = text_to_tokenize(body)
            packed = self.preprocessor.tokenize(given, special, body.cache_salt)
            return self.preprocessor.tokenizer.as_list(packed)

        with self._admitted():
            body, size = await self._body(request, TokenizeBody)
            tokens = await self._prepare(size, encode, body)
        names: list[str] | None = None
        if body.return_token_strs:
            names = await self._prepare(size, list, map(self.preprocessor.tokenizer.token, tokens))
        counts = {"count": len(tokens), "max_model_len": self._max_model_len()}
        return json_response({**counts, "tokens": tokens, "token_strs": names})

    async def detokenize(self, request: web.Request) -> web.Response:
        tokenizer, model = self.preprocessor.tokenizer, self._registry.model
        with self._admitted():
            body, size = await self._body(request, DetokenizeBody)
            vocab_size = max(tokenizer.size, model.vocab_size if model else 0)
            check_vocabulary(body.tokens, vocab_size, "tokens")
            text = await self._prepare(size, tokenizer.decode, body.tokens)
            return json_response({"prompt": text})

    async def models(self, request: web.Request) -> web.Response:
        name = self.config.served_model_name
        page = {"has_more": False, "first_id": name, "last_id": name}
        listing = {"object": "list", "data": [self._model_card(request)]}
        return json_response(listing | page if speaks_anthropic(request) else listing)

    async def model(self, request: web.Request) -> web.Response:
        self._check_model(request.match_info["name"])
        return json_response(self._model_card(request))

    async def cluster(self, request: web.Request) -> web.Response:
        return cluster_response(self._registry.membership)

    async def _translate(self, request: web.Request, kind: type[Dialect]) -> tuple[Dialect, int]:
        """Return the request as its dialect has read it, and the body's size in bytes."""
        raw = await read_body(request, self.config)
        dialect = await self._prepare(len(raw), kind, raw)
        if model := dialect.request.options.model:
            self._check_model(model)
        return dialect, len(raw)

    async def _preprocess(self, dialect: Dialect, size: int) -> ParsedRequest:
        build = partial(self.preprocessor.build, dialect.request, await self._known_model())
        if dialect.request.needs_grammar:
            return await asyncio.wrap_future(self.grammar_threads.submit(build))
        return await self._prepare(size, build)

    @contextlib.contextmanager
    def _admitted(self) -> Iterator[None]:
        """Hold a place in the queue for a request while it is read and preprocessed."""
        self._check_queue(1)
        self._preparing += 1
        try:
            yield
        finally:
            self._preparing -= 1

    def _check_queue(self, prompts: int) -> None:
        limit = self.config.max_queued_requests
        if self._preparing + len(self.dispatcher.queue.waiting) + prompts > limit:
            raise ApiError(429, f"the router's queue of {limit} prompts is full", code="overloaded")

    async def _body(self, request: web.Request, shape: type[AnyBody]) -> tuple[AnyBody, int]:
        """Return the parsed body, and its size in bytes."""
        raw = await read_body(request, self.config)
        body = await self._prepare(len(raw), parse_body, raw, shape)
        if body.model:
            self._check_model(body.model)
        return body, len(raw)

    async def _prepare(self, size: int, work: Callable[..., Result], *arguments: Any) -> Result:
        """Run work whose cost grows with a body of `size` bytes."""
        if size > HEAVY_BYTES:
            return await self._turnstile.run(work, *arguments)
        return await self._run(size > INLINE_BYTES, partial(work, *arguments))

    async def _run(self, slow: bool, work: Callable[[], Result]) -> Result:
        return await asyncio.wrap_future(self.threads.submit(work)) if slow else work()

    async def _known_model(self) -> ModelInfo:
        timeout_s = self.config.unavailable_timeout_s
        while self._registry.model is None:
            try:
                await asyncio.wait_for(self._registry.model_known.wait(), timeout_s)
            except asyncio.TimeoutError:
                raise no_worker_ready(timeout_s) from None
        return self._registry.model

    def _check_model(self, name: str) -> None:
        if name != (served := self.config.served_model_name):
            message = f"model: {name[:200]!r} does not exist; this server has {served!r}"
            raise ApiError(404, message, param="model", code="model_not_found")

    def _max_model_len(self) -> int | None:
        return self._registry.model.max_model_len if self._registry.model else None

    def _model_card(self, request: web.Request) -> dict[str, Any]:
        name = self.config.served_model_name
        if speaks_anthropic(request):
            return {
                "id": name,
                "type": "model",
                "display_name": name,
                "created_at": datetime.fromtimestamp(self._started, timezone.utc),
                "lifecycle": "active",
                "max_input_tokens": self._max_model_len(),
            }
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "kvferry",
            "max_model_len": self._max_model_len(),
        }
