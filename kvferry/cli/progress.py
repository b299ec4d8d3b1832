"""What `kvferry serve` shows: its log, and on a terminal a spinner until it is ready."""

import json
import logging
import re
import shlex
import sys
import time

from rich.console import Console
from rich.text import Text

from deploy.logs import as_json_line
from protocol.admin import API_KEY_VARIABLE
from protocol.cluster import ClusterConfig
from protocol.status import ClusterState, WorkerStatus

_ANY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_COUNT = re.compile(r" [(\d].*")

log = logging.getLogger(__name__)


class StartupProgress(logging.Handler):
    """A log handler that also shows each worker's stage, and says when the cluster is ready."""

    def __init__(self, config: ClusterConfig) -> None:
        super().__init__()
        self._json = config.log_format == "json"
        self._console = Console(stderr=True)
        self._spinner = self._console.status("finding the model")
        self._began = time.monotonic()
        self._told: dict[str, str] = {}
        self._ready = False

    def __enter__(self) -> "StartupProgress":
        if not self._json:
            self._spinner.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._spinner.stop()

    def emit(self, record: logging.LogRecord) -> None:
        self.line(self.format(record))

    def relay(self, text: str) -> None:
        self.line(as_json_line(text, "ray") if self._json else text)

    def line(self, text: str) -> None:
        if self._ready or self._json:  # This runs on the router's thread, and rich is slow.
            sys.stderr.write(f"{text}\n")
        else:
            self._console.print(Text(text), soft_wrap=True)

    def starting(self, config: ClusterConfig, address: tuple[str, int]) -> None:
        host = _ANY_ADDRESS.get(address[0], address[0])
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{address[1]}"
        self._config = config
        stage = f"joining Ray at {config.ray_address}" if config.ray_address else "starting Ray"
        self._spinner.update(Text(stage))
        log.info("listening on %s, and %s", self.url, stage)

    def update(self, state: ClusterState) -> None:
        workers = state.membership.workers
        news = {worker.id: _describe(worker) for worker in workers}
        for worker_id, text in news.items():
            if not text or text == self._told.get(worker_id):
                continue
            if self._json:
                log.info("%s: %s", worker_id, text)
            else:
                self.line(f"{time.strftime('%H:%M:%S')} INFO {worker_id}: {text}")
        self._told = news
        if self._ready:
            return
        if state.phase == "ready":
            self._ready = True
            self._spinner.stop()
            if self._json:
                log.info(self._invitation(workers).strip().partition(" Try:")[0])
            else:
                print(self._invitation(workers), flush=True)
        else:
            stages = [f"{w.id}: {w.detail}" for w in workers if w.state != "ready"]
            self._spinner.update(Text("\n  ".join(stages) or "verifying the first transfers"))

    def _invitation(self, workers: list[WorkerStatus]) -> str:
        name = self._config.served_model_name
        limit = min(worker.model.max_model_len for worker in workers if worker.model)
        body = {"model": name, "prompt": "The capital of France is", "max_tokens": 16}
        needs_key = self._config.api_key or self._config.tenants_file
        key = f' -H "Authorization: Bearer ${API_KEY_VARIABLE}"' if needs_key else ""
        return (
            f"\nReady in {time.monotonic() - self._began:.0f} s: {name} at {self.url}, "
            f"up to {limit:,} tokens a request. Try:\n\n"
            f"  curl {self.url}/v1/completions -H 'Content-Type: application/json'{key} "
            f"-d {shlex.quote(json.dumps(body))}\n"
        )


def _describe(worker: WorkerStatus) -> str:
    if worker.state == "ready":
        pool = f"a pool of {worker.kv_cache_tokens:,} tokens"
        return f"ready on {worker.device} as process {worker.pid}, with {pool}"
    if worker.state == "draining":
        return "draining"
    # The controller says why a worker failed, and a stage's count changes too often for a log.
    return "" if worker.state == "failed" else _COUNT.sub("", worker.detail)
