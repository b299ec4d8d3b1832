"""Real workers without Ray: each on a thread of this process, over real sockets."""

import threading
import time
from contextlib import contextmanager

from protocol.config import EngineConfig, HandoffConfig, ReuseConfig, TransportConfig, WorkerConfig
from worker.worker import Worker

SECRET = "the tests' secret"


def worker_config(name, folder, backend="tcp", handoff=None, reuse=None, **engine):
    """`name` starts with the role, as in "decode-0"."""
    engine = {"device": "cpu", "dtype": "float32", "kv_cache_tokens": 2048, **engine}
    return WorkerConfig(
        id=name,
        role=name.split("-")[0],
        engine=EngineConfig(folder=folder, **engine),
        transport=TransportConfig(backend=backend),
        handoff=handoff or HandoffConfig(min_remote_tokens=0),
        reuse=reuse or ReuseConfig(fetch_timeout_s=600),
    )


@contextmanager
def running_workers(folder, prefill=1, decode=1, **settings):
    """Gives the Workers, prefill first, once every pair is proven."""
    names = [f"prefill-{i}" for i in range(prefill)] + [f"decode-{i}" for i in range(decode)]
    workers = [Worker(worker_config(name, folder, **settings), SECRET) for name in names]
    threads = [threading.Thread(target=worker.run, daemon=True) for worker in workers]

    def wait_until(condition):
        deadline = time.monotonic() + 300
        while not all(condition(worker.status()) for worker in workers):
            statuses = [worker.status() for worker in workers]
            assert all(status.state != "failed" for status in statuses), statuses
            assert time.monotonic() < deadline, statuses
            time.sleep(0.01)

    for thread in threads:
        thread.start()
    try:
        wait_until(lambda status: status.state == "ready")
        for worker in workers:
            worker.set_peers([other.status() for other in workers])
        peers = {"prefill": decode, "decode": prefill}
        wait_until(lambda status: sum(pair.healthy for pair in status.pairs) == peers[status.role])
        yield workers
    finally:
        for worker in workers:
            worker.stop()
        for thread in threads:
            thread.join(60)
