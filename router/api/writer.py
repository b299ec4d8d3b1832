r"""Writes the response to one request, whole or as a stream of server-sent events.

- A stream of Completions or Chat sends one chunk for each step of each choice. Its text never holds
  half a character or the start of a stop string, so it may be empty.
- A finished choice has `stop_reason`: the stop string, an id of `stop_token_ids`, or null.
- `completion_tokens` counts the stop token, or the tokens up to the end of a stop string.
  `token_ids` and `logprobs` cover the same tokens. Those of reasoning are also counted in
  `completion_tokens_details.reasoning_tokens`.
- `prompt_tokens` counts each prompt once, whatever `n` is. `prompt_tokens_details.cached_tokens`
  counts those that no worker computed for that prompt. A retry never adds to `prompt_tokens`. If a
  retry goes back to a worker that has already computed part of the prompt, `cached_tokens` leaves
  that part out.
- Logprobs are the model's own, before penalties and temperature, and at least -9999. A token that
  is not whole UTF-8 is written like `bytes:\xe2\x80`.
"""

import asyncio
import copy
import time
from collections.abc import Iterator

from aiohttp import HttpVersion11, web

from protocol.requests import Delta, Prefilled
from router.api.answer import Answer, Choice
from router.api.context import Outcome, RequestContext
from router.api.dialects.base import Dialect
from router.api.middleware import as_api_error, id_headers
from router.api.preprocessor import ParsedRequest
from router.api.sender import ChunkSender
from router.errors import ApiError, slow_reader
from router.metrics import Metrics
from router.routing.generation import Generation, PromptBatch

MAX_UNREAD_BYTES = 4 << 20
# Until it is sent, a token takes about this much memory, and each of its logprobs this much more.
TOKEN_BYTES, LOGPROB_BYTES = 200, 100
MEMORY_STEP_BYTES = 32 << 10  # Memory is taken from the budget in steps of at least this size.
# A reply that repeats more of its prompts' tokens than this is too large to render at once.
INLINE_PROMPT_TOKENS = 4096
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
        request, trace_id, start = parsed.request, context.trace_id, context.arrived_at
        n, salt, tenant = request.n, request.cache_salt, context.tenant.name
        self.error: ApiError | None = None
        self.ready = asyncio.Event()  # This is set once the response's status is known.
        self.generations: list[Generation] = []
        for i, prompt in enumerate(parsed.prompts):
            emitted: list[list[int]] = [[] for _ in range(n)]
            self.generations.append(
                Generation(
                    self, i, prompt, emitted, salt, trace_id, start, tenant, request.priority
                )
            )
            answer.choices += (Choice(i * n + c, parsed, prompt) for c in range(n))
        if len(self.generations) > 1:
            batch = PromptBatch(self.generations)
            for generation in self.generations:
                generation.batch = batch
        self._timelines = [generation.timeline for generation in self.generations]
        self.repeats_prompt = _repeats_much_of_prompt(parsed)
        logprobs = 0 if request.logprobs is None else 2 + request.logprobs
        self._token_bytes = TOKEN_BYTES + LOGPROB_BYTES * logprobs
        self._spare_bytes = MEMORY_STEP_BYTES  # The first step is not worth counting.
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
        if event.prompt_logprobs:
            self._use_memory(len(event.prompt_logprobs.packed))
            for choice in answer.choices[first : first + self._n]:
                choice.prompt_logprobs = event.prompt_logprobs

    def advanced(self, generation: Generation, delta: Delta) -> bool:
        if not self._first_token_at:
            self._first_token_at = time.monotonic()
        answer = self._answer
        choice = answer.choices[generation.index * self._n + delta.choice]
        answer.completion_tokens += choice.add(delta)
        self._emit(choice, len(delta.token_ids))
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
        """Count the request, which has ended, and leave its outcome for its log line."""
        answer, context, now = self._answer, self._context, time.monotonic()
        context.outcome = self._outcome(now)
        context.tenant.spend_tokens(answer.completion_tokens)
        tenant, counts = context.tenant.name, context.outcome.tokens
        for kind in "prompt", "cached", "generation":
            metrics.tenant_tokens.labels(tenant, kind).inc(counts[f"{kind}_tokens"])
        metrics.prompt_tokens.inc(answer.prompt_tokens)
        metrics.cached_tokens.inc(answer.cached_tokens)
        metrics.generation_tokens.inc(answer.completion_tokens)
        if (waited_s := context.outcome.first_token_s) is not None:
            metrics.time_to_first_token.observe(waited_s)
            metrics.tenant_time_to_first_token.labels(tenant).observe(waited_s)
        if not self._unfinished:
            metrics.latency.observe(now - context.arrived_at)
            if (longest := max(choice.tokens for choice in answer.choices)) > 1:
                metrics.time_per_output_token.observe((now - self._first_token_at) / (longest - 1))

    def _outcome(self, now: float) -> Outcome:
        answer, timelines = self._answer, self._timelines
        slowest = max(timelines, key=lambda each: each.prefilled.at if each.prefilled else now)
        host = sum(timeline.brought.host for timeline in timelines)
        peer = sum(timeline.brought.peer for timeline in timelines)
        tokens = {
            "prompt_tokens": answer.prompt_tokens,
            "cached_tokens": answer.cached_tokens,
            "cached_in_pool": answer.cached_tokens - host - peer,
            "cached_on_host": host,
            "cached_on_peer": peer,
            "generation_tokens": answer.completion_tokens,
        }
        arrived_at = self._context.arrived_at
        first_token_s = self._first_token_at - arrived_at if self._first_token_at else None
        return Outcome(slowest.stages(arrived_at, now), tokens, first_token_s)

    def _end(self) -> None:
        self.ready.set()
        self._ended.set()

    def _emit(self, choice: Choice, tokens: int) -> None:
        """A stream sends a choice's new output here. A whole response leaves it in the choice."""
        self._use_memory(tokens * self._token_bytes)

    def _use_memory(self, more: int) -> None:
        """Count memory that the reply has come to hold, or with a negative number has given up."""
        self._spare_bytes -= more
        if self._spare_bytes < 0:
            try:
                self._context.memory.grow(step := MEMORY_STEP_BYTES - self._spare_bytes)
                self._spare_bytes += step
            except ApiError as error:
                self.failed(error.with_traceback(None))


