"""A worker that hangs, freezes or crashes is replaced, and leaves evidence. A busy one is not."""

import json
import os
import re
import signal
import time

import psutil
import pytest

from tests.support.oracle import assert_greedy, random_prompt
from tests.support.serving import alive, environment, kvferry, serve, wait_for

# A sitecustomize.py for the ranks, switched on by files beside it.
FAULTS = """
import asyncio, ctypes, os, pathlib, sys, time, zmq

here = pathlib.Path(__file__).parent
if "deploy.runtime.rank" in sys.orig_argv and (here / "crash").exists():
    print("noise\\n" * 9000 + "the token " + os.environ["HUB_TOKEN"] + " has expired", flush=True)
    os._exit(3)

def in_the_driver():
    ctypes.PyDLL(None).sleep(600)  # which keeps the interpreter's lock

def poll(*arguments, real=zmq.Poller.poll, **options):
    while (here / f"stuck-{os.getpid()}").exists():
        in_the_driver()
    if (here / f"slow-{os.getpid()}").exists():
        time.sleep(1)
    return real(*arguments, **options)

def sleep(*arguments, real=asyncio.sleep):
    if sys._getframe(1).f_code.co_name == "_oversee" and (here / "bug").exists():
        (here / "bug").unlink()
        raise TimeoutError("the head is slow")
    return real(*arguments)

zmq.Poller.poll, asyncio.sleep = poll, sleep
"""
TOKEN = "a-token-of-the-hub"


@pytest.fixture(scope="module")
def switches(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    (folder / "sitecustomize.py").write_text(FAULTS)
    return folder


@pytest.fixture(scope="module")
def server(tiny_model, switches):
    flags = ("--prefill", 0, "--device", "cpu", "--worker-stall-timeout-s", 5)
    env = environment(switches, KVFERRY_WORKER_LOG=str(switches / "pod.log"))
    with serve(tiny_model(), *flags, "--env", f"HUB_TOKEN={TOKEN}", env=env) as server:
        yield server


def ready_worker(server):
    return wait_for(lambda: (w := server.workers()[0])["state"] == "ready" and w, "a ready worker")


def bundle(server):
    return kvferry("status", "--bundle", "--url", server.url, check=True).stdout


def evidence_of(server, worker, reason):
    processes = [p for p in server.descendants() if p.pid == worker["pid"]]
    server.wait_for_log(f"{worker['id']} failed.*{reason}")
    wait_for(lambda: not alive(processes), "its memory to be freed")
    incidents = json.loads(bundle(server))["incidents"]
    [[rank]] = [each["ranks"] for each in incidents if each["worker"]["id"] == worker["id"]]
    assert "\0" not in rank["stacks"]
    return rank


def test_a_busy_worker_is_left_alone_and_one_stuck_in_c_is_not(server, switches):
    worker = ready_worker(server)
    (switches / f"slow-{worker['pid']}").touch()
    for _ in range(7):  # steps, which together take longer than the limit
        turns = server.total("turns")
        wait_for(lambda turns=turns: server.total("turns") != turns, "a slow step")
    assert ready_worker(server)["id"] == worker["id"]
    [[rank]] = json.loads(bundle(server))["ranks"].values()
    assert rank["pid"] == worker["pid"] and "in _serve" in rank["stacks"]

    (switches / f"stuck-{worker['pid']}").touch()
    assert "in_the_driver" in evidence_of(server, worker, "it hung for 5 s")["stacks"]
    assert ready_worker(server)["last_crashed"] == worker["id"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gcs_server", "Controller"])
def test_a_stall_of_rays_head_or_of_the_controller_costs_no_worker(server, name):
    worker = ready_worker(server)
    [process] = [p for p in alive(server.descendants()) if name in p.name()]
    process.suspend()
    try:
        time.sleep(12)  # longer than a worker may hang
        assert server.complete(random_prompt(20))
    finally:
        process.resume()
    for _ in range(5):
        turns = server.total("turns")
        wait_for(lambda turns=turns: server.total("turns") != turns, "fresh news")
    assert ready_worker(server)["id"] == worker["id"]


def test_an_error_in_the_controller_ends_no_worker(server, switches):
    worker = ready_worker(server)
    (switches / "bug").touch()
    server.wait_for_log(f"(?s)the head is slow.*adopted {worker['id']}")
    assert server.complete(random_prompt(20))


def test_a_frozen_process_shows_its_stacks_and_last_output(server, switches):
    worker, prompt = ready_worker(server), random_prompt(20)
    server.complete(prompt)
    assert not [p for p in alive(server.descendants()) if TOKEN in str(p.cmdline())]
    assert "HUB_TOKEN" not in psutil.Process(worker["pid"]).parent().environ()  # as Ray's would be
    psutil.Process(worker["pid"]).suspend()
    rank = evidence_of(server, worker, "it hung for 5 s")
    assert rank["process"] == "stopped" and "in _serve" in rank["stacks"]
    last_line = rank["output"].splitlines()[-1]
    assert "has 20 prompt tokens" in last_line and last_line in (switches / "pod.log").read_text()
    assert not re.search(r"\W+".join(map(str, prompt[:4])), bundle(server))


def test_a_crash_loop_backs_off_and_shows_its_reason_without_secrets(server, switches, tiny_model):
    worker = ready_worker(server)
    (switches / "crash").touch()
    os.kill(worker["pid"], signal.SIGKILL)
    server.wait_for_log(rf"{worker['id']} failed.*died \(SIGKILL\)")
    server.wait_for_log("exit status 3")
    (switches / "crash").unlink()
    delays = [float(delay) for delay in re.findall(r"is replaced in ([\d.]+) s", server.log)]
    assert delays[-1] == 2 * delays[-2]

    reason = "exit status 3: the token [hidden] has expired"
    assert reason in kvferry("status", "--url", server.url).stdout
    exported = bundle(server)
    assert reason in exported and TOKEN not in exported and len(exported) < 100_000
    assert ready_worker(server)["restarts"] == len(delays)
    prompt = random_prompt(20)
    assert_greedy(tiny_model(), prompt, server.complete(prompt))
