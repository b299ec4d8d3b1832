"""Builds one rank of a worker, with its engine, transport and role, and runs it. Needs no Ray."""

import gc
import logging
import os
import queue
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from msgspec.msgpack import decode, encode
from msgspec.structs import asdict, replace

from engine.core.host_cache import HostCache
from engine.engine import Engine
from engine.runner.model_runner import ModelRunner
from engine.runner.startup import load_runner
from engine.tokenizer_files import tokenizer_file
from hardware.platform import defaults, detect, free_memory
from protocol.config import EngineConfig, Role, WorkerConfig
from protocol.errors import ConfigError, KvferryError
from protocol.group import reachable
from protocol.kv_transfer.rank_ops import RankReply
from protocol.status import WorkerStatus
from transport.channel import ZmqChannel
from transport.endpoint import Endpoint
from transport.host_tier import GIB, HostTier, check_host_has, host_layout
from transport.ranks.leader_pool import share_leader_pool
from transport.ranks.rank_group import RankGroup, RankInfo
from transport.ranks.transfer_worker import TransferWorker
from worker.follower_loop import FollowerLoop
from worker.loop import HOST_WAIT_S, WorkerLoop
from worker.metrics import serve_metrics

log = logging.getLogger(__name__)

STATUS_INTERVAL_S = 0.04
# A drained worker takes this long to finish its writes, and to tell its peers that it has.
PARTING_S = 0.5

RunnerLoader = Callable[[EngineConfig, Callable[[str], None], str, str], ModelRunner]
Loop = WorkerLoop | FollowerLoop