class StreamingResponseWriter(ResponseWriter):
    """Writes each event straight to the socket, from the callback that brought its tokens.

    The headers wait for the first token, so that an earlier failure has a real status. A first
    step that repeats a long prompt is left to `send`, and later steps wait behind it.
    """

    def __init__(
        self, parsed: ParsedRequest, dialect: Dialect, answer: Answer, context: RequestContext
    ) -> None:
        super().__init__(parsed, dialect, answer, context)
        self._unsent: list[bytes] = []  # These events wait for the headers to be sent.
        self._unrendered: list[Choice] = []  # These steps wait for `send`, as copies of choices.
        self._woken = asyncio.Event()
        self._transport: asyncio.Transport | None = None
        self._chunked = True
        self._unread, self._unread_limit = 0, MAX_UNREAD_BYTES

    @property
    def has_begun(self) -> bool:
        return bool(self._unsent or self._unrendered)

    async def send(self, request: web.Request, sender: ChunkSender) -> web.StreamResponse:
        """Return once the last event is written, though the client may not have read it."""
        response = web.StreamResponse(headers=STREAM_HEADERS | id_headers(request))
        try:
            await response.prepare(request)
            self._chunked, self._transport = request.version >= HttpVersion11, request.transport
            self._write(b"".join(self._unsent))
            self._unsent.clear()
            while self._unrendered or not self._ended.is_set():
                if steps := self._unrendered[:]:
                    await sender.send(response, self._render(steps))
                    del self._unrendered[: len(steps)]  # Until now, no newer step could pass them.
                    self._use_memory(-self._token_bytes * sum(len(s.token_ids) for s in steps))
                else:
                    self._woken.clear()
                    await self._woken.wait()
            self._write(self.reply.failure(self.error) if self.error else self.reply.ending())
        except ApiError as error:  # It came in the middle of an event.
            self._cut_off(error.with_traceback(None))
        except ConnectionError:
            raise
        except Exception as error:  # The status has been sent, so only an event can report it.
            self.failed(failure := as_api_error(request, error))
            self._write(b"\n\n" + self.reply.failure(failure))  # An event may be half written.
        finally:
            self._context.error = self.error
        return response

    def _render(self, steps: list[Choice]) -> Iterator[bytes]:
        for step in steps:
            yield from self.reply.large_step(step) if step.is_first else [self.reply.step(step)]

    def _end(self) -> None:
        super()._end()
        self._woken.set()

    def _emit(self, choice: Choice, tokens: int) -> None:
        if self.repeats_prompt and (choice.is_first or self._unrendered):
            self._unrendered.append(copy.copy(choice))
            self._use_memory(len(choice.token_ids) * self._token_bytes)
            self._woken.set()
            self.ready.set()
        else:
            events = self.reply.step(choice)
            if choice.is_first:  # This comes all at once, however fast the client reads.
                self._unread_limit += len(events)
            if self._transport is None:
                self._unsent.append(events)
                self.ready.set()
            else:
                self._write(events)
        choice.clear()

    def _write(self, events: bytes) -> None:
        transport = self._transport
        # An empty chunk would end the HTTP response.
        if not events or transport is None or transport.is_closing():
            return
        if (unread := transport.get_write_buffer_size()) != self._unread:
            self._use_memory(unread - self._unread)
            self._unread = unread
        if unread > self._unread_limit:
            self._cut_off(slow_reader())
        else:
            transport.write(b"%x\r\n%b\r\n" % (len(events), events) if self._chunked else events)

    def _cut_off(self, error: ApiError) -> None:
        self.failed(error)
        if self._transport:
            self._transport.abort()


def _repeats_much_of_prompt(parsed: ParsedRequest) -> bool:
    request = parsed.request
    if request.prompt_logprobs is not None:
        return True
    repeats = request.echo or getattr(request.options, "return_token_ids", False)
    tokens = request.n * sum(len(prompt.token_ids) for prompt in parsed.prompts)
    return repeats and tokens > INLINE_PROMPT_TOKENS
