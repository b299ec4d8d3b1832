"""A ready worker that stops working, and does not die, is replaced."""

import os

import psutil

from tests.support.oracle import assert_greedy, random_prompt
from tests.support.serving import Server, alive, environment, wait_for

# A sitecustomize.py that makes a worker's loop stick, as in a GPU's driver, once a file names it.
STICKY_LOOP = """
import os, pathlib, time, zmq

def poll(*arguments, real=zmq.Poller.poll, **options):
    while pathlib.Path(__file__).with_name(f"stuck-{os.getpid()}").exists():
        time.sleep(0.1)
    return real(*arguments, **options)

zmq.Poller.poll = poll
"""


def ready_worker(server, other_than=None):
    def find():
        [worker] = server.workers()
        return worker["state"] == "ready" and worker["id"] != other_than and worker

    return wait_for(find, "a ready worker")


def test_a_stuck_loop_and_a_frozen_process_are_both_replaced(tiny_model, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(STICKY_LOOP)
    flags = ("--prefill", 0, "--device", "cpu", "--worker-stall-timeout-s", 8)
    env = environment()
    env["PYTHONPATH"] += f"{os.pathsep}{tmp_path}"
    with Server(tiny_model(), *flags, env=env) as server:
        server.wait_until_ready()
        worker = ready_worker(server)
        for hang in (lambda p: (tmp_path / f"stuck-{p.pid}").touch(), psutil.Process.suspend):
            process = psutil.Process(worker["pid"])
            hang(process)
            server.wait_for_log(f"{worker['id']} failed.*it hung for 8 s")
            wait_for(lambda process=process: not alive([process]), "its memory to be freed")
            worker = ready_worker(server, other_than=worker["id"])
        prompt = random_prompt(20)
        assert_greedy(tiny_model(), prompt, server.complete(prompt))
