"""Seeded requests, the clients that send them, and the oracle that judges every token."""

import itertools
import json
import time
from dataclasses import dataclass, field

import aiohttp
import numpy as np
import torch

from engine.core.sequence import sampling_key
from engine.kernels.reference import _gumbel
from tests.support.oracle import NEAR_TIE, load_oracle
from tests.support.tiny_models import VOCAB_SIZE

ORACLE_BATCH = 32
HANG_UP_SHARE = 0.03


@dataclass(eq=False)
class Request:
    id: str
    body: dict
    hangs_up_after: int | None = None  # tokens, or with 0 before the first
    tokens: dict = field(default_factory=dict)  # by choice
    heard_at: list = field(default_factory=list)
    ended: bool = False
    failure: str = ""


def make_requests(draws, count, longest_answer):
    """Half of the prompts share a prefix, so a damaged page would spread through the caches."""

    def text(least, most):
        return [draws.randrange(3, 256) for _ in range(draws.randint(least, most))]

    prefixes = [text(20, 100) for _ in range(8)]
    for number in range(count):
        body = {
            "prompt": draws.choice([[], draws.choice(prefixes)]) + text(2, 120),
            "max_tokens": draws.choice([1, *(draws.randint(2, longest_answer) for _ in range(9))]),
            "n": draws.choice([1, 1, 1, 1, 1, 2]),
            "temperature": draws.choice([0, 0, 1]),
            "seed": draws.randrange(1 << 31),
            "stream": draws.random() < 0.8,
            "ignore_eos": True,
            "return_token_ids": True,
        }
        request = Request(f"chaos-{number}", body)
        if draws.random() < HANG_UP_SHARE:
            body["stream"] = True
            request.hangs_up_after = draws.choice([0, draws.randrange(body["max_tokens"])])
        yield request


async def send(session, url, model, request):
    # Those who leave before the first token do so while they wait, or during the handoff.
    patience = 0.002 * (1 + request.body["seed"] % 25) if request.hangs_up_after == 0 else 300
    try:
        async with session.post(
            f"{url}/v1/completions",
            json={"model": model} | request.body,
            headers={"X-Request-Id": request.id},
            timeout=aiohttp.ClientTimeout(patience),
        ) as reply:
            if reply.status != 200:
                request.failure = f"{reply.status}: {await reply.text()}"
            elif request.body["stream"]:
                await _read_stream(reply, request)
            else:
                _take(await reply.json(), request)
    except Exception as error:
        if request.hangs_up_after != 0:
            request.failure = repr(error)
    finally:
        request.ended = True
    lengths = [len(tokens) for tokens in request.tokens.values()]
    asked = [request.body["max_tokens"]] * request.body["n"]
    if request.hangs_up_after is None and lengths != asked:
        request.failure = request.failure or f"got {lengths} tokens, not {asked}"


async def _read_stream(reply, request):
    async for line in reply.content:
        if line.strip() == b"data: [DONE]":
            return
        if line.startswith(b"data: "):
            _take(json.loads(line[6:]), request)
            request.heard_at.append(time.monotonic())
            limit = request.hangs_up_after
            if limit is not None and len(request.heard_at) >= limit:
                reply.close()
                return
    request.failure = request.failure or "the stream ended without [DONE]"


def _take(event, request):
    if "error" in event:
        request.failure = str(event["error"])
    for choice in event.get("choices", ()):
        request.tokens.setdefault(choice["index"], []).extend(choice["token_ids"])


@dataclass
class Verdict:
    tokens: int = 0
    near_ties: int = 0
    wrong: list = field(default_factory=list)  # the ids of requests


@torch.inference_mode()
def judge(folder, requests):
    """A sampled token must win the oracle's logits plus the noise of its seed and position."""
    answers = [(r, c, tokens) for r in requests for c, tokens in r.tokens.items() if tokens]
    answers.sort(key=lambda answer: len(answer[0].body["prompt"]) + len(answer[2]))
    verdict = Verdict()
    for start in range(0, len(answers), ORACLE_BATCH):
        batch = answers[start : start + ORACLE_BATCH]
        texts = [torch.tensor(request.body["prompt"] + tokens) for request, _, tokens in batch]
        padded = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True)
        logits = load_oracle(folder)(padded, use_cache=False).logits
        for (request, choice, tokens), rows in zip(batch, logits, strict=True):
            first = len(request.body["prompt"]) - 1
            scores = rows[first : first + len(tokens)]
            if request.body["temperature"]:
                scores = scores + _noise(request.body["seed"], choice, first, len(tokens))
            shortfall = scores.max(dim=1).values - scores[range(len(tokens)), tokens]
            verdict.tokens += len(tokens)
            verdict.near_ties += int(((shortfall > 0) & (shortfall <= NEAR_TIE)).sum())
            if shortfall.max() > NEAR_TIE:
                verdict.wrong.append(request.id)
    return verdict


def _noise(seed, choice, first, count):
    high, low = divmod(sampling_key(seed, choice), 1 << 32)
    positions = np.arange(first, first + count)[:, None]
    return _gumbel(torch.arange(VOCAB_SIZE), low, high, positions)


def longest_pause(request, around):
    """Of a stream's pauses that reach past the time `around`."""
    pauses = [
        b - a for a, b in itertools.pairwise(request.heard_at) if a < around + 1 and b > around
    ]
    return max(pauses, default=None)
