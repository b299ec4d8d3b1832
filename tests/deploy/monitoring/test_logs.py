"""A log that is full, paused or closed holds nobody up, and what it lost is counted."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import urllib.request

import pytest

from deploy.log_stream import BACKLOG_BYTES, LogStream
from deploy.runtime.rank_process import LOG_VARIABLE, RankProcess
from tests.support.serving import COMMAND, PATIENCE_S, environment, wait_for

LINE = "x" * 999 + "\n"
FLOOD = 2 * BACKLOG_BYTES // len(LINE)


def fill(pipe):
    os.set_blocking(pipe, False)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(pipe, b"\n" * 4096)
    os.set_blocking(pipe, True)


@pytest.mark.parametrize("blocking", [True, False])
def test_after_a_pause_every_line_has_arrived_in_order_or_is_counted(blocking):
    reader, writer = os.pipe()
    os.set_blocking(writer, blocking)
    dropped = []
    stream = LogStream(writer, "lost {}".format, dropped.append)
    for number in range(FLOOD):
        print(number, LINE, end="", file=stream)
    numbers, lost = [], 0
    with open(reader) as log:
        while len(numbers) + lost < FLOOD:
            first, second = log.readline().split()
            if first == "lost":
                lost += int(second)
            else:
                assert second == LINE.strip()
                numbers.append(int(first))
    os.close(writer)
    assert numbers == sorted(set(numbers))
    assert 0 < lost == sum(dropped) == FLOOD - len(numbers)


def test_a_file_that_fills_up_within_a_line_goes_on_with_whole_lines(tmp_path):
    program = """if True:
        import resource, sys
        from deploy.logs import protect_output
        protect_output("router", "json")
        unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (8, unlimited[1]))
        print("first\\nsecond\\nthird")
        sys.stdout.drain(60)
        resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
        print("fourth")
        sys.stdout.drain(60)
        sys.exit("the last word")
    """
    with open(tmp_path / "log", "w") as log:
        subprocess.run([sys.executable, "-c", program], stdout=log, stderr=log, env=environment())
    *lines, notice, last = (tmp_path / "log").read_text().splitlines()
    assert (lines, last) == (["first", "se", "fourth"], "the last word")
    assert json.loads(notice)["message"].startswith("2 log lines were dropped")


@pytest.mark.parametrize("fault", ["full", "paused", "unread", "closed"])
def test_a_router_serves_and_stops_whatever_becomes_of_its_log(tiny_model, fault):
    with contextlib.ExitStack() as stack:
        reader, writer = os.pipe()
        stack.callback(os.close, writer)
        fill(writer)
        if fault == "unread":
            os.close(reader)
        else:
            stack.callback(os.close, reader)
        log = stack.enter_context(open("/dev/full", "w")) if fault == "full" else writer
        no_controller = stack.enter_context(socket.socket())
        no_controller.bind(("127.0.0.1", 0))
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        address = f"127.0.0.1:{no_controller.getsockname()[1]}"
        command = [*COMMAND, "router", tiny_model(), f"--port={port}", "--control-address", address]
        if fault == "closed":
            command = ["sh", "-c", 'exec "$@" >&- 2>&-', "sh", *command]
        env = environment(KVFERRY_SECRET="s" * 16)
        router = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log, env=env))
        stack.callback(router.kill)

        def ask(path, body=None):
            assert router.poll() is None
            url = f"http://127.0.0.1:{port}{path}"
            with contextlib.suppress(OSError), urllib.request.urlopen(url, body, PATIENCE_S) as got:
                return got.read().decode()

        def dropped():
            return float(re.search(r"\n\w+_dropped_log_lines_total (.*)", ask("/metrics"))[1])

        wait_for(lambda: ask("/health"), "the router")
        for _ in range(10):
            assert json.loads(ask("/tokenize", b'{"prompt": "abc"}'))["count"] == 3
        wait_for(lambda: dropped() == 0 if fault == "paused" else dropped() > 10, "the count")
        router.send_signal(signal.SIGTERM)
        assert router.wait(PATIENCE_S) == 0


def test_a_rank_runs_on_while_its_pods_log_is_paused(tmp_path, capfd):
    """Python runs sitecustomize first, so this rank does nothing but write, and then exits."""
    program = f"import os\nfor _ in range(500): os.write(1, {LINE.encode()})\nos._exit(7)"
    (tmp_path / "sitecustomize.py").write_text(program)
    os.mkfifo(tmp_path / "log")
    with open(os.open(tmp_path / "log", os.O_RDONLY | os.O_NONBLOCK)) as log:
        env = {"PYTHONPATH": str(tmp_path), LOG_VARIABLE: str(tmp_path / "log")}
        rank = RankProcess([], "secret", "text", env)
        assert wait_for(lambda: rank.tell(b"").ending, "its end").startswith("exit status 7")
        rank.stop()
        os.set_blocking(log.fileno(), True)
        assert [log.readline() for _ in range(500)] == [LINE] * 500
