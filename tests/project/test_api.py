import io
import os
import subprocess
import sys
import urllib.request

import psutil
import pytest

import kvferry
from tests.support.serving import alive, environment, wait_for

ABANDON = """
import sys, time, kvferry
with kvferry.Cluster(sys.argv[1], device="cpu", prefill=0):
    time.sleep(600)
"""
MISLEADING_LOG = "Ready in 1 s: m at http://decoy, up to 9 tokens\nError: a decoy\n"


@pytest.fixture
def misleading_log(tmp_path_factory, monkeypatch):
    """Makes `kvferry serve` write MISLEADING_LOG, and nothing of its real log."""
    folder = tmp_path_factory.mktemp("site")
    (folder / "sitecustomize.py").write_text(
        "import os, sys\n"
        "if 'serve' in sys.orig_argv:\n"
        f"    os.write(1, {MISLEADING_LOG.encode()})\n"
        "    for output in 1, 2: os.dup2(os.open(os.devnull, os.O_WRONLY), output)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    return io.StringIO()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "m", "max_modle_len": 9}, "^max_modle_len .* did you mean max_model_len"),
        ({"model": "m", "decode": {"workers": 0}}, "must be at least 1"),
        ({"model": "m", "dtype": object()}, "a setting must be"),
        ({}, "name a model"),
    ],
)
def test_bad_settings_are_refused_before_anything_starts(settings, message):
    with pytest.raises(kvferry.ConfigError, match=message):
        kvferry.Cluster(**settings)


def test_a_failed_start_raises_the_reason(tmp_path):
    cluster = kvferry.Cluster(tmp_path, log=io.StringIO())
    with pytest.raises(kvferry.KvferryError, match=r"^\S+ is not a model: it has no config.json$"):
        cluster.__enter__()
    with pytest.raises(kvferry.KvferryError, match="not running"):
        _ = cluster.url


def test_the_reason_for_a_failed_start_does_not_come_from_the_log(tmp_path, misleading_log):
    with pytest.raises(kvferry.KvferryError, match=r"it has no config\.json$"):
        kvferry.Cluster(tmp_path, log=misleading_log).__enter__()
    assert misleading_log.getvalue() == MISLEADING_LOG


def test_readiness_does_not_come_from_the_log(tiny_model, misleading_log):
    with kvferry.Cluster(tiny_model(), device="cpu", prefill=0, log=misleading_log) as cluster:
        assert cluster.url.startswith("http://127.0.0.1:")
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"{cluster.url}/ready", timeout=30) as reply:
            assert reply.status == 200
    assert misleading_log.getvalue() == MISLEADING_LOG


def test_a_cluster_ends_when_its_caller_is_killed(tiny_model):
    with subprocess.Popen([sys.executable, "-c", ABANDON, tiny_model()], env=environment()) as user:

        def once_ray_starts():
            found = psutil.Process(user.pid).children(recursive=True)
            return len(found) > 2 and found

        try:
            processes = wait_for(once_ray_starts, "Ray to start")
        finally:
            user.kill()
    wait_for(lambda: not alive(processes), "the cluster to end")
