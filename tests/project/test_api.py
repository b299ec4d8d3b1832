import io
import subprocess
import sys

import psutil
import pytest

import kvferry
from tests.support.serving import alive, environment, wait_for

ABANDON = """
import sys, time, kvferry
with kvferry.Cluster(sys.argv[1], device="cpu", prefill=0):
    time.sleep(600)
"""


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
