"""A running c4dd7a5 is upgraded in place and under load, with real processes on a real Ray.

It needs that commit in the repository. With -s, it prints the downtime.
"""

import contextlib
import itertools
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import yaml

from protocol.wire import PROTOCOL_VERSION
from tests.deploy.helm.kubernetes import CHART, helm
from tests.released import chart
from tests.support.oracle import assert_greedy, random_prompt
from tests.support.ray_nodes import HEAD, RAY_ADDRESS, ray_nodes
from tests.support.serving import COMMAND, PATIENCE_S, ROOT, Server, wait_for

RELEASE, CONTROL, PORT = "c4dd7a5", f"{HEAD}:7000", 8000
CLIENTS, ANSWER_TOKENS = 2, 16


class Program(Server):
    """A controller or a router, of whichever version is installed when it starts."""

    model, url = "tiny", f"http://127.0.0.1:{PORT}"

    def __init__(self, command, config, *flags, **options):
        self._start(command, "--config", config, "--control-address", CONTROL, *flags, **options)


def config_from(folder, values):
    rendered = yaml.safe_load_all(helm("template", "kvferry", folder, values=values))
    return chart.config_file(dict(enumerate(filter(None, rendered))))


@contextlib.contextmanager
def traffic(router, folder):
    """Gives the times of the answers. Only a router that is stopping or gone may fail one."""
    done, times, answers, seeds = threading.Event(), [], [], itertools.count()

    def send():
        while not done.wait(0.1):
            prompt = random_prompt(40, next(seeds))
            try:
                answers.append((prompt, router.complete(prompt, ANSWER_TOKENS)))
                times.append(time.monotonic())
            except openai.APIConnectionError:
                pass
            except openai.InternalServerError as error:
                assert "the router is shutting down" in error.message

    def await_answers():
        wanted = len(times) + 2 * CLIENTS
        wait_for(lambda: len(times) >= wanted or any(c.done() for c in clients), "answers")

    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(send) for _ in range(CLIENTS)]
        try:
            await_answers()
            yield times
            await_answers()
        finally:
            done.set()
    for client in clients:
        client.result()
    for prompt, answer in answers:
        assert len(answer) == ANSWER_TOKENS
        assert_greedy(folder, prompt, answer)


@pytest.mark.slow
def test_a_running_release_is_upgraded_under_load(tiny_model, tmp_path):
    old, installed, config = tmp_path / RELEASE, tmp_path / "installed", tmp_path / "cluster.yaml"
    old.mkdir()
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", old], input=archive, check=True)
    installed.symlink_to(old)

    old_chart = old / CHART.relative_to(ROOT)
    values = yaml.safe_load((old_chart / "values.yaml").read_text())
    values["config"] |= {"model": str(tiny_model()), "served_model_name": "tiny"}
    values["config"] |= {"min_remote_tokens": 0, "kv_cache_tokens": 4096, "transport": "tcp"}
    values["config"] |= {"max_workers": 2, "unavailable_timeout_s": PATIENCE_S}
    config.write_text(config_from(old_chart, values))
    assert config_from(CHART, values) == config.read_text()

    def start_controller():
        flags = "--ray-address", RAY_ADDRESS
        controller = stack.enter_context(Program("controller", config, *flags, **options))
        controller.wait_for_log("listening on")
        return controller

    def start_router():
        router = stack.enter_context(Program("router", config, "--port", PORT, **options))
        router.wait_for_log("listening on")
        return router

    def paired_workers():
        workers = router.workers()
        for worker in workers:
            seen[worker["id"]] = worker
            met.update((worker["id"], pair["peer"]) for pair in worker["pairs"])
        healthy = [any(pair["healthy"] for pair in worker["pairs"]) for worker in workers]
        ready = len(workers) == 3 and {worker["state"] for worker in workers} == {"ready"}
        return {worker["id"] for worker in workers} if ready and all(healthy) else set()

    seen, met = {}, set()
    with ray_nodes() as ray, contextlib.ExitStack() as stack:
        ray.env |= {"PYTHONPATH": str(installed), "KVFERRY_SECRET": "sixteen letters!"}
        options = {"env": ray.env, "cwd": tmp_path}
        # The prefill pool has room for a successor, so the two versions run side by side.
        ray.add(HEAD, resources={"kvferry-prefill": 2, "kvferry-decode": 2})
        controller, router = start_controller(), start_router()
        scale = [*COMMAND, "scale", "--decode=2", "--control-address", CONTROL]
        subprocess.run(scale, check=True, timeout=PATIENCE_S, **options)
        before = wait_for(paired_workers, "the old workers")
        assert not any("protocol" in seen[name] for name in before)

        with traffic(router, tiny_model()) as times:
            installed.unlink()
            installed.symlink_to(ROOT)
            controller.stop()
            controller = start_controller()
            router.stop(signal.SIGTERM)
            router = start_router()
            wait_for(lambda: (now := paired_workers()) and now.isdisjoint(before), "new workers")
        router.wait_until_idle()
        workers = router.workers()

    # The size that `scale` set was stored by the old controller alone.
    assert [w["role"] for w in workers] == ["prefill", "decode", "decode"]
    assert {(w["protocol"], w["restarts"], w["refused_frames"]) for w in workers} == {
        (PROTOCOL_VERSION, 0, 0)
    }
    assert workers[0]["kv_bytes_sent"]
    assert {(a in before, b in before) for a, b in met} == {(True, True), (False, False)}
    pause = max(later - earlier for earlier, later in itertools.pairwise(sorted(times)))
    print(f"{len(times)} answers, all right. The longest time without one was {pause:.1f} s")
