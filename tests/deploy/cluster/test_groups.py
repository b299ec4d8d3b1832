"""Workers of several ranks under Ray."""

import contextlib
import ctypes
import json
import os
import re
import signal
import time

import psutil
import pytest

from tests.support.oracle import assert_greedy, random_prompt
from tests.support.serving import alive, kvferry, serve, the_one_error, wait_for
from tests.support.streams import under_load

PTRACE_SEIZE = 0x4206


@contextlib.contextmanager
def slow_to_exit(pid):
    """As with a GPU. A parent hears of a traced child's end only after the tracer has."""
    assert ctypes.CDLL(None).ptrace(PTRACE_SEIZE, pid, None, None) == 0
    yield
    time.sleep(2)
    os.waitpid(pid, 0)


def assert_the_group_is_replaced(server, folder, how, reason, role="decode"):
    [worker] = server.workers(role)
    ranks = [psutil.Process(pid) for pid in worker["pids"]]
    with under_load(server, folder):
        with slow_to_exit(ranks[1].pid) if how == signal.SIGKILL else contextlib.nullcontext():
            ranks[1].send_signal(how)
        assert re.search(reason, server.wait_for_log(f"{worker['id']} failed.*\n")[0])
        wait_for(lambda: not alive(ranks), "every rank to end")
    bundle = json.loads(kvferry("status", "--bundle", "--url", server.url).stdout)
    incident = bundle["incidents"][-1]
    assert [rank["pid"] for rank in incident["ranks"]] == worker["pids"]
    assert incident["ranks"][1]["process"] == {signal.SIGSTOP: "stopped"}.get(how, how.name)
    assert not server.workers(role)[0]["last_crashed"]


def test_a_group_serves_and_is_replaced_whole_when_a_rank_dies(tiny_model):
    folder, prompts = tiny_model("qwen3-moe"), [random_prompt(length) for length in (40, 9)]
    flags = ("--prefill-tp", 2, "--decode-dp", 2, "--policy", "round-robin")
    with serve(folder, *flags, "--device", "cpu", "--kv-cache-tokens", 2048) as server:
        for prompt in prompts:
            assert_greedy(folder, prompt, server.complete(prompt))
        server.wait_until_idle()
        prefill, decode = server.workers()
        assert len({*prefill["pids"], *decode["pids"]}) == 4
        assert [rank["handoffs"] for rank in decode["ranks"]] == [1, 1]
        assert prefill["kv_bytes_sent"] == decode["kv_bytes_received"] == (39 + 8) * 768
        for role in "decode", "prefill":
            assert_the_group_is_replaced(server, folder, signal.SIGKILL, "rank 1: .*SIGKILL", role)


@pytest.mark.slow
def test_groups_of_schedulers_switch_roles_and_are_replaced_when_a_rank_hangs(tiny_model):
    folder = tiny_model("qwen3-moe")
    with serve(folder, "--prefill-dp", 2, "--decode-dp", 2, "--device", "cpu") as server:
        before = [worker["pids"] for worker in server.workers()]
        with under_load(server, folder):
            for prefill in (0, 1):
                sizes = ("--prefill", prefill, "--decode", 2 - prefill)
                kvferry("scale", *sizes, "--url", server.url, check=True)
        assert [worker["pids"] for worker in server.workers()] == before
        assert_the_group_is_replaced(server, folder, signal.SIGSTOP, "rank 1: it hung for 10 s")


def test_a_size_that_does_not_divide_the_model_is_refused_with_those_that_do(tiny_model):
    refusal = the_one_error(kvferry("serve", tiny_model(), "--port", 0, "--decode-tp", 3))
    assert "--decode-tp can be 1, 2 or 4" in refusal
