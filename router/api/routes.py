"""The routes of the API."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from typing import Any, TypeVar

from aiohttp import web

from protocol.status import ModelInfo
from router.api.middleware import EXCHANGE, json_response, read_body
from router.api.preprocessor import (
    ParsedRequest,
    RequestPreprocessor,
    check_vocabulary,
    needs_grammar,
)
from router.api.responses import ResponseWriter, StreamingResponseWriter
from router.api.schema import (
    AnyBody,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    TokenizeBody,
    parse_body,
)
from router.api.turnstile import Turnstile
from router.config import RouterConfig
from router.errors import ApiError, invalid, no_worker_ready
from router.metrics import Metrics
from router.routing.dispatcher import Dispatcher

# Smaller bodies are handled sooner than a thread could be woken.
INLINE_BYTES = 8 << 10
# Larger ones hold the interpreter for milliseconds, which must not add up.
HEAVY_BYTES = 128 << 10
Result = TypeVar("Result")


class Api:
    def __init__(
        self,
        config: RouterConfig,
        builder: RequestPreprocessor,
        dispatcher: Dispatcher,
        metrics: Metrics,
        threads: Executor,
        grammar_threads: Executor,
    ) -> None:
        self._config = config
        self._builder = builder
        self._dispatcher = dispatcher
        self._registry = dispatcher.registry
        self._metrics = metrics
        self._threads = threads
        self._turnstile = Turnstile(threads)
        self._grammar_threads = grammar_threads
        self._started = int(time.time())
        self._preparing = 0

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/completions", self.completions),
            web.post("/v1/chat/completions", self.chat),
            web.post("/tokenize", self.tokenize),
            web.post("/detokenize", self.detokenize),
            web.get("/v1/models", self.models),
            web.get("/v1/models/{name:.+}", self.model),
            web.get("/v1/cluster", self.cluster),
        ]

    async def completions(self, request: web.Request) -> web.StreamResponse:
        return await self._answer(request, await self._job(request, CompletionBody))

    async def chat(self, request: web.Request) -> web.StreamResponse:
        return await self._answer(request, await self._job(request, ChatBody))

    async def tokenize(self, request: web.Request) -> web.Response:
        with self._admitted():
            body, size = await self._body(request, TokenizeBody)
            tokens = await self._prepare(size, self._builder.tokenize, body)
        names = map(self._builder.tokenizer.token, tokens)
        return json_response(
            {
                "count": len(tokens),
                "max_model_len": self._max_model_len(),
                "tokens": tokens,
                "token_strs": await self._prepare(size, list, names)
                if body.return_token_strs
                else None,
            }
        )

    async def detokenize(self, request: web.Request) -> web.Response:
        tokenizer, model = self._builder.tokenizer, self._registry.model
        with self._admitted():
            body, size = await self._body(request, DetokenizeBody)
            vocab_size = max(tokenizer.size, model.vocab_size if model else 0)
            check_vocabulary(body.tokens, vocab_size, "tokens")
            text = await self._prepare(size, tokenizer.decode, body.tokens)
            return json_response({"prompt": text})

    async def models(self, request: web.Request) -> web.Response:
        return json_response({"object": "list", "data": [self._model_card()]})

    async def model(self, request: web.Request) -> web.Response:
        self._check_model(request.match_info["name"])
        return json_response(self._model_card())

    async def cluster(self, request: web.Request) -> web.Response:
        return json_response(self._registry.membership)

    async def _job(
        self, request: web.Request, shape: type[CompletionBody | ChatBody]
    ) -> ParsedRequest:
        with self._admitted():
            body, size = await self._body(request, shape)
            model = await self._known_model()
            build = functools.partial(self._builder.build, body, model)
            if needs_grammar(body):
                job = await asyncio.wrap_future(self._grammar_threads.submit(build))
            else:
                job = await self._prepare(size, build)
        if len(job.prompts) > self._config.max_queued_requests:
            raise invalid("prompt", "holds more prompts than the router's queue can")
        self._check_queue(len(job.prompts))
        return job

    async def _answer(self, request: web.Request, job: ParsedRequest) -> web.StreamResponse:
        kind = StreamingResponseWriter if job.body.stream else ResponseWriter
        reply = kind(
            job, EXCHANGE.get(), self._config.served_model_name, self._builder.tokenizer.pieces
        )
        try:
            for generation in reply.generations:
                self._dispatcher.submit(generation)
            await (
                reply.began if isinstance(reply, StreamingResponseWriter) else reply.ended
            ).wait()
            if isinstance(reply, StreamingResponseWriter) and reply.has_output:
                return await self._stream(request, reply)
        finally:
            # A client that leaves cancels this task, wherever it waits.
            # Popping also ends the cycle that would keep prompts until a full collection.
            while reply.generations:
                self._dispatcher.cancel(reply.generations.pop())
            reply.record(self._metrics)
        if reply.error:
            raise reply.error
        large = job.prompts[0].sampling.logprobs is not None or job.form.tool_format is not None
        return web.Response(
            body=await self._run(large, reply.whole), content_type="application/json"
        )

    async def _stream(
        self, request: web.Request, reply: StreamingResponseWriter
    ) -> web.StreamResponse:
        response = web.StreamResponse(
            headers={
                "Content-Type": "text/event-stream; charset=utf-8",
                "Cache-Control": "no-cache",
                "X-Accel-Buffering": "no",
                "X-Request-Id": EXCHANGE.get().trace_id,
            }
        )
        try:
            await reply.send(request, response)
        finally:
            EXCHANGE.get().error = reply.error
        return response

    @contextlib.contextmanager
    def _admitted(self) -> Iterator[None]:
        self._check_queue(1)
        self._preparing += 1
        try:
            yield
        finally:
            self._preparing -= 1

    def _check_queue(self, prompts: int) -> None:
        limit = self._config.max_queued_requests
        if self._preparing + len(self._dispatcher.queue.waiting) + prompts > limit:
            raise ApiError(429, f"the router's queue of {limit} prompts is full", code="overloaded")

    async def _body(self, request: web.Request, shape: type[AnyBody]) -> tuple[AnyBody, int]:
        """Also gives the body's size in bytes."""
        raw = await read_body(request, self._config)
        body = await self._prepare(len(raw), parse_body, raw, shape)
        if body.model:
            self._check_model(body.model)
        return body, len(raw)

    async def _prepare(self, size: int, work: Callable[..., Result], *arguments: Any) -> Result:
        """Runs work whose cost grows with a body of `size` bytes."""
        if size > HEAVY_BYTES:
            return await self._turnstile.run(work, *arguments)
        return await self._run(size > INLINE_BYTES, work, *arguments)

    async def _run(self, slow: bool, work: Callable[..., Result], *arguments: Any) -> Result:
        if slow:
            return await asyncio.get_running_loop().run_in_executor(self._threads, work, *arguments)
        return work(*arguments)

    async def _known_model(self) -> ModelInfo:
        timeout_s = self._config.unavailable_timeout_s
        while self._registry.model is None:
            try:
                await asyncio.wait_for(self._registry.model_known.wait(), timeout_s)
            except asyncio.TimeoutError:
                raise no_worker_ready(timeout_s) from None
        return self._registry.model

    def _check_model(self, name: str) -> None:
        served = self._config.served_model_name
        if name != served:
            message = f"model: {name[:200]!r} does not exist; this server has {served!r}"
            raise ApiError(404, message, param="model", code="model_not_found")

    def _max_model_len(self) -> int | None:
        return self._registry.model.max_model_len if self._registry.model else None

    def _model_card(self) -> dict[str, Any]:
        return {
            "id": self._config.served_model_name,
            "object": "model",
            "created": self._started,
            "owned_by": "kvferry",
            "max_model_len": self._max_model_len(),
        }
