"""Two pools as queues, second by second. The policy sees only the counters that workers publish."""

import heapq
import itertools
import math
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from deploy.controller.autoscaler import measure
from deploy.controller.autoscaler_policy import History, decide
from protocol.cluster import ROLES
from protocol.status import WorkerStatus

WINDOW_S = 30
PROMPT_TOKENS_PER_S = 20_000
STEP_S, STEP_S_PER_SEQUENCE = 0.008, 0.0003
MAX_SEQUENCES = 128
START_S, SWITCH_S = 120, 10


class Mix(NamedTuple):
    requests_per_s: float
    prompt: int
    answer: int


class Change(NamedTuple):
    at: int
    sizes: dict
    switched: int
    started: int


class Minute(NamedTuple):
    at: int
    ttft_s: float
    tpot_s: float
    sizes: dict


@dataclass
class Machine:
    id: str
    ready_at: int
    counters: Counter = field(default_factory=Counter)


def fewest_workers(mix, tpot_s):
    """The smallest pools that could serve `mix` at all, if arrivals were perfectly even."""
    batch = min(MAX_SEQUENCES, (tpot_s - STEP_S) / STEP_S_PER_SEQUENCE)
    step_s = STEP_S + STEP_S_PER_SEQUENCE * batch
    return {
        "prefill": math.ceil(mix.requests_per_s * mix.prompt / PROMPT_TOKENS_PER_S),
        "decode": math.ceil(mix.requests_per_s * mix.answer * step_s / batch),
    }


class Simulation:
    def __init__(self, goals, sizes, seed=0, capacity=math.inf):
        """Of the workers that are asked for, Ray starts no more than `capacity`."""
        self.goals, self.capacity, self.now = goals, capacity, 0
        self.changes, self.minutes = [], []
        self._ids = map(str, itertools.count())
        self._random = np.random.default_rng(seed)
        self.pools = {r: [Machine(next(self._ids), 0) for _ in range(sizes[r])] for r in ROLES}
        self._waiting = deque()  # of [requests, arrival, mix]
        self._answering = []  # a heap of (the step that ends them, requests)
        self._sequences = self._steps = 0.0
        self._totals, self._memory = Counter(), History()
        self._before = self._statuses()

    @property
    def sizes(self):
        return {role: len(pool) for role, pool in self.pools.items()}

    def run(self, seconds, mix, scaling=True):
        """`mix` may be a function of the time."""
        for _ in range(seconds):
            self._tick(mix(self.now) if callable(mix) else mix)
            self.now += 1
            if self.now % 60 == 0:
                self._close_minute()
            if self.now % WINDOW_S == 0 and scaling:
                after = self._statuses()
                window = measure(self._before, after, WINDOW_S)
                wanted, self._memory = decide(self.goals, self.sizes, window, self._memory)
                if wanted != self.sizes:
                    self._resize(wanted)
                self._before = self._statuses()
        return self

    def _ready(self, role):
        return [machine for machine in self.pools[role] if machine.ready_at <= self.now]

    def _tick(self, mix):
        prefills, decodes = self._ready("prefill"), self._ready("decode")
        if arrivals := self._random.poisson(mix.requests_per_s):
            self._waiting.append([arrivals, self.now, mix])
        budget = capacity = len(prefills) * PROMPT_TOKENS_PER_S
        begun = waited = 0.0
        while self._waiting:
            requests, arrival, kind = head = self._waiting[0]
            room = len(decodes) * MAX_SEQUENCES - self._sequences
            if (taken := min(requests, room, budget / kind.prompt)) < 1e-9:
                break
            head[0] -= taken
            if head[0] < 1e-9:
                self._waiting.popleft()
            budget -= taken * kind.prompt
            begun += taken
            waited += taken * (self.now - arrival)
            self._sequences += taken
            length = kind.answer * self._random.uniform(0.5, 1.5)
            heapq.heappush(self._answering, (self._steps + length, taken))
        busy = 1 - budget / capacity
        # Sakasegawa's approximation of the wait that uneven arrivals cause within a second.
        load, servers = min(busy, 0.95), len(prefills)
        queueing = load ** (math.sqrt(2 * servers + 2) - 1) / (2 * servers * (1 - load))
        waited += busy * servers * (1 + queueing)
        self._count(prefills, busy_s=busy * servers, prompt_tokens_computed=capacity - budget)
        step_s = STEP_S + STEP_S_PER_SEQUENCE * self._sequences / len(decodes)
        self._count(
            decodes,
            first_tokens=begun,
            first_token_s=waited,
            busy_s=min(self._sequences, len(decodes)),
            sequence_s=self._sequences,
            tokens_generated=self._sequences / step_s,
        )
        self._steps += 1 / step_s
        while self._answering and self._answering[0][0] <= self._steps:
            self._sequences -= heapq.heappop(self._answering)[1]

    def _count(self, machines, **amounts):
        """Every ready worker does the same, so one of them counts for the pool."""
        self._totals.update(amounts)
        machines[0].counters.update(amounts)

    def _close_minute(self):
        totals, self._totals = self._totals, Counter()
        ttft_s = totals["first_token_s"] / max(1, totals["first_tokens"])
        tpot_s = totals["sequence_s"] / max(1, totals["tokens_generated"])
        self.minutes.append(Minute(self.now, ttft_s, tpot_s, self.sizes))

    def _statuses(self):
        return [
            WorkerStatus(
                id=machine.id,
                role=role,
                state="ready" if machine.ready_at <= self.now else "starting",
                pid=int(machine.ready_at < math.inf),
                max_num_seqs=MAX_SEQUENCES,
                **machine.counters,
            )
            for role, pool in self.pools.items()
            for machine in pool
        ]

    def _resize(self, wanted):
        freed = [
            pool.pop() for role, pool in self.pools.items() for _ in range(len(pool) - wanted[role])
        ]
        switched = started = 0
        for role, pool in self.pools.items():
            while len(pool) < wanted[role]:
                if freed and freed.pop().ready_at <= self.now:
                    switched, delay = switched + 1, SWITCH_S
                else:
                    started, delay = started + 1, math.inf
                pool.append(Machine(next(self._ids), self.now + delay))
        machines = [machine for pool in self.pools.values() for machine in pool]
        unplaced = [machine for machine in machines if machine.ready_at == math.inf]
        for machine in unplaced[
            : min(len(unplaced), self.capacity - len(machines) + len(unplaced))
        ]:
            machine.ready_at = self.now + START_S
        for pool in self.pools.values():
            pool.sort(key=lambda machine: machine.ready_at)
        self.changes.append(Change(self.now, wanted, switched, started))
