"""However `kvferry serve` ends, it leaves no process and no file."""

import os
import signal
from pathlib import Path

import pytest

from tests.support.oracle import assert_greedy, random_prompt
from tests.support.serving import Server, alive, environment, names, wait_for

KEY = "a-key-that-only-the-router-sees"


def has_descendant(server, name):
    return any(name in found for found in names(server.descendants()))


def assert_leaves_nothing(server, how, status):
    processes = server.descendants()
    folder = Path(processes[0].cwd())
    assert folder.name.startswith("kvferry-")
    shared = {file for process in processes for file in shared_memory_of(process)}

    assert server.stop(how) == status
    if how == signal.SIGKILL:
        wait_for(lambda: not alive(processes), "the orphans to end")
    assert not alive(processes)
    assert not folder.exists()
    assert not [file for file in shared if os.path.exists(file)]
    assert "Traceback" not in server.log and "Error" not in server.log


def shared_memory_of(process):
    try:
        maps = Path(f"/proc/{process.pid}/maps").read_text().split()
    except OSError:
        return []
    return [word for word in maps if word.startswith("/dev/shm/")]


def test_ctrl_c_ends_a_pair_in_mid_stream(tiny_model):
    env = environment(KVFERRY_API_KEY=KEY, KVFERRY_ADMIN_KEY=f"{KEY}-of-admin")
    with Server(tiny_model(), "--device", "cpu", "--api-key", KEY, env=env) as server:
        server.wait_until_ready()
        stream = server.client(api_key=KEY).completions.create(
            model=server.model,
            prompt="a",
            max_tokens=1000,
            stream=True,
            extra_body={"ignore_eos": True},
        )
        next(stream)
        assert KEY not in server.log
        assert not [p for p in alive(server.descendants()) if KEY in f"{p.cmdline()}{p.environ()}"]
        assert_leaves_nothing(server, signal.SIGINT, 0)


def test_a_unified_cluster_serves_and_even_sigkill_ends_it(tiny_model):
    with Server(tiny_model(), "--prefill", 0, "--device", "cpu") as server:
        server.wait_until_ready()
        prompt = random_prompt(70)
        assert_greedy(tiny_model(), prompt, server.complete(prompt))
        wait_for(lambda: server.total("prompt_tokens_computed") == len(prompt), "the counters")
        [worker] = server.workers()
        assert (worker["role"], worker["kv_bytes_received"]) == ("decode", 0)
        assert_leaves_nothing(server, signal.SIGKILL, -signal.SIGKILL)


@pytest.mark.slow
def test_the_loss_of_rays_head_ends_it_with_one_message(tiny_model):
    with Server(tiny_model(), "--prefill", 0, "--device", "cpu") as server:
        processes = server.wait_until_ready().descendants()
        [head] = [process for process in alive(processes) if process.name() == "gcs_server"]
        head.kill()
        assert server.process.wait(300) == 1
        assert server.log.splitlines()[-1].startswith("Error: ")
        assert not alive(processes)


@pytest.mark.parametrize(
    ("how", "status"), [(signal.SIGINT, 0), (signal.SIGKILL, -signal.SIGKILL)], ids=str
)
def test_a_signal_while_ray_starts(tiny_model, how, status):
    with Server(tiny_model()) as server:
        wait_for(lambda: has_descendant(server, "gcs_server"), "Ray's first process")
        assert_leaves_nothing(server, how, status)


def test_sigterm_while_the_workers_start(tiny_model):
    with Server(tiny_model()) as server:
        wait_for(lambda: has_descendant(server, "ray::Worker"), "a worker's process")
        assert_leaves_nothing(server, signal.SIGTERM, 0)
