"""Two workers of each role, started from a folder whose files are named like our packages."""

import contextlib
import copy
import json
import os
import re
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from deploy.logs import PACKAGES
from tests.support.oracle import assert_greedy, random_prompt
from tests.support.serving import COMMAND, environment, kvferry, serve, the_one_error, wait_for

FLAGS = [
    *("--prefill", 2, "--decode", 2, "--device", "cpu", "--policy", "round-robin"),
    *("--kv-cache-tokens", 4096, "--prefill-kv-cache-tokens", 2048),
    *("--prefill-max-num-batched-tokens", 32, "--decode-max-num-seqs", 7),
    *("--env", "FOR_BOTH=yes", "--env", "ROLE=any", "--decode-env", "ROLE=decode"),
]
SECRET = {"KVFERRY_SECRET": "sixteen letters!"}


@pytest.fixture(scope="module")
def control():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return "--control-address", f"127.0.0.1:{probe.getsockname()[1]}"


@pytest.fixture(scope="module")
def server(tiny_model, control, tmp_path_factory):
    home = tmp_path_factory.mktemp("users-folder")
    shadows = [home / name / "__init__.py" for name in set(PACKAGES) - {"kvferry", "router"}]
    for path in [home / "router.py", *shadows]:
        path.parent.mkdir(exist_ok=True)
        path.write_text("raise SystemExit('shadowed by a file of the user')")
    (home / "model").symlink_to(tiny_model())
    with serve("model", *FLAGS, *control, cwd=home, env=environment(**SECRET)) as server:
        yield server


def assert_serves_the_oracles_tokens(server, folder, seed):
    prompts = [random_prompt(length, seed) for length in (2, 17, 33, 64, 65, 100, 150, 200)]
    with ThreadPoolExecutor(len(prompts)) as threads:
        answers = list(threads.map(server.complete, prompts))
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_greedy(folder, prompt, answer)


def all_paired(server):
    ready = {w["id"] for w in server.workers("prefill") if w["state"] == "ready"}
    reached = [{p["peer"] for p in w["pairs"] if p["healthy"]} for w in server.workers("decode")]
    return len(ready) == 2 and reached == [ready, ready]


def test_all_four_workers_serve(server, tiny_model):
    assert server.model == "model"
    assert all_paired(server)
    assert_serves_the_oracles_tokens(server, tiny_model(), seed=0)
    wait_for(
        lambda: all(w["kv_bytes_sent"] or w["kv_bytes_received"] for w in server.workers()),
        "bytes at every worker",
    )


def test_each_role_gets_its_own_settings(server):
    for worker in server.workers():
        variables = psutil.Process(worker["pid"]).environ()
        if worker["role"] == "prefill":
            assert (worker["kv_cache_tokens"], worker["max_num_batched_tokens"]) == (2048, 32)
            assert variables["ROLE"] == "any"
        else:
            assert (worker["kv_cache_tokens"], worker["max_num_seqs"]) == (4096, 7)
            assert variables["ROLE"] == "decode"
        assert variables["FOR_BOTH"] == "yes"
        assert variables["HOME"] == os.path.expanduser("~")


def test_a_client_that_disconnects_frees_its_pages_on_both_sides(server):
    server.wait_until_idle()
    generated, grants = server.total("tokens_generated"), server.total("grants", "decode")
    client = server.client()
    settings = {"model": server.model, "stream": True, "extra_body": {"ignore_eos": True}}
    with client.completions.create(
        prompt=random_prompt(100, 1), max_tokens=900, n=4, **settings
    ) as stream:
        next(stream)
    server.wait_until_idle()
    assert server.total("grants", "decode") == grants + 1
    assert server.total("tokens_generated") - generated < 4 * 900

    # Stopped prefill workers keep the next request in the middle of its handoff.
    prefills = [psutil.Process(worker["pid"]) for worker in server.workers("prefill")]
    try:
        for process in prefills:
            process.suspend()
        with server.post_unread({"prompt": random_prompt(900, 2), "stream": True}):
            wait_for(lambda: server.total("grants", "decode") == grants + 2, "the grant")
            assert any(worker["pages"]["held"] for worker in server.workers("decode"))
    finally:
        for process in prefills:
            process.resume()
    server.wait_until_idle()


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_killed_worker_is_replaced_and_serving_goes_on(server, tiny_model, role):
    victim = server.workers(role)[0]
    survivors = {worker["id"] for worker in server.workers()} - {victim["id"]}
    os.kill(victim["pid"], signal.SIGKILL)
    assert_serves_the_oracles_tokens(server, tiny_model(), seed=f"without a {role} worker")

    server.wait_for_log(f"{victim['id']} failed.*its process died")
    wait_for(lambda: server.workers(role)[0]["id"] != victim["id"], "a new identity")
    assert not server.workers(role)[0]["last_crashed"]  # or its requests would be suspects
    wait_for(lambda: all_paired(server), "the replacement to pair")
    assert_serves_the_oracles_tokens(server, tiny_model(), seed=f"with a new {role} worker")
    wait_for(lambda: server.workers(role)[0]["grants"], "work for the replacement")
    assert survivors < {worker["id"] for worker in server.workers()}
    server.wait_until_idle()
    first, second = re.findall(rf"{role}-0-\w+: cpu: memory_bytes = (\d+)", server.log)
    assert first == second


@pytest.mark.parametrize("endpoint", ["/v1/completions", "/v1/chat/completions"])
def test_bench_gets_the_lengths_that_it_asks_for(server, tmp_path, endpoint):
    server.wait_until_idle()
    load = ("--num-prompts", 6, "--input-len", 20, "--output-len", 9, "--num-warmups", 0)
    saved = tmp_path / "result.json"
    target = ("--url", server.url, "--endpoint", endpoint, "--result-filename", saved)
    kvferry("bench", *target, *load, check=True)
    [run] = json.loads(saved.read_text())["runs"]
    assert (run["completed"], run["output_tokens"]) == (6, 54)
    assert run["input_tokens"] == 120 or "chat" in endpoint


@contextlib.contextmanager
def second_router(*arguments):
    command = [*COMMAND, "router", *arguments, "--port", "0"]
    options = {"env": environment(**SECRET), "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **options) as process:
        try:
            port = re.search(r"port (\d+)", process.stderr.readline())[1]
            yield f"http://127.0.0.1:{port}"
        finally:
            process.send_signal(signal.SIGTERM)
    assert process.returncode == 0


def test_two_routers_serve_one_cluster(server, control, tiny_model):
    folder, prompts = tiny_model(), [random_prompt(40, seed) for seed in range(8)]
    second = copy.copy(server)
    with second_router(folder, *control, "--served-model-name", server.model) as second.url:
        with ThreadPoolExecutor(8) as pool:
            answers = pool.map(lambda via, p: via.complete(p, 30), [server, second] * 4, prompts)
        for prompt, answer in zip(prompts, answers, strict=True):
            assert_greedy(folder, prompt, answer)
        second.wait_until_idle()
        assert [w["id"] for w in second.workers()] == [w["id"] for w in server.workers()]


@pytest.mark.parametrize(
    ("command", "variables", "complaint"),
    [
        ("router", {"KVFERRY_SECRET": "another long secret"}, "refused the secret"),
        ("serve", SECRET, "choose another --control-address"),
    ],
)
def test_the_control_address_is_not_for_strangers(
    server, control, tiny_model, command, variables, complaint
):
    result = kvferry(command, tiny_model(), *control, "--port", 0, env=environment(**variables))
    assert complaint in the_one_error(result)
