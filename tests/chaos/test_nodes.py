"""Three Ray nodes, with the pools on different ones, and KV pages that cross by tcp.

With `pytest -s`, it prints how long a stream paused when its node vanished.
"""

import contextlib
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.chaos.nodes import HEAD, RAY_ADDRESS, ray_nodes
from tests.support.oracle import assert_greedy, random_prompt
from tests.support.serving import serve, wait_for

PREFILL_NODE, DECODE_NODE = "192.0.2.2", "192.0.2.3"
FLAGS = [
    *("--ray-address", RAY_ADDRESS, "--device", "cpu", "--transport", "tcp"),
    *("--prefill", 1, "--prefill-ray-resource", "reads"),
    *("--decode", 2, "--decode-ray-resource", "writes"),
    *("--policy", "round-robin", "--kv-cache-tokens", 4096, "--gpu-memory-utilization", 0.1),
    *("--peer-timeout-s", 5, "--drain-timeout-s", 2),
]
SEEDS = itertools.count()


def on(server, address):
    """The one ready worker of a node, or None."""
    ready = (worker for worker in server.workers() if worker["state"] == "ready")
    return next((worker for worker in ready if f"//{address}:" in worker["address"]), None)


def is_paired(server, address):
    return (worker := on(server, address)) and any(pair["healthy"] for pair in worker["pairs"])


@contextlib.contextmanager
def streams_under_way(server, folder, length):
    """Two, which take a decode worker each. They have begun before the block, and end after it.

    Gives a list, which fills with the pauses between their chunks.
    """

    def read(stream):
        answer, heard_at = [], time.monotonic()
        for chunk in stream:
            answer += chunk.choices[0].token_ids
            before, heard_at = heard_at, time.monotonic()
            pauses.append(heard_at - before)
        return answer

    pauses = []
    prompts = [random_prompt(100, next(SEEDS)) for _ in range(2)]
    extras = {"ignore_eos": True, "return_token_ids": True}
    options = {"max_tokens": length, "temperature": 0, "stream": True, "extra_body": extras}
    with ThreadPoolExecutor() as threads, server.client() as client:
        streams = [
            client.completions.create(model=server.model, prompt=prompt, **options)
            for prompt in prompts
        ]
        answers = threads.map(read, streams)
        yield pauses
        for prompt, answer in zip(prompts, answers, strict=True):
            assert len(answer) == length
            assert_greedy(folder, prompt, answer)


@pytest.mark.parametrize("every_node", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_cut_between_one_pair_and_the_loss_of_a_node_are_survived(tiny_model, every_node):
    def assert_serves():
        with streams_under_way(server, tiny_model(), length=10):
            pass

    def assert_pages_reach(address):
        wait_for(lambda: is_paired(server, address), f"a pair with {address}")
        before = on(server, address)["kv_bytes_received"]
        assert_serves()
        wait_for(lambda: on(server, address)["kv_bytes_received"] > before, "bytes to cross")

    with ray_nodes() as (env, add):
        add(HEAD, writes=1)
        prefill_node, decode_node = add(PREFILL_NODE, reads=1), add(DECODE_NODE, writes=1)
        with serve(tiny_model(), *FLAGS, env=env) as server:
            placed = [on(server, address) for address in (PREFILL_NODE, HEAD, DECODE_NODE)]
            assert [worker["role"] for worker in placed] == ["prefill", "decode", "decode"]
            assert_pages_reach(DECODE_NODE)

            with prefill_node.cut_from(decode_node):
                assert_serves()
                wait_for(lambda: not is_paired(server, DECODE_NODE), "the pair to be down")
                assert_pages_reach(HEAD)
                server.wait_until_idle()
            assert_pages_reach(DECODE_NODE)
            assert {w["id"] for w in server.workers()} == {w["id"] for w in placed}

            with streams_under_way(server, tiny_model(), length=900) as pauses:
                decode_node.power_off()
            print(f"The vanished node's stream paused for {max(pauses):.1f} s.")
            server.wait_for_log(f"is placed again: {placed[2]['id']} went away")
            assert_pages_reach(HEAD)
            if not every_node:  # Ray takes a minute to give a node up
                return

            wait_for(lambda: not on(server, DECODE_NODE), "the loss to be noticed")
            add(successor := "192.0.2.4", writes=1)
            assert_pages_reach(successor)

            prefill_node.power_off()
            assert_serves()
            server.wait_for_log("no prefill worker is healthy")
            wait_for(lambda: not on(server, PREFILL_NODE), "the loss to be noticed")
            server.wait_until_idle()
