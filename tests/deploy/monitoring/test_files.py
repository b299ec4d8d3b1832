"""The dashboards, the rules and the compose file, with no cluster."""

import json
import logging
import re
import runpy

import pytest
import yaml

from deploy.logs import as_json_line, log_to
from tests.support.serving import ROOT

DEPLOY = ROOT / "deploy"


def load(path):
    return yaml.safe_load((DEPLOY / path).read_text())


@pytest.mark.filterwarnings("ignore:Prefer using dashboardv2")  # which older Grafanas cannot read
def test_the_dashboards_are_what_the_builder_gives():
    built = runpy.run_path(DEPLOY / "grafana/build.py")["dashboards"]()
    saved = {path.name: path.read_text() for path in DEPLOY.glob("grafana/*.json")}
    assert saved == built, "run: python deploy/grafana/build.py"


def test_promtool_passes_the_config_and_the_alert_tests(promtool):
    promtool("check", "config", DEPLOY / "prometheus/prometheus.yml")
    promtool("test", "rules", DEPLOY / "prometheus/alerts_test.yml")


def test_every_alert_has_a_test_and_a_runbook_entry():
    (group,) = load("prometheus/alerts.yml")["groups"]
    alerts = [rule["alert"] for rule in group["rules"]]
    tests = (DEPLOY / "prometheus/alerts_test.yml").read_text()
    assert set(re.findall(r'alertname="(\w+)"', tests)) == set(alerts)
    assert re.findall(r"### (Kvferry\w+)", (ROOT / "docs/monitoring.md").read_text()) == alerts
    for name in ("runbook", "runbook_url"):
        links = [rule["annotations"][name] for rule in group["rules"]]
        assert links == [f"docs/monitoring.md#{alert.lower()}" for alert in alerts]


def test_every_alert_keeps_its_namespace():
    """Alertmanager routes by it, and two namespaces may each have a cluster of one name."""
    groupings = re.findall(r"\bby \((.*?)\)", (DEPLOY / "prometheus/alerts.yml").read_text())
    assert groupings and all("namespace" in labels for labels in groupings)


def test_the_compose_file_agrees_with_what_it_mounts():
    services = load("compose.yaml")["services"]
    prometheus, grafana = services["prometheus"], services["grafana"]
    assert prometheus["network_mode"] == grafana["network_mode"] == "host"

    def outside(service, path):
        mounts = [volume.split(":")[:2] for volume in service["volumes"]]
        (found,) = [path.replace(to, source) for source, to in mounts if path.startswith(to)]
        return found

    flags = dict(flag.split("=") for flag in prometheus["command"])
    assert load(outside(prometheus, flags["--config.file"]))["scrape_configs"]
    provisioning = outside(grafana, "/etc/grafana/provisioning")
    (source,) = load(f"{provisioning}/datasources/prometheus.yml")["datasources"]
    assert source["url"] == f"http://{flags['--web.listen-address']}"
    (provider,) = load(f"{provisioning}/dashboards/kvferry.yml")["providers"]
    assert (DEPLOY / outside(grafana, provider["options"]["path"]) / "overview.json").exists()


def test_a_json_log_keeps_a_traceback_on_one_line(monkeypatch, capsys):
    monkeypatch.setattr(logging, "basicConfig", lambda **_: None)
    monkeypatch.setattr(logging, "captureWarnings", lambda _: None)
    monkeypatch.setattr("deploy.logs.PACKAGES", ())
    log_to(handler := logging.StreamHandler(), "decode-0", "json")
    logger = logging.Logger("engine")
    logger.addHandler(handler)
    logger.error('a "%s"\nb', "ferry", exc_info=ValueError("sunk"))
    (line,) = capsys.readouterr().err.splitlines()
    record = json.loads(line)
    assert record.pop("time").endswith("+00:00")
    assert record == {
        "level": "ERROR",
        "source": "decode-0",
        "logger": "engine",
        "message": 'a "ferry"\nb',
        "exception": "ValueError: sunk",
    }
    assert as_json_line(line, "ray") == line
    for text in "100% plain", "42", "{half":
        assert json.loads(as_json_line(text, "ray"))["message"] == text
