"""DSpark in a real cluster, as an operator meets it."""

import json

from protocol.status import STORES_ONLY
from tests.support.oracle import assert_greedy, random_prompt
from tests.support.serving import kvferry, serve, wait_for


def test_bench_shows_acceptance_and_a_worker_without_the_drafter_never_decodes(
    with_dspark, tmp_path
):
    flags = "--device", "cpu", "--speculative-method", "dspark", "--speculative-tokens", 3
    with serve(with_dspark.folder, *flags) as server:
        assert [worker["kernels"]["drafts"] for worker in server.workers()] == [
            STORES_ONLY,
            "dspark",
        ]
        # At this temperature, the drafter and the model often draw the same token.
        load = "--num-prompts", 4, "--input-len", 20, "--output-len", 40, "--temperature", 2
        load += "--num-warmups", 0  # Only the first drafts are tried whatever they cost.
        saved = tmp_path / "bench.json"
        result = kvferry("bench", "--url", server.url, *load, "--result-filename", saved)
        assert "accepted by position" in result.stdout, result.stderr
        shares = json.loads(saved.read_text())["runs"][0]["acceptance_by_position"]
        decode = server.workers("decode")[0]
        assert shares == sorted(shares, reverse=True)
        assert round(sum(shares) * decode["drafted_steps"]) == decode["accepted_drafts"]

        prefill_pid = server.workers("prefill")[0]["pid"]
        kvferry("scale", "--prefill", 0, "--decode", 2, "--url", server.url, check=True)

        def drafters():
            return [worker["kernels"].get("drafts") for worker in server.workers()]

        wait_for(lambda: drafters() == ["dspark"] * 2, "a second decode worker")
        assert prefill_pid not in {worker["pid"] for worker in server.workers()}
        assert_greedy(with_dspark.folder, random_prompt(9), server.complete(random_prompt(9)))
