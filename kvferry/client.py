"""A streaming client of the OpenAI API that times what it receives, and records any failure."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any, Final

import aiohttp
import msgspec

from kvferry.options import key_header, server_root
from protocol.errors import KvferryError

COMPLETIONS: Final = "/v1/completions"
CHAT: Final = "/v1/chat/completions"
_LOOKUP_TIMEOUT = aiohttp.ClientTimeout(total=30)
_FAILURES = aiohttp.ClientError, aiohttp.http.HttpProcessingError, asyncio.TimeoutError, ValueError


class _Choice(msgspec.Struct):
    """One choice of a streamed event, from either completions or chat."""

    text: str | None = None
    delta: dict[str, Any] | None = None
    finish_reason: str | None = None


class _UsageDetails(msgspec.Struct):
    """The `prompt_tokens_details` of an event's usage."""

    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    """The token counts that a server reports at the end of a stream."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    prompt_tokens_details: _UsageDetails | None = None


class Event(msgspec.Struct):
    """One server-sent event of a streamed answer."""

    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


class _Model(msgspec.Struct):
    """One entry of /v1/models."""

    id: str
    max_model_len: Any = None  # Not every server has it, and OpenAI's API does not define it.


class _Models(msgspec.Struct):
    """The reply of /v1/models."""

    data: list[_Model]


class _Tokens(msgspec.Struct):
    """The reply of /tokenize."""

    tokens: list[int]


_decode_event = msgspec.json.Decoder(Event).decode


@dataclass
class TimedRequest:
    """What came of one request: its text, token counts and times from `time.perf_counter`."""

    sent: float = 0.0
    ended: float = 0.0
    arrivals: list[float] = field(default_factory=list)  # Each event that carried output has one.
    text: str = ""
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    has_usage: bool = False
    has_cached_tokens: bool = False
    finished: bool = False
    error: str | None = None

    @property
    def beyond_context(self) -> bool:
        """Return whether the request was refused as too long for the model.

        kvferry, vLLM and SGLang have no common code for this refusal, but use the same words.
        """
        error = self.error or ""
        return error.startswith("HTTP 400") and "context length" in error

    def receive(self, event: Event, now: float) -> None:
        if event.error:
            self.error = f"error in the stream: {_message(event.error)}"
        for choice in event.choices or []:
            delta = choice.delta or {}
            self.text += choice.text or delta.get("content") or ""
            has_output = choice.text or any(v for key, v in delta.items() if key != "role")
            # A token may have no text, but an event that only opens or closes a reply is no token.
            is_frame = delta.get("role") or (choice.finish_reason and self.arrivals)
            if has_output or not is_frame:
                self.arrivals.append(now)
            self.finished |= bool(choice.finish_reason)
        if usage := event.usage:
            self.has_usage = True
            self.input_tokens, self.output_tokens = usage.prompt_tokens, usage.completion_tokens
            cached = (usage.prompt_tokens_details or _UsageDetails()).cached_tokens
            self.cached_tokens, self.has_cached_tokens = cached or 0, cached is not None
        elif not self.has_usage:
            self.output_tokens = len(self.arrivals)


@dataclass
class Client:
    """Sends requests for one model to an OpenAI-compatible server."""

    session: aiohttp.ClientSession
    root: str
    model: str

    async def stream(self, endpoint: str, body: dict[str, Any]) -> TimedRequest:
        streaming = {"model": self.model, "stream": True, "stream_options": {"include_usage": True}}
        data = msgspec.json.encode(streaming | body)
        exchange = TimedRequest(sent=time.perf_counter())
        try:
            async with self.session.post(self.root + endpoint, data=data) as reply:
                if reply.status != 200:
                    exchange.error = await _refusal(reply)
                async for line in reply.content:
                    name, _, payload = line.partition(b":")
                    if name == b"data" and payload.strip() not in (b"", b"[DONE]"):
                        exchange.receive(_decode_event(payload), time.perf_counter())
        except (*_FAILURES, msgspec.DecodeError) as error:
            exchange.error = _cause(error)
        exchange.ended = time.perf_counter()
        if not (exchange.error or (exchange.finished and exchange.arrivals)):
            exchange.error = "the stream ended before its answer did"
        return exchange

    async def tokenize(self, text: str) -> list[int]:
        """Return the text's token ids, or an empty list if the server has no /tokenize."""
        body = {"model": self.model, "prompt": text, "add_special_tokens": False}
        url = f"{self.root}/tokenize"
        with contextlib.suppress(*_FAILURES, msgspec.DecodeError):
            async with self.session.post(url, json=body, timeout=_LOOKUP_TIMEOUT) as reply:
                return msgspec.json.decode(await reply.read(), type=_Tokens).tokens
        return []

    async def max_model_len(self) -> int | None:
        """Return the model's context length, or None if the server does not state it."""
        url = f"{self.root}/v1/models"
        with contextlib.suppress(*_FAILURES, msgspec.DecodeError):
            async with self.session.get(url, timeout=_LOOKUP_TIMEOUT) as reply:
                for model in msgspec.json.decode(await reply.read(), type=_Models).data:
                    if model.id == self.model and isinstance(model.max_model_len, int):
                        return model.max_model_len
        return None


@contextlib.asynccontextmanager
async def connect(
    url: str, api_key: str | None, model: str | None, timeout_s: float
) -> AsyncIterator[Client]:
    """Open a client. With no `model`, it takes the first that the server lists."""
    root = server_root(url)
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"Content-Type": "application/json"} | key_header(api_key),
        timeout=aiohttp.ClientTimeout(total=timeout_s),
        read_bufsize=1 << 20,
    ) as session:
        yield Client(session, root, model or await _first_model(session, root))


async def _first_model(session: aiohttp.ClientSession, root: str) -> str:
    try:
        async with session.get(f"{root}/v1/models", timeout=_LOOKUP_TIMEOUT) as reply:
            if reply.status != 200:
                raise KvferryError(f"{root}/v1/models answered {await _refusal(reply)}")
            return msgspec.json.decode(await reply.read(), type=_Models).data[0].id
    except (msgspec.DecodeError, IndexError):
        raise KvferryError(f"{root} lists no model: name one with --model") from None
    except _FAILURES as error:
        raise KvferryError(f"nothing answers at {root}: {_cause(error)}") from None


async def _refusal(reply: aiohttp.ClientResponse) -> str:
    body: Any = await reply.text(errors="replace")
    with contextlib.suppress(msgspec.DecodeError):
        body = msgspec.json.decode(body)
    return f"HTTP {reply.status}: {_message(body)}"


def _message(error: Any) -> str:
    while isinstance(error, dict) and (inner := error.get("error") or error.get("message")):
        error = inner
    return " ".join(str(error).split())[:300]


def _cause(error: Exception) -> str:
    if isinstance(error, asyncio.TimeoutError):
        return "timed out"
    return f"{type(error).__name__}: {_message(error)}"
