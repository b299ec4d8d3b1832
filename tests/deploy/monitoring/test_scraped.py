"""A real Prometheus, with the config that we ship, watches a real cluster lose a worker."""

import contextlib
import json
import math
import os
import re
import signal
import socket
import subprocess
import threading
import time
import urllib.parse
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import yaml

from tests.support.serving import ROOT, kvferry, serve, wait_for

RULES = ROOT / "deploy/prometheus/alerts.yml"
VARIABLES = {"$cluster": "local", "$__rate_interval": "10m"}
# Whatever the model answers, its tokens have been seen before, so there are drafts.
PROMPT = list(range(10, 50)) + [7] * 8
REPEATS = {"logit_bias": {"7": 100}, "temperature": 0}


def get(url):
    with urllib.request.urlopen(url, timeout=60) as reply:
        return reply.read().decode()


class Prometheus:
    def __init__(self, port):
        self._api = f"http://127.0.0.1:{port}/api/v1"

    def ask(self, path, **parameters):
        return json.loads(get(f"{self._api}/{path}?{urllib.parse.urlencode(parameters)}"))["data"]

    def values(self, query):
        """A quotient of no events is NaN, which Grafana draws as no data."""
        values = [float(row["value"][1]) for row in self.ask("query", query=query)["result"]]
        return list(filter(math.isfinite, values))

    def wait_for(self, query):
        def answered():
            with contextlib.suppress(OSError):  # it is starting
                return self.values(query)

        return wait_for(answered, query)


@contextlib.contextmanager
def run_prometheus(folder, router_url):
    config = (ROOT / "deploy/prometheus/prometheus.yml").read_text()
    config = config.replace("127.0.0.1:8000", router_url.removeprefix("http://"))
    (folder / "prometheus.yml").write_text(config.replace(": 5s", ": 1s"))
    (folder / "alerts.yml").symlink_to(RULES)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    with subprocess.Popen([*command, f"--web.listen-address=127.0.0.1:{port}"], cwd=folder) as run:
        try:
            yield Prometheus(port)
        finally:
            run.kill()


@pytest.fixture(scope="module")
def watched(promtool, tiny_model, tmp_path_factory):
    flags = "--speculative-tokens", 2, "--kv-cache-tokens", 4096, "--api-key", "key"
    flags += "--min-remote-tokens", 0  # The transport's panels need handoffs.
    flags += "--min-fetch-tokens", 16, "--fetch-timeout-s", 300, "--kv-offloading-size", 0.02
    with (
        serve(tiny_model(), *flags, "--device", "cpu", "--log-format", "json") as server,
        run_prometheus(tmp_path_factory.mktemp("prometheus"), server.url) as prometheus,
        server.client(api_key="key") as client,
        ThreadPoolExecutor(2) as pool,
    ):
        done = threading.Event()

        def complete(**options):
            return client.completions.create(model=server.model, **REPEATS, **options)

        def load(first):
            while not done.wait(0.2):
                first = (first + 2) % 200
                complete(prompt=[*PROMPT[:32], first, *PROMPT], max_tokens=12)

        prometheus.wait_for("count(up == 1) == 3")
        clients = [pool.submit(load, first) for first in range(2)]
        try:
            (victim,) = [
                w
                for w in client.get("/cluster", cast_to=object)["workers"]
                if w["role"] == "decode"
            ]
            stream = complete(prompt=PROMPT, max_tokens=900, stream=True)
            next(stream)
            os.kill(victim["pid"], signal.SIGKILL)
            assert list(stream)[-1].choices[0].finish_reason == "length"
            successor = 'kvferry_worker_handoffs_total{role="decode"}'
            prometheus.wait_for('kvferry_worker_tokens_generated_total{role="decode"} > 800')
            prometheus.wait_for(f"delta({successor}[3s]) > 0")
            ids = {"return_token_ids": True}
            answer = complete(prompt=PROMPT[::-1], max_tokens=40, extra_body=ids).choices[0]
            complete(prompt=PROMPT[::-1] + answer.token_ids + PROMPT, max_tokens=1)
            prometheus.wait_for("kvferry_worker_fetches_total > 0")
            for first in *range(6), 0:
                complete(prompt=[first] * 900, max_tokens=1)
            prometheus.wait_for("kvferry_worker_reloads_total > 0")
        finally:
            done.set()
        for each in clients:
            each.result()
        # Short requests fit between two scrapes, so an idle gauge would not show that all is seen.
        prometheus.wait_for(f"min(timestamp(up)) > {time.time()}")
        yield SimpleNamespace(server=server, prometheus=prometheus)


