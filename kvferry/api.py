"""Runs `kvferry serve` as a child, so that the caller's process loads neither Ray nor torch."""

import contextlib
import os
import re
import select
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any, TextIO

import yaml

from deploy.runtime.launcher import python_path
from kvferry.config_file import check_settings, overlay, read_config
from protocol.cluster import parse_cluster_config
from protocol.errors import ConfigError, KvferryError

_CHILD_VARIABLE = "KVFERRY_ENDS_WITH_STDIN"
_READY = re.compile(r"Ready in \d+ s: .+ at (http://\S+),")
_CLEAN_UP_S = 60.0


class Cluster:
    """A cluster that serves the OpenAI API at `url` for the length of a `with` block.

        with kvferry.Cluster("Qwen/Qwen3-0.6B", decode={"workers": 2}) as cluster:
            client = openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="none")

    `settings` are the keys of a config file, and override those of the file `config`. The port is
    a free one unless it is set. The cluster's log goes to `log`, or else to standard error.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        config: str | os.PathLike[str] | None = None,
        log: TextIO | None = None,
        **settings: Any,
    ) -> None:
        stored = {"port": 0} | (read_config(Path(config)) if config else {})
        self._settings = overlay(stored, check_settings(settings | {"model": model}))
        if "model" not in self._settings:
            raise ConfigError("name a model, or a config file that sets `model`")
        self._config = parse_cluster_config(self._settings)
        self._log = log
        self._process: subprocess.Popen[str] | None = None
        self._url = self._failure = ""

    @property
    def url(self) -> str:
        """The server's root, without /v1."""
        if not self._url:
            raise KvferryError("the cluster is not running: use it in a `with` block")
        return self._url

    @property
    def model(self) -> str:
        """The name that requests must give."""
        return self._config.served_model_name or self._config.model

    def __enter__(self) -> "Cluster":
        """Returns when the cluster is ready. Raises KvferryError with the reason if it fails."""
        if self._process:
            raise KvferryError("the cluster is running already")
        self._failure = ""
        settled = threading.Event()
        with tempfile.NamedTemporaryFile("w", prefix="kvferry-", suffix=".yaml") as file:
            yaml.safe_dump(self._settings, file)
            file.flush()
            self._process = subprocess.Popen(
                [sys.executable, "-m", "kvferry", "serve", "--config", file.name],
                env=os.environ | {_CHILD_VARIABLE: "1", "PYTHONPATH": python_path()},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                start_new_session=True,  # Ctrl-C is for the caller, who may catch it
            )
            self._reader = threading.Thread(
                target=self._read, args=(self._process.stdout, settled), daemon=True
            )
            self._reader.start()
            try:
                settled.wait()  # the child has the deadlines: it ends if start-up stalls
            except BaseException:
                self._stop()
                raise
        if not self._url:
            status = self._stop()
            raise KvferryError(self._failure or f"kvferry serve ended with status {status}")
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def _stop(self) -> int:
        process, self._process, self._url = self._process, None, ""
        assert process and process.stdin
        with contextlib.suppress(BrokenPipeError), process.stdin:
            process.stdin.write("\n")  # closing is not enough: the caller's forks hold it open
        try:
            process.wait(self._config.drain_grace_s + _CLEAN_UP_S)
        except subprocess.TimeoutExpired:
            process.kill()
        self._reader.join(_CLEAN_UP_S)
        return process.wait()

    def _read(self, output: TextIO, settled: threading.Event) -> None:
        with output:
            for line in output:
                with contextlib.suppress(OSError, ValueError):  # a closed log must not block it
                    print(line, end="", file=self._log or sys.stderr, flush=True)
                if settled.is_set():
                    continue
                if ready := _READY.search(line):
                    self._url = ready[1]
                    settled.set()
                elif line.startswith("Error: "):  # the last is ours: a library may print one too
                    self._failure = line.removeprefix("Error: ").strip()
                elif self._failure:
                    self._failure += f"\n{line.rstrip()}"
        settled.set()


def follow_parent() -> None:
    """Ends the child of a Cluster when its input has a line or closes, or its parent is gone."""

    def wait(parent: int) -> None:
        while os.getppid() == parent and not select.select([0], [], [], 1)[0]:
            pass
        os.kill(os.getpid(), signal.SIGTERM)

    if os.environ.pop(_CHILD_VARIABLE, None):
        threading.Thread(target=wait, args=[os.getppid()], daemon=True).start()
