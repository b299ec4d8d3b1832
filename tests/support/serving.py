"""Runs the real `kvferry serve` command in a subprocess."""

import contextlib
import http.client
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]
COMMAND = (sys.executable, "-m", "kvferry")
PATIENCE_S = int(os.environ.get("TEST_PATIENCE_S", 300))  # an emulated machine needs more
# An old status may wait in the worker, in the controller and on its way to the router.
STATUS_HOPS = 3


def wait_for(condition, what, timeout=PATIENCE_S):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s in vain for {what}"
        time.sleep(0.1)
    return value


def alive(processes):
    def runs(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return list(filter(runs, processes))


def names(processes):
    """Of those that still run, as any may end between two looks."""
    for process in alive(processes):
        with contextlib.suppress(psutil.NoSuchProcess):
            yield process.name()


def environment(site="", **extra):
    """Lets a subprocess import this checkout, installed or not, and `site`'s sitecustomize.py."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH"), str(site)]))
    return os.environ | {"PYTHONPATH": path} | extra


def kvferry(*arguments, **options):
    """Runs any command to its end."""
    return subprocess.run(
        [*COMMAND, *map(str, arguments)],
        **{"env": environment(), "timeout": PATIENCE_S} | options,
        capture_output=True,
        text=True,
    )


def the_one_error(result):
    """The message of a command that failed as it should on bad input."""
    output = result.stdout + result.stderr
    errors = re.findall(r"^Error: (.*)", output, re.MULTILINE)
    assert result.returncode in (1, 2) and len(errors) == 1 and "Traceback" not in output, output
    assert result.stderr.rstrip().endswith(errors[0]), output
    return errors[0]


class Server:
    """Starts at once, on a free port. Leaving a `with` block stops it."""

    def __init__(self, model, *flags, always_hand_off=True, **options):
        """Left to itself, a quiet cluster would compute short prompts without a handoff."""
        placement = ("--min-remote-tokens", 0) if always_hand_off else ()
        self._start("serve", model, "--port", 0, *placement, *flags, **options)

    def _start(self, *arguments, command=COMMAND, env=None, cwd=None):
        self._log = tempfile.NamedTemporaryFile("a")  # noqa: SIM115
        self.process = subprocess.Popen(
            [*command, *map(str, arguments)],
            env=env or environment(),
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        self.stop()
        if failure:
            print(self.log)
        self._log.close()

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def wait_for_log(self, pattern, timeout=PATIENCE_S):
        def found():
            ended = self.process.poll() is not None
            match = re.search(pattern, self.log)
            assert match or not ended, f"kvferry serve ended:\n{self.log}"
            return match

        return wait_for(found, f"{pattern!r} in the log", timeout)

    def wait_until_ready(self, timeout=PATIENCE_S):
        self.model, self.url = self.wait_for_log(r"Ready in .*?: (.+) at (\S+),", timeout).groups()
        return self

    def client(self, **options):
        import openai

        defaults = {"api_key": "none", "max_retries": 0, "timeout": PATIENCE_S}
        return openai.OpenAI(base_url=f"{self.url}/v1", **defaults | options)

    def complete(self, prompt, max_tokens=8):
        """The greedy answer's token ids."""
        with self.client() as client:
            reply = client.completions.create(
                model=self.model,
                prompt=prompt,
                max_tokens=max_tokens,
                temperature=0,
                extra_body={"ignore_eos": True, "return_token_ids": True},
            )
        return reply.choices[0].token_ids

    @contextlib.contextmanager
    def post_unread(self, body):
        """Sends a completion request, and hangs up at the end of the block."""
        connection = http.client.HTTPConnection(self.url.removeprefix("http://"))
        with contextlib.closing(connection):
            connection.request("POST", "/v1/completions", json.dumps({"model": self.model} | body))
            yield

    def workers(self, role=None):
        """The entries of /v1/cluster, which are up to a second old."""
        with urllib.request.urlopen(f"{self.url}/v1/cluster", timeout=PATIENCE_S) as reply:
            return [w for w in json.load(reply)["workers"] if role in (None, w["role"])]

    def total(self, field, role=None):
        return sum(worker[field] for worker in self.workers(role))

    def wait_until_idle(self):
        """Afterwards the counters include everything that was asked before the call."""

        def turns():
            return {(w["id"], w["turns"]) for w in self.workers() if w["state"] == "ready"}

        def idle():
            return not any(w["running"] or w["pages"]["held"] for w in self.workers())

        for _ in range(STATUS_HOPS):
            seen = turns()
            wait_for(lambda seen=seen: seen.isdisjoint(turns()), "news of every worker")
        wait_for(idle, "every page to be released")

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def stop(self, how=signal.SIGINT):
        """Signals the process group, as a terminal does, and returns the exit status."""
        if self.process.poll() is None:
            os.killpg(self.process.pid, how)
        try:
            return self.process.wait(60)
        except subprocess.TimeoutExpired:
            self.process.kill()
            raise


@contextlib.contextmanager
def serve(model, *flags, **options):
    """Gives a Server that is ready."""
    with Server(model, *flags, **options) as server:
        yield server.wait_until_ready()
