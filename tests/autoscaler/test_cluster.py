"""The autoscaler in a real controller, reading real workers' counters."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.oracle import assert_greedy, random_prompt
from tests.support.serving import serve, wait_for

FLAGS = [
    *("--prefill", 1, "--decode", 2, "--device", "cpu", "--kv-cache-tokens", 65536),
    *("--autoscale", "--autoscale-window-s", 2, "--max-workers", 2),
    *("--ttft-target-s", 0.02, "--tpot-target-s", 5, "--drain-grace-s", 1),
]
CLIENTS = 6


def pids(server, role):
    return {worker["pid"] for worker in server.workers(role) if worker["state"] == "ready"}


@pytest.mark.slow
def test_long_prompts_turn_a_decode_worker_into_a_prefill_worker_until_they_stop(tiny_model):
    seeds, enough = itertools.count(), threading.Event()

    def keep_asking():
        while not enough.is_set():
            prompt = random_prompt(1000, next(seeds))
            answer = server.complete(prompt, 1)
        return prompt, answer

    with serve(tiny_model(), *FLAGS) as server, ThreadPoolExecutor(CLIENTS) as threads:
        everyone = pids(server, None)
        clients = [threads.submit(keep_asking) for _ in range(CLIENTS)]
        try:
            server.wait_for_log("autoscaling prefill from 1 to 2 and decode from 2 to 1")
            wait_for(lambda: len(pids(server, "prefill")) == 2, "the switch")
            wait_for(lambda: all(w["kv_bytes_sent"] for w in server.workers("prefill")), "its work")
        finally:
            enough.set()
        assert pids(server, None) == everyone
        for client in clients:
            assert_greedy(tiny_model(), *client.result())
        server.wait_for_log("autoscaling prefill from 2 to 1 and decode from 1 to 1")
        wait_for(lambda: len(server.workers()) == 2, "the idle worker to leave")
        assert server.log.count("autoscaling") == 2
