"""One seed's run: a small cluster of random shape serves random conversations under faults.

It raises a Violation if a step reads a wrong row, an answer is wrong, a request is lost, or a page
is still held at the end.
"""

import asyncio
import random
import zlib
from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import get_args

from benchmarks.simulator import clock
from benchmarks.simulator.cluster import Cluster, ClusterShape
from benchmarks.simulator.faults import Fault, Faults, Violation
from benchmarks.simulator.memory import next_token, salt_stamp, stamp
from benchmarks.simulator.rank_ops import Backend
from benchmarks.simulator.workers import Process, RankConfig
from engine.core.sequence import sampling_key
from protocol.cluster import PolicyName
from protocol.config import HandoffConfig, ReuseConfig, Role
from protocol.layout import KVCacheGroup
from router.errors import ApiError

CLIENTS, CONVERSATIONS_EACH = 8, 3
LONGEST = 112  # A conversation has at most this many tokens.
LOST_AFTER_S = 600.0
LONGEST_DELAY_S = 3.0
CHANCES: dict[Fault, float] = {
    "lost message": 0.01,
    "late message": 0.01,
    "repeated message": 0.02,
    "late peers": 0.3,
    "stalled write": 0.01,
    "late write": 0.005,
    "lost write": 0.003,
    "damaged write": 0.003,
    "damaged host page": 0.05,
}
EVENTS = ("death", "pause", "pause", "drain", "switch")
COUNTERS = ["handoffs", "fetches", "reloads", "adopted_tokens", "preemptions"]
COUNTERS += ["handoff_failures", "fetch_failures", "reload_failures"]
HANDOFF = HandoffConfig(
    repeat_s=0.05, peer_timeout_s=0.8, drain_timeout_s=0.4, proof_interval_s=1.0
)

_group = partial(KVCacheGroup, heads=1, layers=1, parts=1, row_bytes=4, rows_per_page=8)
# These are shaped like Llama, Mistral, a mix of the two, and DeepSeek-V4 with its MTP module.
MODELS = (
    (_group(name="full"),),
    (_group(name="window", keep_tokens=19),),
    (_group(name="full"), _group(name="window", keep_tokens=11)),
    (
        _group(name="compressed", rows_per_page=2, tokens_per_row=4),
        _group(name="raw", rows_per_page=4, keep_tokens=0, slide_tokens=4),
        _group(name="drafting", rows_per_page=4, keep_tokens=3, looks_ahead=True),
    ),
)


@dataclass
class Report:
    """What happened in a run. Two runs with the same digest gave each token at the same time."""

    counts: Counter[str]
    digest: int = 0


def run(seed: int, requests: int) -> Report:
    async def main() -> Report:
        episode = _Episode(seed, requests)
        return await episode.cluster.serve(episode.run())

    return clock.run(main())


def _random_shape(dice: random.Random) -> ClusterShape:
    pick = dice.choice
    rank = RankConfig(
        kv_groups=pick(MODELS),
        kv_cache_tokens=pick((160, 320, 960)),
        max_num_seqs=pick((4, 8)),
        max_num_batched_tokens=pick((24, 128)),
        min_remote_tokens=pick((0, None)),
        kv_offloading_tokens=pick((0, 640, 4096)),
        handoff=HANDOFF,
        reuse=ReuseConfig(min_fetch_tokens=8, fetch_timeout_s=0.3),
        steps_in_flight=pick((1, 2)),
        checked=True,
        idle_turn_s=0.05,
    )
    return ClusterShape(
        rank,
        prefill=pick((0, 1, 1, 2)),
        decode=pick((2, 2, 3)),
        dp=pick((1, 1, 1, 2)),
        policy=pick(get_args(PolicyName)),
        backend=pick(get_args(Backend)),
        drain_grace_s=pick((0.2, 3.0)),
        membership_interval_s=0.2,
    )