def test_every_dashboard_query_returns_data(watched):
    for path in ROOT.glob("deploy/grafana/*.json"):
        for panel in json.loads(path.read_text())["panels"]:
            for target in [] if panel["type"] == "row" else panel["targets"]:
                query = re.sub(r"\$\w+", lambda name: VARIABLES[name[0]], target["expr"])
                assert watched.prometheus.values(query), f"{panel['title']}: {query}"
    clusters = watched.prometheus.ask("label/cluster/values", **{"match[]": "kvferry_router_ready"})
    assert clusters == ["local"]


def test_the_fault_shows_and_adds_no_target(watched):
    values = watched.prometheus.values
    assert values('increase(kvferry_router_worker_restarts_total{role="decode"}[10m]) > 0')
    assert values("sum(kvferry_router_worker_restarts_total)") == [1]
    assert values('kvferry_router_migrations_total{cause="worker_lost"} > 0')
    assert values('sum(kvferry_router_requests_total{status!="200"})') == [0]
    matcher = {"match[]": 'up{job="kvferry-workers"}'}
    assert watched.prometheus.ask("label/instance/values", **matcher) == ["decode-0", "prefill-0"]


def test_the_stages_add_up_to_the_time_to_first_token(watched):
    stages = watched.prometheus.values("kvferry_router_first_token_stage_seconds_sum")
    (whole,) = watched.prometheus.values("kvferry_router_time_to_first_token_seconds_sum")
    assert len(stages) == 4 and min(stages) > 0
    assert sum(stages) == pytest.approx(whole, rel=0.05)


def test_the_reasons_add_up_to_the_tokens_that_no_cache_served(watched):
    values = watched.prometheus.values
    reasons = values("kvferry_router_computed_tokens_total")
    (asked,) = values("kvferry_router_prompt_tokens_total")
    (cached,) = values("kvferry_router_cached_tokens_total")
    assert len(reasons) == 4 and 0 < cached < asked
    assert sum(reasons) == asked - cached


@pytest.mark.parametrize("place", ["prefill-0", "decode-0"])
def test_status_has_the_hit_rates_that_prometheus_has(watched, place):
    def agree():
        table = kvferry("status", "--url", watched.server.url, "--api-key", "key", check=True)
        (share,) = watched.prometheus.values(
            f'kvferry_worker_cached_tokens_total{{instance="{place}"}}'
            " / kvferry_worker_prompt_tokens_total"
        )
        assert 0 < share < 1
        print(share, table.stdout)
        return re.search(rf"^{place}-\w+ +ready .* {share:.1%} *$", table.stdout, re.MULTILINE)

    # Each of the two hears of a worker's last request after a delay of its own.
    wait_for(agree, "the two hit rates to agree")


def test_the_alerts_read_series_that_exist(watched):
    (group,) = yaml.safe_load(RULES.read_text())["groups"]
    for rule in group["rules"]:
        for selector in re.findall(r"\b(?:kvferry_\w+|up)(?:\{.*?\})?", rule["expr"]):
            assert watched.prometheus.values(selector), selector
    (loaded,) = watched.prometheus.ask("rules")["groups"]
    assert {(rule["health"], rule["state"] == "firing") for rule in loaded["rules"]} == {
        ("ok", False)
    }


def test_promtool_passes_every_page_and_the_manual_has_every_series(watched, promtool):
    manual = (ROOT / "docs/reference.md").read_text()
    targets = watched.prometheus.ask("targets")["activeTargets"]
    assert len(targets) == 3
    for target in targets:
        page = get(target["scrapeUrl"])
        promtool("check", "metrics", stdin=page)
        for name in re.findall(r"# TYPE kvferry_(?:router|worker)_(\w+)", page):
            assert name.endswith("_created") or re.search(f"`{name}[`{{]", manual), name


def test_every_process_logs_json(watched):
    sources = {json.loads(line)["source"] for line in watched.server.log.splitlines()}
    assert {source.partition("-")[0] for source in sources} >= {
        "router",
        "controller",
        "prefill",
        "decode",
    }


@pytest.mark.slow
def test_prometheus_finds_every_data_parallel_rank(promtool, tiny_model, tmp_path):
    flags = "--device", "cpu", "--decode-dp", 2, "--policy", "round-robin"
    with (
        serve(tiny_model("qwen3-moe"), *flags) as server,
        run_prometheus(tmp_path, server.url) as prometheus,
    ):
        for _ in range(2):
            server.complete(PROMPT, max_tokens=8)
        for rank in range(2):
            prometheus.wait_for(
                f'kvferry_worker_tokens_generated_total{{instance="decode-0.{rank}"}} == 8'
            )
