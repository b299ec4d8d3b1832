"""The main job: a real model, named as on the hub, through a real prefill/decode pair."""

import json
import re
import subprocess

import psutil
import pytest
import transformers

from tests.conftest import SMOLLM2
from tests.support.oracle import assert_greedy
from tests.support.serving import kvferry, serve, wait_for


@pytest.fixture(scope="module")
def server(smollm2):
    with serve(SMOLLM2, "--device", "cpu", "--dtype", "float32") as server:
        yield server


def test_a_chat_streams_the_oracles_tokens_from_a_cache_that_crossed(server, smollm2):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    stream = server.client().chat.completions.create(
        model=SMOLLM2,
        messages=messages,
        temperature=0,
        max_tokens=24,
        stream=True,
        extra_body={"return_token_ids": True},
    )
    choices = [choice for chunk in stream for choice in chunk.choices]
    answer = [token for choice in choices for token in getattr(choice, "token_ids", None) or []]

    assert_greedy(smollm2, prompt, answer)
    assert "Paris" in "".join(choice.delta.content or "" for choice in choices)
    wait_for(lambda: server.total("tokens_generated") >= len(answer), "the counters")
    server.wait_until_idle()
    [prefill], [decode] = server.workers("prefill"), server.workers("decode")
    assert prefill["pid"] != decode["pid"]
    assert decode["prompt_tokens_computed"] == decode["grants"] == 1
    assert prefill["prompt_tokens_computed"] == len(prompt) - 1
    bytes_per_token = 30 * 2 * 3 * 64 * 4  # layers, K and V, heads, head size, float32
    assert decode["kv_bytes_received"] == (len(prompt) - 1) * bytes_per_token


def test_start_up_shows_its_choices_and_ends_with_a_curl_line_that_works(server):
    [decode] = server.workers("decode")
    start_up = server.log.partition("Ready in")[0]
    assert f"{decode['id']}: ready on cpu" in start_up
    assert f"over {decode['transport']}" in start_up
    assert re.search("decode_attention.* = torch", start_up)
    curl = re.search(r"^ +(curl .*)", server.log, re.MULTILINE)[1]
    reply = json.loads(subprocess.run(curl, shell=True, capture_output=True, check=True).stdout)
    assert reply["usage"]["completion_tokens"] > 0


def test_status_prints_both_pools(server):
    table = kvferry("status", "--url", f"{server.url}/v1").stdout
    for worker in server.workers():
        assert re.search(rf"^{worker['id']} +ready +cpu +{worker['transport']}", table, re.M)
    listed = json.loads(kvferry("status", "--url", server.url, "--json").stdout)["workers"]
    assert [w["pid"] for w in listed] == [w["pid"] for w in server.workers()]


def test_the_whole_cluster_fits_4_gb_even_with_full_pools(server):
    processes = [psutil.Process(server.process.pid), *server.descendants()]
    usage = [process.memory_full_info() for process in processes]
    now = sum(getattr(each, "pss", each.uss) for each in usage)
    pools = server.total("kv_cache_tokens") * 30 * 2 * 3 * 64 * 4
    assert now + pools < 4e9


def test_only_the_workers_load_torch_and_no_ray_worker_idles(server):
    if not psutil.LINUX:
        pytest.skip("reads the memory maps of processes")
    processes = [psutil.Process(server.process.pid), *server.descendants()]
    with_torch = {p.pid for p in processes if any("libtorch" in m.path for m in p.memory_maps())}
    assert with_torch == {worker["pid"] for worker in server.workers()}
    assert not [p for p in processes if "ray::IDLE" in " ".join(p.cmdline())]
