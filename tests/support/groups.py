"""Workers of several ranks without Ray: a process for each rank, forked with its imports done."""

import contextlib
import multiprocessing
import threading

from msgspec.structs import replace

from hardware.distributed.mesh import open_rendezvous
from protocol.config import ParallelConfig
from protocol.group import combine, unproven
from tests.support.serving import PATIENCE_S, wait_for
from tests.support.workers import SECRET, worker_config
from worker.worker import Worker

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload([__name__])


class VisibleWorker(Worker):
    def build(self, stack):
        self.loop = super().build(stack)
        return self.loop


def _run_rank(pipe, opens):
    if opens:
        pipe.send(open_rendezvous("127.0.0.1"))
    worker = VisibleWorker(pipe.recv(), SECRET)
    threading.Thread(target=worker.run, daemon=True).start()
    with contextlib.suppress(EOFError):
        while True:
            function, arguments = pipe.recv()
            pipe.send(function(worker, *arguments))


class Rank:
    def __init__(self, opens):
        self.pipe, theirs = FORKS.Pipe()
        self.process = FORKS.Process(target=_run_rank, args=(theirs, opens), daemon=True)
        self.process.start()
        theirs.close()
        self._lock = threading.Lock()

    def call(self, function, *arguments):
        """Runs `function(worker, *arguments)` in its process, beside the worker's thread."""
        with self._lock:
            self.pipe.send((function, arguments))
            assert self.pipe.poll(PATIENCE_S)
            return self.pipe.recv()

    def status(self):
        return self.call(Worker.status)


class Group:
    """Stands for a Worker, as the controller does for the processes of one."""

    def __init__(self, config, tp=1, dp=1):
        self.ranks = [Rank(opens=rank == 0 and tp * dp > 1) for rank in range(tp * dp)]
        rendezvous = self.ranks[0].pipe.recv() if tp * dp > 1 else ""
        for index, rank in enumerate(self.ranks):
            parallel = ParallelConfig(tp=tp, dp=dp, rank=index, rendezvous=rendezvous)
            rank.pipe.send(replace(config, engine=replace(config.engine, parallel=parallel)))

    def call(self, function, *arguments):
        return [rank.call(function, *arguments) for rank in self.ranks]

    def status(self):
        return combine(self.call(Worker.status))

    def close(self):
        for rank in self.ranks:
            rank.process.kill()
        for rank in self.ranks:
            rank.process.join()
            rank.pipe.close()


def pair_up(groups, same_rail=False):
    def statuses():
        found = [group.status() for group in groups]
        for status in found:
            assert status.state != "failed", status.detail
            assert not any(pair.refused for pair in status.pairs), status.pairs
        return found

    wait_for(lambda: all(status.state == "ready" for status in statuses()), "every rank")
    ready = statuses()
    for group in groups:
        group.call(Worker.set_peers, ready)
    wait_for(lambda: not unproven(statuses(), same_rail), "every pair")


@contextlib.contextmanager
def running_groups(folder, prefill, decode, **settings):
    """Gives both workers once they are paired. Each one's size is (tp, dp)."""
    settings = {"backend": "shm", "cpu_threads": 1, "memory_bytes": 4 << 30, **settings}
    with contextlib.ExitStack() as stack:
        groups = []
        for name, size in (("prefill-0", prefill), ("decode-0", decode)):
            config = worker_config(name, folder, **settings)
            groups.append(stack.enter_context(contextlib.closing(Group(config, *size))))
        pair_up(groups, config.handoff.same_rail)
        yield groups
