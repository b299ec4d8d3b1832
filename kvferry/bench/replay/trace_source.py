"""Plays a trace's conversations, with their pauses and subagents."""

import asyncio
import math
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import msgspec
import numpy as np

from kvferry.bench.prompts import WORDS
from kvferry.bench.replay.sender import TurnSender
from kvferry.bench.replay.source import Fit, Planned
from kvferry.bench.replay.tasks import task_group
from kvferry.bench.results import Workload
from kvferry.bench.traces import BestHit, Conversation, Trace, Turn, prompt_tokens
from kvferry.bench.traces.records import name_hash
from kvferry.client import CHAT

# Prompts are made off the loop that times the answers. One thread keeps them in order.
_BUILDER = ThreadPoolExecutor(1, "bench-prompts")


class TraceSource:
    """Plays a trace. It makes prompts from `token_ids`, or from words if that is empty."""

    def __init__(
        self, trace: Trace, workload: Workload, token_ids: list[int], max_model_len: int | None
    ) -> None:
        if trace.timed:
            trace = Trace(trace.conversations[: workload.num_prompts], timed=True)
        scaled = trace.scaled(
            input_scale=workload.length_scale,
            output_scale=workload.output_scale or workload.length_scale,
            time_scale=workload.time_scale,
            max_pause_s=math.inf if workload.max_pause_s is None else workload.max_pause_s,
        )
        self._trace = scaled.within(max_model_len) if max_model_len else scaled
        lengths = [turn.prompt_len + turn.output_len for turn in scaled.all_turns()]
        kept = sum(1 for _ in self._trace.all_turns())
        self.fit = Fit(max_model_len, len(lengths), kept, max(lengths)).check()
        self.timed, self.size = trace.timed, len(self._trace.conversations)
        self._workload, self._as_ids = workload, bool(token_ids)
        pieces = [f"{token}," for token in token_ids] or [f" {word}" for word in WORDS.split()]
        self._pieces = np.array(pieces, dtype=np.bytes_)

    def plan(self, run: int) -> Iterator[Planned]:
        trace, workload, best = self._trace, self._workload, BestHit()
        instances: Iterator[tuple[Conversation, int]]
        if self.timed:
            instances = ((c, c.scope(workload.seed, 0)) for c in trace.conversations)
        else:
            instances = trace.instances(workload.seed, workload.start_range)
        # Each run has its own tokens, so it starts cold even on a server that ignores the salt.
        run_key = name_hash(f"run {run}")
        for conversation, scope in instances:
            if workload.max_turns:
                conversation = conversation.first_turns(workload.max_turns)
            play = partial(self._play, conversation, scope ^ run_key, best)
            yield Planned(sum(1 for _ in conversation.all_turns()), conversation.start_s, play)

    async def _play(
        self, conversation: Conversation, scope: int, best: BestHit, sender: TurnSender, due: float
    ) -> None:
        """Play one conversation, until a turn is refused as too long.

        It goes on past other failures, since no prompt depends on an answer.
        """
        loop = asyncio.get_running_loop()
        async with task_group() as start:
            for number, turn in enumerate(conversation.turns, 1):
                due += turn.pause_s
                body = await loop.run_in_executor(_BUILDER, self._body, turn, scope)
                if not await sender.wait_until(due):
                    break
                best_cached = best.add(turn, scope)
                if not (sent := await sender.send(number, due, body)):
                    rest = Conversation(conversation.name, conversation.turns[number - 1 :])
                    sender.refused_as_too_long += sum(1 for _ in rest.all_turns())
                    break
                sent.prompt_len, sent.best_cached = turn.prompt_len, best_cached
                awaited = []
                for subagent in turn.subagents:
                    launched = sent.exchange.ended + subagent.delay_s
                    task = start(self._play(subagent.conversation, scope, best, sender, launched))
                    awaited += [task] if subagent.awaited else []
                await asyncio.gather(*awaited)
                due = time.perf_counter()

    def _body(self, turn: Turn, scope: int) -> dict[str, Any]:
        """Build the prompt's JSON with numpy, which releases the GIL meanwhile."""
        padded = prompt_tokens(turn, scope, self._pieces).view(np.uint8)
        text = padded[padded != 0].data
        prompt = msgspec.Raw(b"[%b]" % text[:-1] if self._as_ids else b'"%b"' % text)
        if self._workload.endpoint == CHAT:
            messages = [{"role": "user", "content": prompt}]
            return {"messages": messages, "max_tokens": turn.output_len}
        return {"prompt": prompt, "max_tokens": turn.output_len}
