from tests.support.oracle import assert_greedy, random_prompt
from tests.support.serving import serve


def test_kvferry_serve_with_ranks_under_ray(tiny_model):
    folder, prompts = tiny_model("qwen3-moe"), [random_prompt(length) for length in (40, 9)]
    flags = ("--prefill-tp", 2, "--decode-dp", 2, "--policy", "round-robin")
    with serve(folder, *flags, "--device", "cpu", "--kv-cache-tokens", 2048) as server:
        for prompt in prompts:
            assert_greedy(folder, prompt, server.complete(prompt))
        server.wait_until_idle()
        prefill, decode = server.workers()
    assert len({*prefill["pids"], *decode["pids"]}) == 4
    assert [rank["handoffs"] for rank in decode["ranks"]] == [1, 1]
    assert prefill["kv_bytes_sent"] == decode["kv_bytes_received"] == (39 + 8) * 768
