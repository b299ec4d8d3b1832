"""Seeded requests, the clients that send them, and the oracle that judges every token."""

import itertools
import json
import string
import time
from dataclasses import dataclass, field

import aiohttp
import numpy as np
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from engine.core.sequence import sampling_key
from engine.kernels.reference import _gumbel
from tests.chaos.dialects import DIALECTS, LETTERS, Dialect
from tests.support.oracle import NEAR_TIE, load_oracle
from tests.support.tiny_models import SPECIAL_TOKENS, VOCAB_SIZE

ORACLE_BATCH = 32
HANG_UP_SHARE = 0.03
TURN_SHARE, CONVERSATIONS = 0.35, 24  # of the requests; under way at once
TURN_MARKUP = 32  # tokens that the chat template adds to a turn, at most
TOKEN_OF = {c: (SPECIAL_TOKENS + sorted(ByteLevel.alphabet())).index(c) for c in LETTERS}
LETTER_OF = {token: letter for letter, token in TOKEN_OF.items()}


@dataclass(eq=False)
class Request:
    id: str
    body: dict
    hangs_up_after: int | None = None  # tokens, or with 0 before the first
    tokens: dict = field(default_factory=dict)  # by choice
    heard_at: list = field(default_factory=list)
    ended: bool = False
    failure: str = ""
    # A turn of a conversation has these. Its body gets its messages when the last turn has ended.
    dialect: Dialect | None = None
    follows: "Request | None" = None
    question: str = ""
    length: int = 0  # the most tokens that the conversation can have after this turn

    @property
    def messages(self):
        said = [{"role": "user", "content": self.question}]
        if not (last := self.follows):
            return said
        answer = "".join(LETTER_OF[token] for token in last.tokens.get(0, ())) or "Pardon?"
        return [*last.messages, {"role": "assistant", "content": answer}, *said]

    @property
    def full_body(self):
        if not (dialect := self.dialect):
            return self.body
        body = {name: value for name, value in self.body.items() if name not in ("n", "max_tokens")}
        return body | {
            dialect.messages_field: self.messages,
            dialect.limit_field: self.body["max_tokens"],
        }


def make_requests(draws, count, longest_answer, longest_conversation=0):
    """Half of the prompts share a prefix, so a damaged page would spread through the caches."""

    def text(least, most):
        return [draws.randrange(3, 256) for _ in range(draws.randint(least, most))]

    def continue_conversation(request):
        """Each turn may speak another dialect, since all give the same prompt."""
        last = last_turns[place := draws.randrange(CONVERSATIONS)]
        request.question = "".join(draws.choices(string.ascii_letters, k=draws.randint(20, 200)))
        added = len(request.question) + longest_answer + TURN_MARKUP
        if not last or last.length + added > longest_conversation:
            last = None  # A new one opens with a long message, as an agent's does.
            opening = "".join(draws.choices(string.ascii_letters, k=longest_conversation // 4))
            request.question, added = opening + request.question, added + len(opening)
        request.dialect, request.follows = draws.choice(DIALECTS), last
        request.length = added + (last.length if last else 0)
        request.body |= {"n": 1, "allowed_token_ids": list(LETTER_OF)}
        last_turns[place] = request

    prefixes, last_turns = [text(20, 100) for _ in range(8)], [None] * CONVERSATIONS
    for number in range(count):
        body = {
            "max_tokens": draws.choice([1, *(draws.randint(2, longest_answer) for _ in range(9))]),
            "n": draws.choice([1, 1, 1, 1, 1, 2]),
            "temperature": draws.choice([0, 0, 1]),
            "seed": draws.randrange(1 << 31),
            "stream": draws.random() < 0.8,
            "ignore_eos": True,
        }
        request = Request(f"chaos-{number}", body)
        if longest_conversation and draws.random() < TURN_SHARE:
            continue_conversation(request)
        else:
            prompt = draws.choice([[], draws.choice(prefixes)]) + text(2, 120)
            body |= {"prompt": prompt, "return_token_ids": True}
        if draws.random() < HANG_UP_SHARE:
            body["stream"] = True
            request.hangs_up_after = draws.choice([0, draws.randrange(body["max_tokens"])])
        yield request


async def send(session, url, model, request):
    # Those who leave before the first token do so while they wait, or during the handoff.
    patience = 0.002 * (1 + request.body["seed"] % 25) if request.hangs_up_after == 0 else 300
    try:
        async with session.post(
            url + (request.dialect.path if request.dialect else "/v1/completions"),
            json={"model": model} | request.full_body,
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
    last_line = request.dialect.last_line if request.dialect else b"data: [DONE]"
    async for line in reply.content:
        if line.strip() == last_line:
            await reply.read()
            return
        if line.startswith(b"data: ") and _take(json.loads(line[6:]), request):
            request.heard_at.append(time.monotonic())
            limit = request.hangs_up_after
            if limit is not None and len(request.heard_at) >= limit:
                reply.close()
                return
    request.failure = request.failure or f"the stream ended without {last_line}"


def _take(event, request):
    """Returns whether the event had tokens."""
    if event.get("error"):
        request.failure = str(event["error"])
        return False
    if dialect := request.dialect:
        text = (dialect.delta_text if request.body["stream"] else dialect.whole_text)(event)
        request.tokens.setdefault(0, []).extend(TOKEN_OF[letter] for letter in text)
        return bool(text)
    for choice in event["choices"]:
        request.tokens.setdefault(choice["index"], []).extend(choice["token_ids"])
    return True


@dataclass
class Verdict:
    tokens: int = 0
    near_ties: int = 0
    wrong: list = field(default_factory=list)  # the ids of requests


@torch.inference_mode()
def judge(folder, requests):
    """A sampled token must win the oracle's logits plus the noise of its seed and position."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def prompt_of(request):
        if not request.dialect:
            return request.body["prompt"]
        options = {"add_generation_prompt": True, "return_dict": False}
        return tokenizer.apply_chat_template(request.messages, **options)

    answers = [(r, prompt_of(r), c, new) for r in requests for c, new in r.tokens.items() if new]
    answers.sort(key=lambda answer: len(answer[1]) + len(answer[3]))
    verdict = Verdict()
    for start in range(0, len(answers), ORACLE_BATCH):
        batch = answers[start : start + ORACLE_BATCH]
        texts = [torch.tensor(prompt + tokens) for _, prompt, _, tokens in batch]
        padded = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True)
        logits = load_oracle(folder)(padded, use_cache=False).logits
        for (request, prompt, choice, tokens), rows in zip(batch, logits, strict=True):
            first = len(prompt) - 1
            scores = rows[first : first + len(tokens)]
            if allowed := request.body.get("allowed_token_ids"):
                barred = ~torch.isin(torch.arange(VOCAB_SIZE), torch.tensor(allowed))
                scores = scores.masked_fill(barred, -torch.inf)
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
