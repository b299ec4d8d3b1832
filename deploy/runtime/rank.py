"""The process of one rank. Its actor starts it, and passes it the controller's messages."""

import ctypes
import faulthandler
import logging
import os
import signal
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from deploy import download
from deploy.controller.budgets import DeviceInfo
from deploy.controller.bundle import hide, secrets_in
from deploy.logs import log_to_stderr
from deploy.runtime.messages import STARTING, Assignment, DesiredState, Node, RankStatus
from deploy.runtime.reports import write_report
from hardware.distributed.mesh import open_rendezvous
from hardware.platform import free_memory, gpu_count
from protocol.config import ParallelConfig
from protocol.errors import ConfigError, KvferryError
from protocol.status import WorkerStatus
from protocol.wire import PROTOCOL_VERSION
from router.version import version

if TYPE_CHECKING:
    from worker.worker import Worker

_PR_SET_PDEATHSIG = 1
_STOP_TIMEOUT_S = 3.0

log = logging.getLogger("deploy.runtime.rank")


class RankRunner:
    """Prepares and runs one rank's Worker, and applies the controller's desired state to it.

    `run` has the main thread and `apply` has another, so that the controller never waits long.
    """

    def __init__(self, assignment: Assignment, node: Node) -> None:
        self._assignment, self._config, self._node = assignment, assignment.config, node
        self._id = assignment.worker_id
        self._status = WorkerStatus(
            id=self._id, role=assignment.role, state="starting", detail=STARTING, pid=os.getpid()
        )
        self._device: DeviceInfo | None = None
        self._rendezvous = ""
        self._peers_digest = 0
        self._go: Future[DesiredState] = Future()
        self._worker: Worker | None = None
        self._ended = threading.Event()
        self._name_the_log()

    def run(self) -> None:
        try:
            self._worker = self._prepare()
        except KvferryError as error:
            fatal = isinstance(error, ConfigError)
            self._status = replace(self._status, state="failed", detail=str(error), fatal=fatal)
        else:
            signal.signal(signal.SIGTERM, self._terminated)
            self._worker.run()
        self._ended.set()

    def apply(self, desired: DesiredState) -> RankStatus:
        if desired.budget and not self._go.done():
            self._go.set_result(desired)
        if worker := self._worker:
            if desired.worker_id != self._id:
                self._id = desired.worker_id
                self._name_the_log()
                worker.switch_role(desired.role, desired.worker_id)
            elif desired.drain and worker.status().state == "ready":
                worker.drain()
            worker.evacuate(desired.evacuate, desired.evacuation_is_urgent)
            if desired.peers is not None:
                worker.set_peers(desired.peers)
                self._peers_digest = desired.peers_digest
            self._status = worker.status()
        if self._status.state == "failed":  # Users see the reason, so it must hold no secret.
            secrets = [self._assignment.secret, *secrets_in(os.environ)]
            self._status = replace(self._status, detail=hide(self._status.detail, secrets))
        return RankStatus(
            status=replace(self._status, protocol=PROTOCOL_VERSION),
            device=self._device,
            rendezvous=self._rendezvous,
            peers_digest=self._peers_digest,
        )

    def stop(self) -> None:
        """Let the worker release what a kill would leave behind."""
        if self._worker:
            self._worker.stop()
            self._ended.wait(_STOP_TIMEOUT_S)
        else:
            download.discard_own_partial_files()

    def _terminated(self, *_: object) -> None:
        if not self._worker or self._worker.status().state == "starting":
            os._exit(1)
        self._worker.drain()

    def _prepare(self) -> "Worker":
        """Download the weights, report the device's free memory, and wait for a memory budget.

        The rest of the worker is imported while the download runs.
        """
        assignment, config, node = self._assignment, self._config, self._node
        if assignment.version != version():
            log.warning("this is kvferry %s, and its controller %s", version(), assignment.version)
        pool = config.pool(assignment.role)
        folder = download.fetch_small_files(config)
        tokenizer = download.fetch_tokenizer(config) or folder
        from engine.models.loader import check_model, default_block_size

        folders = {"folder": str(folder), "tokenizer": str(tokenizer)}
        check_model(config.worker(self._id, assignment.role, node.host, **folders).engine)
        weights = ThreadPoolExecutor(1).submit(download.fetch_weights, config, folder)
        from worker.worker import Worker

        gpu, local_rank = None, assignment.local_rank
        if gpus := gpu_count(config.device):
            gpu = node.reserved_gpu if local_rank is None else local_rank % gpus
        # The download ends first, or a faster rank would wait for this one inside a collective.
        self._await_download(weights, folder)
        if pool.ranks > 1 and assignment.rank == 0:
            self._rendezvous = open_rendezvous(node.host)
        self._device = DeviceInfo(
            node=node.id,
            host=node.host,
            gpu=gpu,
            gpus=gpus,
            free_memory=free_memory(gpu),
            cores=node.cores,
        )
        desired = self._go.result()
        assert desired.budget
        parallel = ParallelConfig(
            tp=pool.tp, dp=pool.dp, rank=assignment.rank, rendezvous=desired.rendezvous
        )
        settings = config.worker(
            self._id,
            assignment.role,
            node.host,
            **folders,
            block_size=config.block_size or default_block_size(folder),
            gpu=gpu,
            memory_bytes=desired.budget.memory_bytes,
            cpu_threads=desired.budget.cpu_threads,
            parallel=replace(
                parallel, timeout_s=max(parallel.timeout_s, config.worker_stall_timeout_s)
            ),
        )
        return Worker(settings, assignment.secret)

    def _await_download(self, weights: Future[None], folder: Path) -> None:
        while not weights.done():
            size = download.downloaded_bytes(folder) / 1e6
            detail = f"downloading the weights ({size:,.0f} MB so far)"
            self._status = replace(self._status, detail=detail)
            time.sleep(0.2)
        self._status = replace(self._status, detail=STARTING)
        weights.result()

    def _name_the_log(self) -> None:
        several = self._config.pool(self._assignment.role).ranks > 1
        source = f"{self._id} rank {self._assignment.rank}" if several else self._id
        log_to_stderr(source, self._config.log_format)


def _answer(actor: Connection, rank: RankRunner, stacks: int) -> None:
    """Answer the actor until it hangs up, and then exit. An empty message asks for the stacks."""
    try:
        while True:
            if message := actor.recv_bytes():
                desired = msgspec.msgpack.decode(message, type=DesiredState)
                actor.send_bytes(write_report(rank.apply(desired), desired))
            else:
                faulthandler.dump_traceback(stacks)
                actor.send_bytes(b"")
    except (EOFError, OSError):
        rank.stop()
        os._exit(0)
    except Exception:
        log.exception("a desired state could not be applied")
        os._exit(1)


def main() -> None:
    actor, stacks = Connection(int(sys.argv[1])), int(sys.argv[2])
    if sys.platform == "linux":  # Even a frozen rank must end with its actor.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, stacks)  # The handler is in C, so it needs no GIL.
    try:
        assignment = msgspec.msgpack.decode(actor.recv_bytes(), type=Assignment)
    except msgspec.ValidationError as error:
        sys.exit(f"kvferry {version()} on this node cannot read the controller's settings: {error}")
    rank = RankRunner(assignment, msgspec.msgpack.decode(actor.recv_bytes(), type=Node))
    answering = threading.Thread(target=_answer, args=(actor, rank, stacks), daemon=True)
    answering.start()
    try:
        rank.run()
    except Exception:
        log.exception("the start failed")
        os._exit(1)  # An ordinary exit would wait for the download.
    answering.join()


if __name__ == "__main__":
    main()
