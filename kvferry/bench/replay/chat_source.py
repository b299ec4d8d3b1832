"""Plays ShareGPT's questions as chats, in which the server's own answers are the history."""

import asyncio
import math
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, count

from kvferry.bench.prompts import DEFAULT_NUM_PROMPTS
from kvferry.bench.replay.sender import SentTurn, TurnSender
from kvferry.bench.replay.source import Fit, Planned
from kvferry.bench.results import Workload
from kvferry.bench.sharegpt import Chat
from kvferry.client import Client, TimedRequest

CHARACTERS_PER_TOKEN = 4  # This usual figure for English is used if the server has no /tokenize.
_TOKENIZING_AT_ONCE = 8


@dataclass(frozen=True)
class _Question:
    """One turn, scaled and measured."""

    text: str
    output_len: int
    # The conversation has this many tokens after the answer, without the template's.
    context_len: int


@dataclass(frozen=True)
class _Script:
    """What the user's side of one conversation says."""

    system: str
    questions: list[_Question]


class ChatSource:
    """A sample of ShareGPT. Each answer is asked to be as long as the recorded one."""

    timed = False

    def __init__(self, scripts: list[_Script], max_model_len: int | None) -> None:
        limit = max_model_len or math.inf
        cut = (
            _Script(script.system, [q for q in script.questions if q.context_len <= limit])
            for script in scripts
        )
        self._scripts = [script for script in cut if script.questions]
        lengths = [question.context_len for script in scripts for question in script.questions]
        kept = sum(len(script.questions) for script in self._scripts)
        self.fit = Fit(max_model_len, len(lengths), kept, max(lengths)).check()
        self.size = len(self._scripts)

    @classmethod
    async def prepare(
        cls, client: Client, chats: list[Chat], workload: Workload, max_model_len: int | None
    ) -> "ChatSource":
        """Texts are measured now, so that no call to /tokenize competes with a timed request."""
        size = min(len(chats), workload.num_prompts or DEFAULT_NUM_PROMPTS)
        sample = random.Random(workload.seed).sample(chats, size)
        slots = asyncio.Semaphore(_TOKENIZING_AT_ONCE)

        async def measure(chat: Chat) -> _Script:
            async with slots:
                return await _script(client, chat, workload)

        return cls(await asyncio.gather(*map(measure, sample)), max_model_len)

    def plan(self, run: int) -> Iterator[Planned]:
        for lap in count():
            for script in self._scripts:
                yield Planned(len(script.questions), 0.0, partial(_play, script, lap))


async def _script(client: Client, chat: Chat, workload: Workload) -> _Script:
    def shorten(text: str) -> str:
        return text[: math.ceil(len(text) * workload.length_scale)]

    async def tokens(text: str) -> int:
        counted = len(await client.tokenize(text)) if text else 0
        return counted or math.ceil(len(text) / CHARACTERS_PER_TOKEN)

    async def output_len(answer: str) -> int:
        scale = workload.output_scale or workload.length_scale
        return workload.sharegpt_output_len or max(1, round(await tokens(answer) * scale))

    system, turns = shorten(chat.system), chat.turns[: workload.max_turns]
    texts = [shorten(asked) for asked, _ in turns]
    outputs = [await output_len(answer) for _, answer in turns]
    added = [await tokens(text) + output for text, output in zip(texts, outputs, strict=True)]
    added[0] += await tokens(system)
    return _Script(system, list(map(_Question, texts, outputs, accumulate(added))))


async def _play(script: _Script, lap: int, sender: TurnSender, due: float) -> None:
    messages = [{"role": "system", "content": script.system}] if script.system else []
    computed = 0
    for number, question in enumerate(script.questions, 1):
        if not await sender.wait_until(due):
            return
        messages.append({"role": "user", "content": question.text})
        # The texts repeat on each lap, so only the salt keeps one lap from hitting the last.
        salt = f"{sender.salt}-{lap}"
        body = {"messages": messages, "max_tokens": question.output_len, "cache_salt": salt}
        later = range(number + 1, len(script.questions) + 1)
        if not (sent := await sender.send(number, due, body)):
            sender.refused_as_too_long += 1 + len(later)
            return
        exchange = sent.exchange
        if exchange.error:
            unsent = TimedRequest(error="not sent, because an earlier turn failed")
            for skipped in later:
                sender.record(SentTurn(skipped, unsent, due))
            return
        sent.prompt_len = exchange.input_tokens
        # Only the server sees what conversations share, such as the opening of its template.
        sent.best_cached = max(min(computed, exchange.input_tokens - 1), exchange.cached_tokens)
        # The last token has no KV yet.
        computed = exchange.input_tokens + exchange.output_tokens - 1
        messages.append({"role": "assistant", "content": exchange.text})
        due = time.perf_counter()
