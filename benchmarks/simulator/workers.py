"""Simulated workers: the product's own, around a modelled engine, transport and channel."""

import asyncio
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from benchmarks.simulator.clock import now
from benchmarks.simulator.engine import Device, Engine, Runner
from benchmarks.simulator.memory import VOCAB_SIZE, CheckedMemory, Memory
from benchmarks.simulator.network import Channel, Network
from benchmarks.simulator.rank_ops import Fabric, RankOps
from engine.core.host_cache import HostCache
from engine.core.kv_cache_manager import KVCacheManager
from engine.core.scheduler import Scheduler
from protocol.config import (
    EngineConfig,
    HandoffConfig,
    ParallelConfig,
    ReuseConfig,
    Role,
    WorkerConfig,
)
from protocol.group import combine
from protocol.layout import KVCacheGroup, PoolLayout, layout_for_tokens, prefix_block, prefix_rule
from protocol.status import ModelInfo, WorkerStatus
from worker.loop import WorkerLoop
from worker.worker import Worker

NEVER_S = 1e9
# Where nothing goes wrong, time-outs and repeats would only slow the simulation down.
PATIENT = HandoffConfig(peer_timeout_s=NEVER_S, repeat_s=NEVER_S, proof_interval_s=NEVER_S)


@dataclass(frozen=True)
class RankConfig:
    """One scheduler's settings. The limits are those that a GPU gets by default."""

    kv_groups: tuple[KVCacheGroup, ...]
    kv_cache_tokens: int
    max_num_seqs: int = 256
    max_num_batched_tokens: int = 8192
    min_remote_tokens: int | None = None
    kv_offloading_tokens: int = 0
    handoff: HandoffConfig = PATIENT
    reuse: ReuseConfig = ReuseConfig()  # noqa: RUF009
    steps_in_flight: int = 1  # The host's time is not modelled, so overlap gains nothing here.
    checked: bool = False  # If so, pages have contents, and every read checks them.
    idle_turn_s: float = 1.0  # A loop that nothing wakes turns this often.

    @property
    def layout(self) -> PoolLayout:
        return layout_for_tokens(
            self.kv_groups, self.kv_cache_tokens, self.max_num_seqs, self.max_num_batched_tokens
        )

    @property
    def model(self) -> ModelInfo:
        return ModelInfo(
            max_model_len=self.kv_cache_tokens,
            vocab_size=VOCAB_SIZE,
            eos_token_ids=(),
            prefix_block=prefix_block(self.kv_groups),
            prefix_rule=prefix_rule(self.kv_groups),
        )


class Rank(Worker):
    """One scheduler, whose loop turns whenever something wakes it."""

    clock = staticmethod(now)

    def __init__(self, config: WorkerConfig, process: "Process") -> None:
        super().__init__(config, secret="")
        self._process, self._woken = process, False
        self._call_soon = asyncio.get_running_loop().call_soon
        settings, address = process.settings, f"{config.id}.{config.engine.parallel.rank}"
        layout, memory_kind = settings.layout, CheckedMemory if settings.checked else Memory
        memory, host, cache = memory_kind(layout), None, KVCacheManager(layout)
        if settings.kv_offloading_tokens:
            host_layout = layout_for_tokens(layout.kv_groups, settings.kv_offloading_tokens, 0, 0)
            host, cache.host = memory_kind(host_layout), HostCache(host_layout, cache.prefixes)
        scheduler = Scheduler(cache, settings.max_num_seqs, settings.max_num_batched_tokens)
        runner = Runner(layout, settings.model)
        self.ops = RankOps(address, process.fabric, process, self.wake, layout, memory, host)
        self.channel = Channel(process.network, address, self.wake)
        engine = Engine(runner, scheduler, memory, process.device, self.wake)
        stand_ins: tuple[Any, Any, Any] = engine, self.ops, self.channel
        self.loop = WorkerLoop(config, *stand_ins, now)
        self._status = replace(
            self._status,
            state="ready",
            address=address,
            model=runner.info,
            max_num_seqs=settings.max_num_seqs,
            max_num_batched_tokens=settings.max_num_batched_tokens,
            kv_cache_tokens=settings.kv_cache_tokens,
            kv_offloading_tokens=settings.kv_offloading_tokens,
            min_remote_tokens=settings.min_remote_tokens,
            min_fetch_tokens=config.reuse.min_fetch_tokens if config.reuse.kv_fetch else None,
        )

    def wake(self) -> None:
        if not self._woken:
            self._woken = True
            self._call_soon(self._turn)

    def _turn(self) -> None:
        self._woken = False
        if self._process.runs:
            (self.loop.part if self._process.parting else self.loop.run_once)(0.0)


class Process:
    """A worker's ranks, which live, pause and die together."""

    def __init__(
        self, id: str, role: Role, dp: int, settings: RankConfig, network: Network, fabric: Fabric
    ) -> None:
        self.alive = True
        self.paused_until = 0.0
        self.parting = False  # It has drained, and is about to exit.
        self.settings, self.network, self.fabric = settings, network, fabric
        self.device = Device(fabric.timing, settings.steps_in_flight)
        handoff = replace(
            settings.handoff,
            min_remote_tokens=settings.min_remote_tokens,
            checksums=settings.checked,
        )
        self.ranks = []
        for rank in range(dp):
            engine = EngineConfig(folder="", parallel=ParallelConfig(dp=dp, rank=rank))
            config = WorkerConfig(
                id=id, role=role, engine=engine, handoff=handoff, reuse=settings.reuse
            )
            self.ranks.append(Rank(config, self))
        self._keep_turning()

    @property
    def runs(self) -> bool:
        return self.alive and now() >= self.paused_until

    def status(self) -> WorkerStatus:
        """Have it apply what the controller has said, if it can, and return its last report."""
        for rank in self.ranks if self.runs and not self.parting else ():
            rank.refresh(rank.loop)
        return combine([rank.status() for rank in self.ranks])

    def kill(self) -> None:
        self.alive = False
        for rank in self.ranks:
            rank.channel.close()

    def _keep_turning(self) -> None:
        for rank in self.ranks:
            rank.wake()
        if self.alive:
            asyncio.get_running_loop().call_later(self.settings.idle_turn_s, self._keep_turning)
