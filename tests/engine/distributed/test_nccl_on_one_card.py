"""Two processes over real NCCL, in graphs.

NCCL refuses two ranks on one card of one host. Given different host ids, it joins them through
sockets on loopback instead: slow, but the same calls as between two cards.
"""

import multiprocessing
import os
import select
import socket
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, suppress
from unittest import mock

import pytest

from engine.engine import Engine
from engine.runner.startup import load_runner
from engine.runner.tp_follower import TPFollower
from protocol.config import EngineConfig, ParallelConfig
from protocol.errors import RankError
from protocol.requests import SamplingParams
from tests.support.oracle import assert_greedy, random_prompt
from tests.support.ranks import HOST, SECRET

SETTINGS = {"device": "cuda", "dtype": "float32", "memory_bytes": 8 << 30, "max_num_seqs": 4}
SETTINGS |= {"kv_cache_tokens": 2048, "max_num_batched_tokens": 32}
# The first scheduler has more to do, and ends last.
PROMPTS = [[random_prompt(50), random_prompt(3), random_prompt(9)], [random_prompt(5)]]
ANSWERS = [20, 6]


def run_rank(config):
    parallel = config.parallel
    os.environ |= {"NCCL_HOSTID": f"host-{parallel.rank}", "NCCL_NET": "Socket"}
    with mock.patch("hardware.distributed.bootstrap.card_id", return_value=f"card-{parallel.rank}"):
        runner = load_runner(config, host=HOST, secret=SECRET)
    mesh, answers = runner.ranks.mesh, []
    with closing(runner):
        if parallel.tp_rank:
            follower = TPFollower(runner)
            while frame := mesh.receive(0, parallel.timeout_s):
                follower.replay(frame)
            return runner.kernels, answers
        engine = Engine(
            runner, relay=(lambda frame: mesh.send(1, frame)) if parallel.tp > 1 else None
        )
        sampling = SamplingParams(max_tokens=ANSWERS[parallel.dp_rank])
        answers = engine.generate(PROMPTS[parallel.dp_rank], sampling)
        if parallel.tp > 1:
            mesh.send(1, b"")
        with suppress(RankError):  # until the first has left
            while parallel.dp_rank:
                if not engine.step().stepped:
                    select.select(engine.wakers, [], [], 1e-3)
    return runner.kernels, answers


@pytest.mark.gpu
@pytest.mark.parametrize(("tp", "dp"), [(2, 1), (1, 2)])
@pytest.mark.parametrize("model", ["qwen3-moe", "v4"])
def test_two_processes_replay_their_collectives(tiny_model, with_head, model, tp, dp):
    folder, drafts = (with_head.folder, 2) if model == "v4" else (tiny_model(model), None)
    with socket.create_server((HOST, 0)) as free:
        rendezvous = f"{HOST}:{free.getsockname()[1]}"
    places = [ParallelConfig(tp=tp, dp=dp, rank=rank, rendezvous=rendezvous) for rank in range(2)]
    configs = [
        EngineConfig(folder=folder, speculative_tokens=drafts, parallel=parallel, **SETTINGS)
        for parallel in places
    ]
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as processes:
        results = list(processes.map(run_rank, configs))
    for prompts, (kernels, answers) in zip(PROMPTS[:dp], results, strict=False):
        for prompt, answer in zip(prompts, answers, strict=True):
            assert_greedy(folder, prompt, answer)
        assert (kernels["collectives"], kernels["graphs"]) == ("nccl", "on")
