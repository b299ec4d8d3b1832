"""A worker whose ranks are on two Ray nodes, beside two workers that share a third."""

import asyncio

import psutil
import pytest

from deploy import control_plane
from tests.chaos.nodes import HEAD, RAY_ADDRESS, ray_nodes
from tests.support.oracle import assert_greedy, random_prompt
from tests.support.serving import alive, serve, wait_for

NODES, SPARE = ["192.0.2.2", "192.0.2.3"], "192.0.2.4"
CONTROL, SECRET = f"{HEAD}:7000", "sixteen letters!"
FLAGS = [
    *("--ray-address", RAY_ADDRESS, "--control-address", CONTROL),
    *("--device", "cpu", "--transport", "tcp", "--policy", "round-robin"),
    *("--prefill", 2, "--prefill-ray-resource", "reads"),
    *("--decode-dp", 2, "--decode-ranks-per-node", 1, "--decode-ray-resource", "writes"),
    *("--kv-cache-tokens", 4096, "--gpu-memory-utilization", 0.1),
    *("--unavailable-timeout-s", 600, "--stall-timeout-s", 600),
]


@pytest.mark.slow
def test_a_lost_node_replaces_the_whole_worker_that_spanned_it(tiny_model):
    folder = tiny_model("qwen3-moe")

    def assert_serves(seed):
        for length in 40, 41, 42, 43:
            prompt = random_prompt(length, seed)
            assert_greedy(folder, prompt, server.complete(prompt))
        server.wait_until_idle()
        [decode] = server.workers("decode")
        assert all(rank["kv_bytes_received"] for rank in decode["ranks"])
        return decode

    with ray_nodes() as (env, add):
        add(HEAD, reads=2)
        # Each has room for both ranks, so only the setting spreads them.
        nodes = {address: add(address, writes=2) for address in NODES}
        with serve(folder, *FLAGS, env=env | {"KVFERRY_SECRET": SECRET}) as server:
            old, prefills = assert_serves(seed=0), server.workers("prefill")
            assert sorted(old["nodes"]) == NODES
            assert [(w["nodes"], w["kv_bytes_sent"] > 0) for w in prefills] == [([HEAD], True)] * 2
            assert asyncio.run(control_plane.ready_nodes(CONTROL, SECRET)) == {HEAD, *NODES}

            # The second rank's node goes, which only the first rank's actor is calling.
            kept, lost = old["nodes"]
            ranks = [psutil.Process(pid) for pid in old["pids"]]
            add(SPARE, writes=2)
            prompt, extras = random_prompt(50), {"ignore_eos": True, "return_token_ids": True}
            with server.client() as client:
                options = {"max_tokens": 300, "temperature": 0, "extra_body": extras}
                stream = client.completions.create(
                    model=server.model, prompt=prompt, stream=True, **options
                )
                nodes[lost].power_off()
                answer = [token for chunk in stream for token in chunk.choices[0].token_ids]
            assert len(answer) == 300
            assert_greedy(folder, prompt, answer)
            assert f"is placed again: {old['id']}" in server.log
            server.wait_for_log(f"{old['id']} failed.*rank 1: .*Ray actor or node")
            wait_for(lambda: not alive(ranks), "the other rank to end too")

            new = assert_serves(seed=1)
            assert (sorted(new["nodes"]), new["restarts"]) == ([kept, SPARE], 1)
            assert [w["id"] for w in server.workers("prefill")] == [w["id"] for w in prefills]