class Worker:
    """One rank of a worker. It builds the engine, transport and loop, and publishes a status.

    `run` occupies one thread. `status`, `set_peers`, `drain`, `evacuate`, `switch_role` and `stop`
    may be called from any thread, and never wait.
    """

    clock: Callable[[], float] = staticmethod(time.monotonic)

    def __init__(self, config: WorkerConfig, secret: str, load: RunnerLoader = load_runner) -> None:
        self._config = config
        self._secret = secret
        self._load = load
        parallel = config.engine.parallel
        self._status = WorkerStatus(
            id=config.id,
            role=config.role,
            state="starting",
            pid=os.getpid(),
            pids=[os.getpid()],
            node=config.host,
            tp=parallel.tp,
            dp=parallel.dp,
            dp_rank=parallel.dp_rank,
        )
        self._draining: str | None = None  # This is the worker id that was told to drain.
        self._evacuating = self._evacuation_is_urgent = False
        self._new_peers: queue.SimpleQueue[list[WorkerStatus]] = queue.SimpleQueue()
        self._stopping = threading.Event()
        self._limits: dict[Role, dict[str, int]] = {}

    def status(self) -> WorkerStatus:
        """Return this rank's status. `protocol.group.combine` merges those of a worker's ranks."""
        status = self._status
        if status.state == "ready" and status.id == self._draining:
            return replace(status, state="draining")
        return status

    def set_peers(self, workers: list[WorkerStatus]) -> None:
        """Set the peers, draining ones included. One left out with a transfer open gets fenced."""
        self._new_peers.put(workers)

    def drain(self) -> None:
        """Tell routers to place nothing new here. What they have sent is still served."""
        self._draining = self._status.id

    def evacuate(self, enabled: bool, urgent: bool = False) -> None:
        """While it drains, have others take over its cache: after its requests, unless `urgent`."""
        self._evacuating, self._evacuation_is_urgent = enabled, urgent

    def switch_role(self, role: Role, new_id: str) -> None:
        """End all requests and pairs, and go on in another role with the same weights and pool.

        It shows as draining under its old identity until no write of its pairs can land.
        """
        if new_id != self._config.id:
            self.drain()
            self.evacuate(False)
            self._config = replace(self._config, id=new_id, role=role)

    def stop(self) -> None:
        self._stopping.set()

    def run(self) -> None:
        with ExitStack() as stack:
            try:
                loop = self.build(stack)
                gc.freeze()  # A full collection of torch's objects would stall a step by 30 ms.
                self._serve(loop)
            except Exception as error:
                explained = isinstance(error, KvferryError)
                if not explained:
                    log.exception("%s crashed", self._config.id)
                self._status = replace(
                    self._status,
                    state="failed",
                    detail=str(error) if explained else f"{type(error).__name__}: {error}",
                    fatal=isinstance(error, ConfigError),
                )

    def build(self, stack: ExitStack) -> Loop:
        """Load the model and build this rank's loop. Whatever must be closed goes on `stack`."""
        config, parallel = self._config, self._config.engine.parallel
        self._limits = _limits_by_role(config)
        both = self._limits.values()
        most = {name: max(each[name] for each in both) for limits in both for name in limits}
        prefill_only = config.role == "prefill" and config.may_draft_later is not True
        engine_config = replace(config.engine, prefill_only=prefill_only, **most)
        runner = self._load(engine_config, self._report_stage, config.host, self._secret)
        stack.callback(runner.pool.close)
        stack.callback(runner.close)
        host_tier = None
        if config.reuse.kv_offloading_size:
            self._report_stage("reserving host memory")
            host_tier = _reserve_host_tier(config, runner)
        self._report_stage("registering memory")
        tier_memory = host_tier.memory if host_tier and config.reuse.kv_fetch else None
        endpoint = Endpoint(runner.pool, config.transport, config.host, self._secret, tier_memory)
        stack.callback(endpoint.close)
        channel = ZmqChannel(config.host, self._secret, RankReply)
        stack.callback(channel.close)
        transfer_worker = TransferWorker(runner.pool, runner.layout, endpoint, parallel.tp_rank)
        own = RankInfo(parallel.rank, channel.address, endpoint.describe())
        everyone = [decode(member, type=RankInfo) for member in runner.ranks.exchange(encode(own))]
        followers_copy, transfer_worker.leader_pool = share_leader_pool(
            runner.pool, runner.layout, parallel, runner.ranks.exchange
        )
        transfer_worker.host_tier = host_tier
        self._status = replace(self._status, device=runner.device_name)
        if parallel.tp_rank:
            self._status = replace(self._status, state="ready", detail="")
            return FollowerLoop(runner, transfer_worker, channel, parallel.tp_rank)
        members = everyone[parallel.rank : parallel.rank + parallel.tp]
        rank_group = RankGroup(transfer_worker, channel, members, config.handoff, followers_copy)
        return self._lead(stack, runner, rank_group, channel)

    def _lead(
        self, stack: ExitStack, runner: ModelRunner, rank_group: RankGroup, channel: ZmqChannel
    ) -> WorkerLoop:
        """Build the engine and the loop of a rank that has a scheduler."""
        config = self._config
        tokenizer = tokenizer_file(Path(config.engine.tokenizer_folder))
        relay = rank_group.relay if len(rank_group) > 1 else None
        engine = Engine(runner, config.engine.enable_prefix_caching, tokenizer, relay)
        if host_tier := rank_group.transfer_worker.host_tier:
            engine.cache.host = HostCache(host_tier.layout, engine.cache.prefixes)
        loop = WorkerLoop(config, engine, rank_group, channel, self.clock)
        metrics = serve_metrics(config.host, self.status, rank_group.stats)
        self._status = replace(
            self._status,
            state="ready",
            detail="",
            address=loop.channel.address,
            metrics_url=stack.enter_context(metrics),
            model=runner.info,
            card=engine.card,
            kernels=runner.kernels,
            max_num_seqs=runner.max_num_seqs,
            max_num_batched_tokens=runner.max_num_batched_tokens,
            kv_cache_tokens=runner.layout.tokens,
            kv_offloading_tokens=host_tier.layout.tokens if host_tier else 0,
            prefix_caching=config.engine.enable_prefix_caching,
            min_remote_tokens=config.handoff.min_remote_tokens,
            min_fetch_tokens=config.reuse.min_fetch_tokens if config.reuse.kv_fetch else None,
            continues_choices=True,
            same_rail=config.handoff.same_rail,
            pages=engine.cache.counts(),
        )
        self._keep_limits(config.role, engine)
        return loop

    def _keep_limits(self, role: Role, engine: Engine) -> None:
        if limits := self._limits.get(role):
            engine.scheduler.limit(**limits)
            self._status = replace(self._status, **limits)

    def refresh(self, loop: Loop) -> None:
        """Apply new peers or a new role, and publish a new status. Call it on the loop's thread."""
        config = self._config
        if isinstance(loop, FollowerLoop):  # A follower does the same work in either role.
            self._new_peers = queue.SimpleQueue()
            self._status = replace(self._status, id=config.id, role=config.role, turns=loop.turns)
            return
        if config.id != self._status.id and loop.switch(config):
            log.info("%s goes on as %s", self._status.id, config.id)
            self._keep_limits(config.role, loop.engine)
            self._status = replace(self._status, id=config.id, role=config.role, pairs=[])
        while not self._new_peers.empty():
            peers = reachable(self._status, self._new_peers.get(), config.handoff.same_rail)
            loop.connector.set_peers(peers, self._status.role, self.clock())
        draining = self.status().state == "draining"
        loop.connector.adopter.accepting = not draining
        evacuating, urgent = draining and self._evacuating, self._evacuation_is_urgent
        loop.connector.evacuator.enable(evacuating, urgent, self.clock())
        scheduler, pairs = loop.engine.scheduler, loop.connector.pairs()
        loop.counters.refused_frames = loop.channel.refused_frames
        transports = {pair.transport for pair in pairs if pair.healthy and pair.transport}
        self._status = replace(
            self._status,
            transport=",".join(sorted(transports)) or None,
            pairs=pairs,
            evacuating=loop.connector.evacuator.active,
            turns=loop.turns,
            running=len(scheduler.running) + len(scheduler.receiving),
            waiting=len(scheduler.waiting),
            pages=loop.engine.cache.counts(),
            **asdict(loop.counters),
        )

    def _serve(self, loop: Loop) -> None:
        wait_s = refresh_at = 0.0
        while not self._stopping.is_set():
            wait_s = 0.0 if loop.run_once(wait_s) else loop.pause()
            if wait_s or self.clock() >= refresh_at:
                self.refresh(loop)
                refresh_at = self.clock() + STATUS_INTERVAL_S
        gone_at = self.clock() + PARTING_S
        while self.status().state == "draining" and self.clock() < gone_at:
            loop.part(HOST_WAIT_S)

    def _report_stage(self, stage: str) -> None:
        self._status = replace(self._status, detail=stage)


