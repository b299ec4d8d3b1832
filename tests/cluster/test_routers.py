"""A second router, in a process of its own, beside the one in `kvferry serve`."""

import contextlib
import copy
import re
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.oracle import assert_greedy, random_prompt
from tests.support.serving import COMMAND, environment, kvferry, serve, the_one_error

SECRET = {"KVFERRY_SECRET": "sixteen letters!"}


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


def test_two_routers_serve_one_cluster(tiny_model):
    folder = tiny_model()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        joining = (folder, "--control-address", f"127.0.0.1:{probe.getsockname()[1]}")
    prompts = [random_prompt(40, seed) for seed in range(8)]
    with (
        second_router(*joining) as url,
        serve(*joining, "--device", "cpu", env=environment(**SECRET)) as first,
    ):
        second = copy.copy(first)
        second.url = url
        with ThreadPoolExecutor(8) as pool:
            answers = pool.map(lambda via, p: via.complete(p, 30), [first, second] * 4, prompts)
        for prompt, answer in zip(prompts, answers, strict=True):
            assert_greedy(folder, prompt, answer)
        second.wait_until_idle()
        assert [w["id"] for w in second.workers()] == [w["id"] for w in first.workers()]

        stranger = environment(KVFERRY_SECRET="another long secret")
        refusal = the_one_error(kvferry("router", *joining, "--port", 0, env=stranger))
        assert "refused the secret" in refusal
        taken = the_one_error(kvferry("serve", *joining, "--port", 0, env=environment(**SECRET)))
        assert "choose another --control-address" in taken


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ((), "--control-address must name"),
        (("--control-address", "7000"), "must be HOST:PORT"),
        (("--control-address", "127.0.0.1:7000"), "needs the variable KVFERRY_SECRET"),
    ],
)
def test_a_router_that_cannot_join_says_why(tiny_model, flags, complaint):
    no_secret = environment(KVFERRY_SECRET="")
    assert complaint in the_one_error(
        kvferry("router", tiny_model(), "--port", 0, *flags, env=no_secret)
    )
