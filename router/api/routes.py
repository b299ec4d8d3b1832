"""The routes that generate, count tokens and describe the model."""

import asyncio
import contextlib
import time
from array import array
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from datetime import datetime, timezone
from functools import partial
from typing import Any

from aiohttp import web
from msgspec.structs import replace

from protocol.group import abridge
from protocol.status import ModelInfo
from router.api.answer import Answer
from router.api.capacity import BODY_BYTES, PROMPT_TOKEN_BYTES, QueuePlaces, parsed_size
from router.api.context import REQUEST_CONTEXT
from router.api.dialects.base import Dialect
from router.api.dialects.chat import ChatDialect
from router.api.dialects.completions import CompletionsDialect
from router.api.dialects.messages import MessagesDialect
from router.api.dialects.responses import ResponsesDialect
from router.api.dialects.tokenize import DetokenizeBody, TokenizeBody, text_to_tokenize
from router.api.middleware import json_response, read_body, speaks_anthropic
from router.api.pieces import json_pieces
from router.api.preprocessor import ParsedRequest, RequestPreprocessor, check_vocabulary
from router.api.schema import AnyBody, parse_body
from router.api.sender import ChunkSender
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
    sender: ChunkSender

    def __post_init__(self) -> None:
        self._registry = self.dispatcher.registry
        self._turnstile = Turnstile(self.threads)
        self._started = int(time.time())
        self._places = QueuePlaces(self.dispatcher.queue)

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
        context = REQUEST_CONTEXT.get()
        answer = Answer(context.trace_id, self.config.served_model_name)
        with self._admitted():
            dialect, size = await self._translate(request, kind)
            try:
                parsed = await self._preprocess(dialect, size)
            except ApiError as error:
                if not dialect.streams_error(error):
                    raise dialect.reworded(error) from None
                context.error = refusal = dialect.reworded(error.with_traceback(None))
                events = dialect.reply(answer).failure(refusal)
                return web.Response(body=events, headers=STREAM_HEADERS)
        if len(parsed.prompts) > self.config.max_queued_requests:
            raise invalid("prompt", "holds more prompts than the router's queue can")
        writer_class = StreamingResponseWriter if parsed.request.options.stream else ResponseWriter
        writer = writer_class(parsed, dialect, answer, context)
        try:
            await self._submit(writer)
            await writer.ready.wait()
            if isinstance(writer, StreamingResponseWriter) and writer.has_begun:
                return await writer.send(request, self.sender)
        finally:
            # A client that disconnects cancels this task, wherever it waits. Popping also breaks
            # the reference cycle that would keep the prompts until a full garbage collection.
            while writer.generations:
                self.dispatcher.cancel(writer.generations.pop())
            writer.record(self.metrics)
        if writer.error:
            raise writer.error
        has_logprobs = parsed.request.logprobs is not None
        if has_logprobs or writer.repeats_prompt or answer.completion_tokens > INLINE_TOKENS:
            return await self.sender.send_json(request, writer.reply.whole())
        return json_response(b"".join(writer.reply.whole()))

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

    async def tokenize(self, request: web.Request) -> web.StreamResponse:
        context, tokenizer = REQUEST_CONTEXT.get(), self.preprocessor.tokenizer

        def encode(body: TokenizeBody) -> "array[int]":
            given, special = text_to_tokenize(body)
            return self.preprocessor.tokenize(given, special, body.cache_salt, context.tenant.salt)

        with self._admitted():
            body, size = await self._body(request, TokenizeBody)
            tokens = await self._prepare(size, encode, body)
        context.memory.admit(tokens.itemsize * len(tokens))
        names = map(tokenizer.token, tokens) if body.return_token_strs else None
        counts = {"count": len(tokens), "max_model_len": self._max_model_len()}
        reply = counts | {"tokens": iter(tokens), "token_strs": names}
        return await self.sender.send_json(request, json_pieces(reply))

    async def detokenize(self, request: web.Request) -> web.StreamResponse:
        tokenizer, model = self.preprocessor.tokenizer, self._registry.model

        def decode(tokens: list[int]) -> str:
            check_vocabulary(
                tokens, max(tokenizer.size, model.vocab_size if model else 0), "tokens"
            )
            return tokenizer.decode(tokens)

        with self._admitted():
            body, size = await self._body(request, DetokenizeBody)
            text = await self._prepare(size, decode, body.tokens)
        return await self.sender.send_json(request, json_pieces({"prompt": text}))

    async def models(self, request: web.Request) -> web.Response:
        name = self.config.served_model_name
        page = {"has_more": False, "first_id": name, "last_id": name}
        listing = {"object": "list", "data": [self._model_card(request)]}
        return json_response(listing | page if speaks_anthropic(request) else listing)

    async def model(self, request: web.Request) -> web.Response:
        self._check_model(request.match_info["name"])
        return json_response(self._model_card(request))

    async def cluster(self, request: web.Request) -> web.Response:
        membership = self._registry.membership
        return json_response(replace(membership, workers=abridge(membership.workers)))

    async def _translate(self, request: web.Request, kind: type[Dialect]) -> tuple[Dialect, int]:
        """Return the request as its dialect has read it, and the body's size in bytes."""
        raw = await self._read(request)
        dialect = await self._prepare(len(raw), kind, raw)
        dialect.request.tenant_salt = REQUEST_CONTEXT.get().tenant.salt
        if model := dialect.request.options.model:
            self._check_model(model)
        return dialect, len(raw)

    async def _preprocess(self, dialect: Dialect, size: int) -> ParsedRequest:
        build = partial(self.preprocessor.build, dialect.request, await self._known_model())
        if dialect.request.needs_grammar:
            async with self._turn(REQUEST_CONTEXT.get().tenant.grammar_threads):
                return await asyncio.wrap_future(self.grammar_threads.submit(build))
        return await self._prepare(size, build)

    async def _submit(self, writer: ResponseWriter) -> None:
        context, (first, *others) = REQUEST_CONTEXT.get(), writer.generations
        tokens = sum(len(generation.prompt.token_ids) for generation in writer.generations)
        context.tenant.check_tokens()  # Others may have spent them since this request arrived.
        context.memory.admit(PROMPT_TOKEN_BYTES * tokens)
        with self._admitted(len(writer.generations)):
            context.tenant.spend_tokens(tokens)
            self.dispatcher.submit(first)
            for generation in others:
                await asyncio.sleep(0)  # Placing a whole batch at once would pause the streams.
                self.dispatcher.submit(generation)

    def _admitted(self, prompts: int = 1) -> contextlib.AbstractContextManager[None]:
        """Hold places in the queue for a request while it is read, preprocessed or submitted."""
        return self._places.held(REQUEST_CONTEXT.get().tenant.name, prompts)

    async def _read(self, request: web.Request) -> bytes:
        """Return the body, once there is memory for parsing it."""
        raw = await read_body(request, self.config)
        # Below HEAVY_BYTES, counting a body's marks takes no longer than waking a thread.
        heavy = len(raw) > HEAVY_BYTES
        size = await self._prepare(len(raw), parsed_size, raw) if heavy else parsed_size(raw)
        REQUEST_CONTEXT.get().memory.admit(size - BODY_BYTES * len(raw))
        return raw

    async def _body(self, request: web.Request, shape: type[AnyBody]) -> tuple[AnyBody, int]:
        """Return the parsed body, and its size in bytes."""
        raw = await self._read(request)
        body = await self._prepare(len(raw), parse_body, raw, shape)
        if body.model:
            self._check_model(body.model)
        return body, len(raw)

    async def _prepare(self, size: int, work: Callable[..., Result], *arguments: Any) -> Result:
        """Run work whose cost grows with a body of `size` bytes."""
        if size <= INLINE_BYTES:
            return work(*arguments)
        async with self._turn(REQUEST_CONTEXT.get().tenant.threads):
            if size > HEAVY_BYTES:
                return await self._turnstile.run(work, *arguments)
            return await asyncio.wrap_future(self.threads.submit(work, *arguments))

    def _turn(
        self, tenants_threads: asyncio.Semaphore
    ) -> contextlib.AbstractAsyncContextManager[None]:
        """Keep one tenant's work from filling a pool of threads, if others need it too."""
        return tenants_threads if self.dispatcher.fair_share.shared else contextlib.nullcontext()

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
