"""Runs `kvferry serve` as a child, so that the caller's process loads neither Ray nor torch."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any, TextIO

import yaml

from deploy.runtime.launcher import python_path
from kvferry.config_file import check_settings, overlay, read_config
from kvferry.parent import PIPE_VARIABLE
from protocol.cluster import parse_cluster_config
from protocol.errors import ConfigError, KvferryError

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
        self._url = ""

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
        """Return when the cluster is ready, or raise KvferryError with the reason why it failed."""
        if self._process:
            raise KvferryError("the cluster is running already")
        pipe, child_end = os.pipe()
        with (
            open(pipe, "rb") as startup,
            tempfile.NamedTemporaryFile("w", prefix="kvferry-", suffix=".yaml") as file,
        ):
            try:
                yaml.safe_dump(self._settings, file)
                file.flush()
                self._start(file.name, child_end)
            finally:
                os.close(child_end)
            try:
                # This needs no deadline, because the child ends if its start-up stalls.
                outcome = json.loads(startup.read() or "{}")
            except BaseException:
                self._stop()
                raise
        if "url" not in outcome:
            status = self._stop()
            raise KvferryError(outcome.get("failure", f"kvferry serve ended with status {status}"))
        self._url = outcome["url"]
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def _start(self, config_file: str, pipe: int) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-m", "kvferry", "serve", "--config", config_file],
            env=os.environ | {PIPE_VARIABLE: str(pipe), "PYTHONPATH": python_path()},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[pipe],
            errors="replace",
            start_new_session=True,  # Ctrl-C goes only to the caller, who may catch it.
        )
        output = self._process.stdout
        self._reader = threading.Thread(target=self._relay_log, args=[output], daemon=True)
        self._reader.start()

    def _stop(self) -> int:
        process, self._process, self._url = self._process, None, ""
        assert process and process.stdin
        with contextlib.suppress(BrokenPipeError), process.stdin:
            process.stdin.write("\n")  # Closing is not enough: the caller's forks hold it open.
        try:
            process.wait(self._config.drain_grace_s + _CLEAN_UP_S)
        except subprocess.TimeoutExpired:
            process.kill()
        self._reader.join(_CLEAN_UP_S)
        return process.wait()

    def _relay_log(self, output: TextIO) -> None:
        with output:
            for line in output:
                with contextlib.suppress(OSError, ValueError):  # A closed log must not block it.
                    print(line, end="", file=self._log or sys.stderr, flush=True)