def _reserve_host_tier(config: WorkerConfig, runner: ModelRunner) -> HostTier:
    """Take this rank's share. Every rank must call it, and none allocates until all have looked."""
    nbytes = int(config.reuse.kv_offloading_size * GIB) // config.engine.parallel.size
    free = free_memory(None)
    ranks_here = runner.ranks.exchange(config.host.encode()).count(config.host.encode())
    check_host_has(ranks_here * nbytes, free)
    layout = host_layout(runner.layout.kv_groups, nbytes)
    if layout.tokens <= runner.layout.tokens and not config.engine.parallel.rank:
        log.warning(
            "--kv-offloading-size holds %d tokens, which adds nothing to a pool of %d. "
            "It keeps a copy of the pool's prefixes too, so make it larger than the pool",
            layout.tokens,
            runner.layout.tokens,
        )
    return HostTier(runner.pool, runner.layout, layout)


def _limits_by_role(config: WorkerConfig) -> dict[Role, dict[str, int]]:
    """Return each role's batch limits, with the platform's defaults filled in."""
    if not config.limits_by_role:
        return {}
    table = defaults(detect(config.engine.device, config.engine.gpu))
    return {
        role: {name: value or table[name].value for name, value in asdict(limits).items()}
        for role, limits in config.limits_by_role.items()
    }