class _Episode:
    """The clients of one run, and an operator who kills, pauses and drains its workers."""

    def __init__(self, seed: int, requests: int) -> None:
        self._dice = dice = random.Random(seed)
        self._faults = Faults(seed, CHANCES, LONGEST_DELAY_S)
        self.cluster = Cluster(_random_shape(dice), self._faults)
        self._report = Report(self._faults.counts)
        self._unsent = requests
        self._system_prompts = [list(dice.randbytes(length)) for length in (0, 17, 32)]

    async def run(self) -> Report:
        cluster = self.cluster
        slots = [self._trouble(worker) for worker in cluster.workers]
        await asyncio.gather(*slots, *(self._converse() for _ in range(CLIENTS)))
        self._faults.chances.clear()
        await asyncio.sleep(3 * LONGEST_DELAY_S)
        self._check_for_leaks()
        self._report.counts.update({name: cluster.total(name) for name in COUNTERS})
        return self._report

    async def _converse(self) -> None:
        dice = self._dice
        histories: list[list[int]] = [[] for _ in range(CONVERSATIONS_EACH)]
        while self._unsent:
            self._unsent -= 1
            history = dice.choice(histories)
            max_tokens = dice.randint(20, 40) if dice.random() < 0.03 else dice.randint(1, 4)
            question = list(dice.randbytes(dice.randint(1, 20)))
            if not history or len(history) + len(question) + max_tokens > LONGEST:
                history[:] = dice.choice(self._system_prompts)
            history += question
            # Now and then another tenant sends the very same tokens.
            answer = await self._ask(history, max_tokens, "b" if dice.random() < 0.05 else "a")
            history += answer if dice.random() < 0.7 else []

    async def _ask(self, prompt: list[int], max_tokens: int, salt: str) -> list[int]:
        dice, counts = self._dice, self._report.counts
        choices = 3 if dice.random() < 0.05 else 1
        patience_s = dice.uniform(0, 0.1) if dice.random() < 0.05 else LOST_AFTER_S
        outcome, generation = self.cluster.submit(prompt, max_tokens, salt, choices)
        await asyncio.wait([outcome.ended], timeout=patience_s)
        counts["requests"] += 1
        if outcome.ended.done():
            if isinstance(error := outcome.ended.exception(), ApiError):
                raise Violation(f"a request was lost: {error}")
        elif patience_s == LOST_AFTER_S:
            raise Violation(f"a request was lost: it had no answer for {LOST_AFTER_S:g} s")
        else:
            self.cluster.dispatcher.cancel(generation)
            counts["cancelled"] += 1
        for choice, answer in enumerate(generation.emitted):
            length = max_tokens if outcome.ended.done() else len(answer)
            if answer != _right_answer(prompt, salt, choice, length):
                raise Violation("an answer was wrong")
        seen = repr((generation.emitted, outcome.cached_tokens, clock.now()))
        self._report.digest = zlib.crc32(seen.encode(), self._report.digest)
        return generation.emitted[0]

    async def _trouble(self, worker: Process) -> None:
        """Keep one slot filled, and do something to its worker every few seconds."""
        dice, cluster = self._dice, self.cluster
        role = worker.status().role
        next_at = clock.now() + dice.expovariate(1 / 6)
        while self._unsent or not worker.alive:
            await asyncio.sleep(0.2)
            if not worker.alive:
                await asyncio.sleep(dice.random())
                worker = cluster.start(role)
            elif clock.now() >= next_at:
                await self._disturb(worker, role)
                next_at = clock.now() + dice.expovariate(1 / 6)

    async def _disturb(self, worker: Process, role: Role) -> None:
        event = self._dice.choice(EVENTS)
        self._report.counts[event] += 1
        if event == "death":
            worker.kill()
        elif event == "pause":
            worker.paused_until = clock.now() + self._dice.uniform(0, LONGEST_DELAY_S)
        elif event == "drain":
            await self.cluster.drain(worker)
        elif await self.cluster.drain(worker, "decode" if role == "prefill" else "prefill"):
            await asyncio.sleep(1)
            await self.cluster.drain(worker, role)

    def _check_for_leaks(self) -> None:
        for worker in self.cluster.workers:
            for rank in worker.ranks:
                tiers, status = rank.loop.engine.cache.tiers, rank.status()
                if held := sum(pool.counts().held for tier in tiers for pool in tier.pools):
                    raise Violation(f"{held} pages of {status.id} leaked")
                if status.running or status.waiting:
                    raise Violation(f"a sequence of {status.id} leaked")


def _right_answer(prompt: list[int], salt: str, choice: int, length: int) -> list[int]:
    stamps, key, answer = stamp(salt_stamp(salt), prompt), sampling_key(0, choice), []
    for _ in range(length):
        answer.append(next_token(stamps, key))
        stamp(stamps, answer[-1:])
    return answer
