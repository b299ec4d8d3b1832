"""Downloads through the hub's real client, from a server on loopback that can stall."""

import contextlib
import hashlib
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from deploy import download
from protocol.cluster import ClusterConfig
from tests.support.serving import PATIENCE_S, Server, environment, wait_for

MODEL, COMMIT, WEIGHTS = "somebody/tiny", "c" * 40, "model.safetensors"
FETCH = """
import sys
from deploy import download
from protocol.cluster import ClusterConfig
from protocol.errors import ConfigError

download._WATCH_S = 0.01
try:
    download.fetch_weights(*download.pin_model(ClusterConfig(model=sys.argv[1])))
except ConfigError as error:
    sys.exit(str(error))
"""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        if "gated" in path:
            return self.reply(b"", 403, {"X-Error-Code": "GatedRepo"})
        if "/tree/" in path:
            entries = [
                {"type": "file", "path": name, "size": len(data), "oid": etag(data)}
                for name, data in hub.files.items()
            ]
            return self.reply(json.dumps(entries).encode())
        if path.startswith("/api/"):
            return self.reply(json.dumps({"id": MODEL, "sha": COMMIT}).encode())
        data = hub.files[path.partition(f"/resolve/{COMMIT}/")[2]]
        return self.reply(data, 200, {"ETag": etag(data), "X-Repo-Commit": COMMIT})

    do_HEAD = do_GET

    def reply(self, body, status=200, headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            if self.path.endswith(WEIGHTS):
                self.server.flowing.wait()
            with contextlib.suppress(ConnectionError):
                self.wfile.write(body)

    def log_message(self, *_):
        pass


def etag(data):
    return hashlib.sha1(data).hexdigest()


class Hub(ThreadingHTTPServer):
    """Holds the weights back until `flowing` is set."""

    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files = {"config.json": b"{}", WEIGHTS: os.urandom(1 << 16)}
        self.flowing, self.clients = threading.Event(), []
        self.repository = home / "hub/models--somebody--tiny"
        self.snapshot = self.repository / "snapshots" / COMMIT
        self.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DOWNLOAD_TIMEOUT": str(int(PATIENCE_S)),
            "NO_PROXY": "127.0.0.1",
        }

    def fetch(self, model=MODEL, **variables):
        command, env = [sys.executable, "-c", FETCH, model], environment() | self.env | variables
        self.clients.append(subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True))
        return self.clients[-1]

    def partial_weights(self):
        return set(self.repository.glob(f"blobs/{etag(self.files[WEIGHTS])}*.incomplete"))


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.05], daemon=True).start()
        yield hub
        for client in hub.clients:
            client.kill()
            client.wait()
            client.stderr.close()
        hub.flowing.set()
        hub.shutdown()


def test_killed_downloads_never_add_up_and_the_last_leaves_only_the_model(hub):
    left = set()
    for _ in range(2):
        client = hub.fetch()
        left = wait_for(lambda left=left: hub.partial_weights() - left, "the download to begin")
        client.kill()
        client.wait()
        assert hub.partial_weights() == left
    hub.flowing.set()
    assert hub.fetch().wait(PATIENCE_S) == 0
    assert {name: (hub.snapshot / name).read_bytes() for name in hub.files} == hub.files
    blobs = {path.name for path in hub.repository.glob("blobs/*")}
    assert blobs == set(map(etag, hub.files.values()))


def test_a_stalled_download_is_spared_until_its_process_dies(hub, monkeypatch):
    def stall(config, names):
        waiting.set()
        client.wait()

    client, waiting = hub.fetch(), threading.Event()
    partial = wait_for(hub.partial_weights, "the download to begin")
    monkeypatch.setattr(download, "_WATCH_S", 0)
    monkeypatch.setattr(download, "_download", stall)
    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(download.fetch_weights, ClusterConfig(model=MODEL), hub.snapshot)
        waiting.wait(PATIENCE_S)
        spared = hub.partial_weights()
        client.kill()
        second.result()
    assert (spared, hub.partial_weights()) == (partial, set())


def test_a_file_that_grows_is_spared_where_locks_do_not_reach_other_nodes(tmp_path, monkeypatch):
    (blobs := tmp_path / "blobs").mkdir()
    growing, dead = blobs / "a.1.incomplete", blobs / "b.2.incomplete"
    resumable = blobs / "c.incomplete"  # Earlier versions of the client go on with such a file.
    for path in (growing, dead, resumable):
        path.write_bytes(b"x")
    monkeypatch.setattr(download, "_download", lambda config, names: None)
    with growing.open("ab", buffering=0) as file, monkeypatch.context() as patch:
        patch.setattr(download.time, "sleep", lambda _: file.write(b"x"))
        download.fetch_weights(ClusterConfig(model=MODEL), tmp_path / "snapshots" / COMMIT)
    assert set(blobs.iterdir()) == {growing, resumable}


@pytest.mark.slow
def test_a_server_that_is_stopped_removes_what_it_was_downloading(hub, tiny_model):
    small = [path for path in Path(tiny_model()).iterdir() if "safetensors" not in path.name]
    hub.files |= {path.name: path.read_bytes() for path in small}
    with Server(MODEL, "--prefill", 0, env=environment(**hub.env)):
        wait_for(hub.partial_weights, "the download to begin")
    assert not hub.partial_weights()


def test_a_gated_model_names_the_token(hub):
    assert "set HF_TOKEN" in hub.fetch("somebody/gated").communicate()[1]


def test_a_model_that_an_offline_cache_lacks_names_the_cache(hub):
    message = hub.fetch(HF_HUB_OFFLINE="1").communicate()[1]
    assert f"HF_HUB_OFFLINE is set while the hub's cache at {hub.repository.parent}" in message
