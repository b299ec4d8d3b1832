import os
import signal

import pytest

from tests.support.oracle import assert_greedy, random_prompt
from tests.support.serving import kvferry, serve, wait_for
from tests.support.streams import under_load


@pytest.mark.gpu
def test_the_whole_stack_on_a_gpu(tiny_model):
    folder = tiny_model("qwen3")
    flags = ("--dtype", "float32", "--kv-cache-tokens", 8192, "--max-num-seqs", 8)
    with serve(folder, *flags, "--max-num-batched-tokens", 128) as server:
        lengths = (2, 17, 300)
        for prompt in map(random_prompt, lengths):
            assert_greedy(folder, prompt, server.complete(prompt, 24))
        wait_for(lambda: server.total("tokens_generated") >= 24 * len(lengths), "the counters")
        server.wait_until_idle()
        [decode] = server.workers("decode")
        assert (decode["transport"], decode["kernels"]["graphs"]) == ("ipc", "on")
        assert decode["kv_bytes_received"] > 0
        assert decode["prompt_tokens_computed"] == decode["grants"] == len(lengths)


@pytest.mark.gpu
@pytest.mark.parametrize("tp", [1, 2])
def test_workers_on_a_gpu_switch_roles_grow_and_are_replaced(tiny_model, tp):
    folder = tiny_model("qwen3")
    flags = ("--dtype", "float32", "--kv-cache-tokens", 8192, "--max-num-seqs", 8)
    with serve(folder, *flags, "--prefill-tp", tp, "--decode-tp", tp) as server:
        before = {worker["pid"] for worker in server.workers()}
        with under_load(server, folder):
            for prefill, decode in ((0, 2), (1, 1), (1, 2)):
                sizes = ("--prefill", prefill, "--decode", decode)
                result = kvferry("scale", *sizes, "--url", server.url)
                assert result.returncode == 0, result.stderr
            assert before < {worker["pid"] for worker in server.workers()}
            os.kill(server.workers("prefill")[0]["pids"][-1], signal.SIGKILL)
            wait_for(lambda: server.total("restarts"), "the failure")
            wait_for(lambda: server.workers()[0]["state"] == "ready", "the replacement")
            wait_for(lambda: server.total("kv_bytes_sent", "prefill"), "its first handoff")
        assert all(worker["card"] for worker in server.workers())
