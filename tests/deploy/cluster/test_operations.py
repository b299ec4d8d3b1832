"""One cluster is scaled, drained, robbed of its controller and stopped, always under load."""

import os
import signal

import psutil
import pytest

from protocol.group import stable_name
from tests.support.oracle import assert_greedy, random_prompt
from tests.support.serving import alive, kvferry, serve, the_one_error, wait_for
from tests.support.streams import under_load

FLAGS = ("--prefill", 1, "--decode", 2, "--max-workers", 3, "--device", "cpu")
FLAGS += ("--switchable", "--prefill-max-num-seqs", 2, "--decode-max-num-batched-tokens", 32)


@pytest.fixture(scope="module")
def server(tiny_model):
    with serve(tiny_model(), *FLAGS) as server:
        yield server


def command(server, *arguments):
    result = kvferry(*arguments, "--url", server.url)
    assert result.returncode == 0, result.stdout + result.stderr + server.log
    return result.stdout


def pids(server, role=None):
    return {worker["pid"] for worker in server.workers(role)}


def test_scaling_switches_a_role_in_the_same_process(server, tiny_model):
    before = pids(server)
    with under_load(server, tiny_model()):
        said = command(server, "scale", "--prefill", 2, "--decode", 1)
        assert "switches to prefill" in said and said.endswith("2 prefill and 1 decode ready\n")
        wait_for(lambda: all(w["kv_bytes_sent"] for w in server.workers("prefill")), "its work")
    assert pids(server) == before and len(pids(server, "prefill")) == 2
    limits = [(w["max_num_seqs"], w["max_num_batched_tokens"]) for w in server.workers()]
    assert limits == [(2, 512), (2, 512), (64, 32)]


def test_a_killed_controller_is_followed_by_one_that_adopts_and_goes_on(server, tiny_model):
    """It dies in the middle of a command."""
    before = pids(server)
    [controller] = [p for p in alive(server.descendants()) if "Controller" in p.name()]
    with under_load(server, tiny_model()):
        command(server, "scale", "--prefill", 0, "--decode", 3, "--no-wait")
        controller.kill()
        server.wait_for_log("adopted")
        wait_for(
            lambda: [w["state"] for w in server.workers("decode")] == ["ready"] * 3, "the rest"
        )
    assert pids(server) == before
    assert not server.total("restarts")


def test_pools_shrink_and_the_last_worker_drains_only_once_it_has_a_successor(server, tiny_model):
    with under_load(server, tiny_model()):
        command(server, "scale", "--prefill", 0, "--decode", 1)
        [last] = server.workers()
        assert "serves until its successor" in command(server, "drain", stable_name(last["id"]))
        [successor] = server.workers()
        assert successor["state"] == "ready" and successor["pid"] != last["pid"]
    assert not [p for p in alive(server.descendants()) if p.pid == last["pid"]]
    assert not successor["restarts"]


def test_a_pool_grows_from_nothing_and_sigterm_drains_its_worker(server, tiny_model):
    with under_load(server, tiny_model()):
        command(server, "scale", "--prefill", 1)
        wait_for(lambda: server.total("kv_bytes_sent", "prefill"), "a handoff")
        [worker] = server.workers("prefill")
        os.kill(worker["pid"], signal.SIGTERM)
        server.wait_for_log(f"{worker['id']} has drained")
        wait_for(lambda: server.workers("prefill")[0]["id"] != worker["id"], "its successor")
    assert not server.total("restarts")


def test_a_rank_does_not_outlive_its_actor(server):
    [worker] = wait_for(lambda: [w for w in server.workers("prefill") if w["pid"]], "a process")
    rank = psutil.Process(worker["pid"])
    rank.suspend()
    rank.parent().kill()
    server.wait_for_log(f"{worker['id']} failed.*with its Ray actor or node")
    wait_for(lambda: not alive([rank]), "the rank to end")


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (("scale", "--decode", 4), "above max_workers, 3"),
        (("scale",), "give --prefill, --decode or both"),
        (("drain", "decode-9"), "there is no worker decode-9, only prefill-0-"),
        (("drain",), "either a worker or a --node"),
        (("drain", "--node", "127.0.0.1"), "has a single node"),
        (("drain", "--node", "pod"), "no node at pod, only at 127.0.0.1"),
        (("status", "--bundle", "/no/such/folder/b.json"), "cannot write"),
        (("drain", "x", "--control-address", "7000"), "must be HOST:PORT"),
    ],
)
def test_a_command_that_cannot_be_obeyed_says_why(server, arguments, reason):
    assert reason in the_one_error(kvferry(*arguments, "--url", server.url))


def test_sigterm_lets_a_stream_finish(server, tiny_model):
    prompt, processes = random_prompt(20), server.descendants()
    stream = server.client().completions.create(
        model=server.model,
        prompt=prompt,
        max_tokens=600,
        temperature=0,
        stream=True,
        extra_body={"ignore_eos": True, "return_token_ids": True},
    )
    answer = list(next(stream).choices[0].token_ids)
    server.process.terminate()
    answer += [token for event in stream for token in event.choices[0].token_ids]
    assert len(answer) == 600
    assert_greedy(tiny_model(), prompt, answer)
    assert server.process.wait(60) == 0
    assert not alive(processes)
