"""A real scheduler and cache, whose steps take modelled time and run on a modelled memory."""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from benchmarks.simulator.memory import Memory
from benchmarks.simulator.timing import Timing
from engine.core.kv_cache_manager import KVCacheManager
from engine.core.scheduler import EngineOutput, Scheduler
from engine.core.scheduler_output import ModelRunnerOutput
from engine.core.step_builder import ScheduledStep
from engine.sample.grammar import Grammars
from protocol.layout import PoolLayout
from protocol.status import ModelInfo

AGREEMENT_S = 1e-6  # Ranks that launch a step within this time take it together.


class Runner(NamedTuple):
    """What the roles and the connector ask of a `ModelRunner`."""

    layout: PoolLayout
    info: ModelInfo


@dataclass(slots=True, eq=False)
class Step:
    """A launched step. It is also the event that marks its own end."""

    engine: "Engine"
    scheduled: ScheduledStep
    admitted: list[tuple[str, list[int]]]
    tokens: list[int] | None = None
    waiters: list[Callable[[], None]] = field(default_factory=list)

    @property
    def event(self) -> "Step":
        return self

    def run(self) -> None:
        self.tokens = self.engine.memory.run(self.scheduled.plan, self.admitted)
        for waiter in self.waiters:
            waiter()


class Device:
    """One worker's GPUs. Its data-parallel ranks step together, at the pace of the slowest."""

    def __init__(self, timing: Timing, steps_in_flight: int) -> None:
        self.engines: list[Engine] = []
        self._timing, self._room = timing, steps_in_flight
        self._gathering: dict[Engine, Step] = {}
        self._free_at = 0.0
        self._loop = asyncio.get_running_loop()

    def has_room(self, engine: "Engine") -> bool:
        return self._room > 0 and engine not in self._gathering

    def launch(self, step: Step) -> None:
        if not self._gathering:
            self._loop.call_later(AGREEMENT_S, self._begin)
        self._gathering[step.engine] = step

    def _begin(self) -> None:
        steps, self._gathering = list(self._gathering.values()), {}
        seconds = max(self._timing.step(step.scheduled.plan) for step in steps)
        self._free_at = max(self._free_at, self._loop.time()) + seconds
        self._loop.call_at(self._free_at, self._end, steps)
        self._room -= 1
        if self._room:
            self._wake()

    def _end(self, steps: list[Step]) -> None:
        self._room += 1
        for step in steps:
            step.run()
        self._wake()

    def _wake(self) -> None:
        for engine in self.engines:
            if engine.newest_step or engine.scheduler.running or engine.scheduler.waiting:
                engine.wake()


class Engine:
    """Stands for the product's `Engine`, without drafts, grammars or logprobs."""

    card = ""
    wakers = ()

    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler,
        memory: Memory,
        device: Device,
        wake: Callable[[], None],
    ) -> None:
        self.runner, self.scheduler, self.memory, self.wake = runner, scheduler, memory, wake
        self.cache: KVCacheManager = scheduler.cache
        self.grammars = Grammars(None, runner.info)
        self.fingerprint = {"weights": "simulated"}
        self._device = device
        self._in_flight: deque[Step] = deque()
        device.engines.append(self)

    @property
    def newest_step(self) -> Step | None:
        return self._in_flight[-1] if self._in_flight else None

    def step(self, may_launch: Callable[[], bool]) -> EngineOutput:
        output = EngineOutput()
        while self._in_flight and (tokens := self._in_flight[0].tokens) is not None:
            done = self._in_flight.popleft().scheduled
            self.scheduler.update_from_output(done, ModelRunnerOutput(tokens), output)
            output.stepped = True
        if self._device.has_room(self) and may_launch():
            if scheduled := self.scheduler.schedule(output):
                admitted = [(each.cache_salt, [*each.tokens]) for each in scheduled.admitted]
                self._in_flight.append(step := Step(self, scheduled, admitted))
                self._device.launch(step)
                output.stepped = output.launched = True
            elif output.stepped or output.fetching or output.reloading or output.prefilled:
                self.wake()  # What the roles do about these may let the scheduler go on.
        return output
