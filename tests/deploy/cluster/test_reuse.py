"""Second turns through `kvferry serve` reuse their history, wherever that has ended up."""

import pytest

from tests.support.oracle import assert_greedy, random_prompt
from tests.support.serving import environment, kvferry, serve

CONVERSATIONS = 3
FLAGS = "--device", "cpu", "--dtype", "float32", "--fetch-timeout-s", 300
# A sitecustomize.py that slows a rank's turns while a file names it, so that its answers last.
SLOW_TURNS = """
import os, pathlib, time, zmq

def poll(*arguments, real=zmq.Poller.poll, **options):
    if pathlib.Path(__file__).with_name(f"slow-{os.getpid()}").exists():
        time.sleep(0.1)
    return real(*arguments, **options)

zmq.Poller.poll = poll
"""


def take_turns(server, folder, histories):
    """Adds an answer and a question to each history. Gives the least share that was reused."""
    shares = []
    with server.client() as client:
        for history in histories:
            reply = client.completions.create(
                model=server.model,
                prompt=history,
                max_tokens=40,
                temperature=0,
                extra_body={"ignore_eos": True, "return_token_ids": True},
            )
            answer = reply.choices[0].token_ids
            assert_greedy(folder, history, answer)
            shares.append(reply.usage.prompt_tokens_details.cached_tokens / len(history))
            history += answer + random_prompt(20, len(history))
    server.wait_until_idle()
    return min(shares)


def test_the_decode_worker_holds_what_the_prefill_pool_is_too_small_for(tiny_model):
    histories = [random_prompt(400, seed) for seed in range(CONVERSATIONS)]
    pools = "--prefill-kv-cache-tokens", 640, "--decode-kv-cache-tokens", 4096
    with serve(tiny_model(), *FLAGS, *pools) as server:
        assert take_turns(server, tiny_model(), histories) == 0
        assert take_turns(server, tiny_model(), histories) > 0.9
        assert server.total("fetches", "prefill") == CONVERSATIONS
        assert server.total("fetch_failures") == 0


def test_host_memory_holds_what_both_pools_are_too_small_for(tiny_model):
    histories = [random_prompt(600, seed) for seed in range(CONVERSATIONS)]
    tiers = "--kv-cache-tokens", 768, "--kv-offloading-size", 0.02
    with serve(tiny_model(), *FLAGS, *tiers) as server:
        assert take_turns(server, tiny_model(), histories) == 0
        assert take_turns(server, tiny_model(), histories) > 0.85
        assert server.total("reloads", "prefill") == CONVERSATIONS
        assert server.total("reload_failures") == 0


def test_a_drained_worker_leaves_its_conversations_to_its_successor(tiny_model):
    histories = [random_prompt(400, seed) for seed in range(CONVERSATIONS)]
    with serve(tiny_model(), *FLAGS, "--prefill", 0, "--drain-grace-s", 300) as server:
        assert take_turns(server, tiny_model(), histories) == 0
        [first] = server.workers()
        kvferry("drain", first["id"], "--url", server.url, check=True)
        [successor] = server.workers()
        assert successor["pid"] != first["pid"]
        assert take_turns(server, tiny_model(), histories) > 0.9
        assert server.total("adopted_tokens") == CONVERSATIONS * 432


@pytest.fixture
def site(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SLOW_TURNS)
    return tmp_path


def drain_under_a_long_answer(server, folder, site):
    [worker], prompt = server.workers("decode"), random_prompt(400, "stream")
    (site / f"slow-{worker['pid']}").touch()
    extras = {"ignore_eos": True, "return_token_ids": True}
    with server.client() as client:
        chunks = client.completions.create(
            model=server.model,
            prompt=prompt,
            max_tokens=600,
            temperature=0,
            stream=True,
            extra_body=extras,
        )
        answer = list(next(chunks).choices[0].token_ids)
        kvferry("drain", worker["id"], "--url", server.url, check=True)
        answer += (token for chunk in chunks for token in chunk.choices[0].token_ids or ())
    assert len(answer) == 600
    assert_greedy(folder, prompt, answer)
    server.wait_until_idle()


@pytest.mark.slow
def test_a_running_answer_moves_with_its_kv(tiny_model, site):
    flags = "--prefill", 0, "--drain-grace-s", 20
    with serve(tiny_model(), *FLAGS, *flags, env=environment(site)) as server:
        drain_under_a_long_answer(server, tiny_model(), site)
        [successor] = server.workers()
        assert successor["tokens_generated"] and successor["fetched_tokens"] > 400
        assert successor["prompt_tokens_computed"] <= 16


@pytest.mark.slow
def test_conversations_outlive_the_only_decode_worker_though_an_answer_stays(tiny_model, site):
    histories = [random_prompt(400, seed) for seed in range(CONVERSATIONS)]
    # No prompt is handed off, so the prefill worker has only what it adopts.
    flags = "--max-surge", 0, "--drain-grace-s", 24, "--min-remote-tokens", 1024
    with serve(tiny_model(), *FLAGS, *flags, env=environment(site)) as server:
        assert take_turns(server, tiny_model(), histories) == 0
        drain_under_a_long_answer(server, tiny_model(), site)
        assert server.total("adopted_tokens", "prefill") >= CONVERSATIONS * 432
        assert take_turns(server, tiny_model(), histories) > 0.9
