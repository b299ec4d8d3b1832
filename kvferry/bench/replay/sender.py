"""Sends the turns of one run, and keeps what came of each."""

import asyncio
import math
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kvferry.bench.results import Workload
from kvferry.client import Client, TimedRequest


@dataclass
class SentTurn:
    """One request, with what the report needs beside its timings."""

    number: int  # The first turn that a conversation or subagent sends is number 1.
    exchange: TimedRequest
    due: float
    prompt_len: int = 0
    best_cached: int = 0  # An unlimited cache would have held this much of `prompt_len`.


class TurnSender:
    """The state that a run's conversations share: its deadline, its salt and its record."""

    def __init__(self, client: Client, workload: Workload, advance: Callable[[bool], None]) -> None:
        self.turns: list[SentTurn] = []
        self.refused_as_too_long = 0
        self.failures_in_a_row = 0
        self.began = time.perf_counter()
        # It is not drawn from the seed, so that a repeated benchmark starts cold too.
        self.salt = secrets.token_hex(16)
        self._client, self._workload, self._advance = client, workload, advance
        self._deadline = self.began + (workload.duration_s or math.inf)

    async def wait_until(self, due: float) -> bool:
        """Sleep until `due`, and return False if the run's time is up first."""
        # A loop's timers count whole milliseconds, and may fire early.
        while (left := min(due, self._deadline) - time.perf_counter()) > 0:
            await asyncio.sleep(max(left, 0.001))
        return time.perf_counter() < self._deadline

    async def send(self, number: int, due: float, body: dict[str, Any]) -> SentTurn | None:
        """Send a turn. Return None if it exceeds the server's context, which is not a failure."""
        workload = self._workload
        body = {"temperature": workload.temperature, "cache_salt": self.salt} | body
        body |= {"ignore_eos": True} if workload.ignore_eos else {}
        body |= workload.extra_body
        if body["cache_salt"] is None:  # Users set it to null for a server that refuses the field.
            del body["cache_salt"]
        exchange = await self._client.stream(workload.endpoint, body)
        self.failures_in_a_row = self.failures_in_a_row + 1 if exchange.error else 0
        if exchange.beyond_context:
            return None
        return self.record(SentTurn(number, exchange, due))

    def record(self, turn: SentTurn) -> SentTurn:
        self.turns.append(turn)
        self._advance(bool(turn.exchange.error))
        return turn
