import pytest

from tests.support.oracle import assert_greedy, random_prompt
from tests.support.serving import serve, wait_for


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
