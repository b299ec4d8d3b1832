"""The engines of a worker's ranks, as threads of this process that meet over real sockets."""

import queue
import select
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from engine.engine import Engine
from engine.runner.startup import load_runner
from engine.runner.tp_follower import TPFollower
from hardware.distributed.mesh import open_rendezvous
from protocol.config import EngineConfig, ParallelConfig
from protocol.errors import RankError

HOST, SECRET = "127.0.0.1", "a secret for tests"
SMALL = {"device": "cpu", "dtype": "float32", "kv_cache_tokens": 2048, "max_num_seqs": 8}


def places(tp, dp, **settings):
    rendezvous = open_rendezvous(HOST) if tp * dp > 1 else ""
    return [
        ParallelConfig(tp=tp, dp=dp, rank=rank, rendezvous=rendezvous, **settings)
        for rank in range(tp * dp)
    ]


def together(function, items):
    """Each on a thread. One rank's fault makes the others raise RankError, so it comes first."""
    with ThreadPoolExecutor(len(items)) as pool:
        futures = [pool.submit(function, item) for item in items]
    errors = [error for future in futures if (error := future.exception())]
    if errors:
        raise min(errors, key=lambda error: isinstance(error, RankError))
    return [future.result() for future in futures]


class Group:
    """`each` gives a rank settings of its own."""

    def __init__(
        self, folder, tp=1, dp=1, each=lambda rank: {}, load=load_runner, timeout_s=120, **settings
    ):
        def build(parallel):
            own = (
                {"folder": str(folder), "parallel": parallel}
                | SMALL
                | settings
                | each(parallel.rank)
            )
            return load(EngineConfig(**own), host=HOST, secret=SECRET)

        self._tp = tp
        self.runners = together(build, places(tp, dp, timeout_s=timeout_s))
        self._frames = [queue.SimpleQueue() for _ in self.runners]
        self.engines = [
            Engine(runner, tokenizer_file=Path(folder, "tokenizer.json"), relay=self._relay(first))
            for first, runner in enumerate(self.runners)
            if first % tp == 0
        ]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for runner in self.runners:
            runner.close()

    def run(self, *jobs):
        """Calls a job with each scheduler's engine, which then keeps step until all are done."""
        results, finished = [None] * len(jobs), [threading.Event() for _ in jobs]

        def lead(index):
            engine = self.engines[index]
            results[index] = jobs[index](engine)
            finished[index].set()
            while engine.newest_step or not all(event.is_set() for event in finished):
                if not engine.step().stepped:
                    select.select(engine.wakers, [], [], 0.01)

        def rank_main(rank):
            try:
                if rank % self._tp == 0:
                    lead(rank // self._tp)
                    return
                follower = TPFollower(self.runners[rank])
                for frame in iter(self._frames[rank].get, None):
                    follower.replay(frame)
            except BaseException:
                self.runners[rank].close()
                raise
            finally:
                if rank % self._tp == 0:
                    self._relay(rank)(None)

        together(rank_main, range(len(self.runners)))
        return results

    def generate(self, batches, sampling):
        """A list of prompts for each scheduler."""
        return self.run(*(lambda e, b=batch: e.generate(b, sampling) for batch in batches))

    def _relay(self, first):
        def relay(frame):
            for frames in self._frames[first + 1 : first + self._tp]:
                frames.put(frame)

        return relay
