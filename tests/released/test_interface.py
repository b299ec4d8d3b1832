"""A program that was written against a release keeps working."""

import importlib.metadata

import pytest

from tests.released import chart, interface
from tests.released.compare import lost, narrowed
from tests.released.interface import read


def test_the_first_release_is_guarded():
    assert "c4dd7a5" in [release.name for release in interface.RELEASES]


@pytest.mark.parametrize("name", interface.SCHEMAS)
def test_what_was_accepted_still_is_and_keeps_its_default(release, name):
    assert narrowed(read(release, name), interface.SCHEMAS[name]()) == []


def test_the_kvferry_command_is_installed():
    project = (interface.ROOT / "pyproject.toml").read_text()
    target = project.partition('\nkvferry = "')[2].partition('"')[0]
    assert callable(importlib.metadata.EntryPoint("kvferry", target, "console_scripts").load())


def test_documented_modules_run_and_keep_their_flags(release):
    old = read(release, "modules")
    new = {module: interface.module_flags(module) for module in old}
    assert narrowed({"properties": old}, {"properties": new}) == []


def test_the_source_still_names_each_documented_variable(release):
    source = interface.source_text()
    assert [name for name in read(release, "variables") if f'"{name}"' not in source] == []


def test_worker_metrics_keep_their_names_types_and_labels(release):
    old = read(release, "worker-metrics")
    assert lost(old["metrics"], interface.worker_metrics(old["status"])) == []


def test_the_chart_keeps_its_defaults(release):
    old = read(release, "helm-installs")["defaults"]["values"]
    assert lost(old, interface.helm_defaults()) == []


def test_old_helm_values_reach_the_same_objects(release):
    installs = read(release, "helm-installs")
    old = {name: install["objects"] for name, install in installs.items()}
    new = {name: chart.objects(chart.manifests(installs[name]["values"])) for name in installs}
    assert lost(old, new) == []
