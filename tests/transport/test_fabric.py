"""Which paths `kvferry doctor` tests, and what it makes of a fabric, on stand-ins for GPUs."""

import pytest
from typer.testing import CliRunner

from kvferry.cli.app import app
from kvferry.doctor import checks
from kvferry.doctor.fabric import judge, survey_here
from protocol.cluster import parse_cluster_config
from protocol.config import TransportConfig
from protocol.errors import ConfigError, TransportError
from transport import survey
from transport.survey import used_paths

NODES = {"a": 8, "b": 8}


def cluster(prefill, decode=None, **settings):
    pools = {"prefill": prefill, "decode": decode or prefill}
    return parse_cluster_config({"model": "m", **pools, **settings})


@pytest.mark.parametrize(
    ("config", "from_gpu_1"),
    [
        (None, "b0 b1 b2 b3 b4 b5 b6 b7"),
        (cluster({"dp": 8}), "b0 b1 b2 b3 b4 b5 b6 b7"),
        (cluster({"dp": 8}, same_rail=True), "b1"),
        (cluster({"dp": 16}, same_rail=True), "b1"),
        (cluster({"dp": 8, "ranks_per_node": 4}, same_rail=True), "a5 b1 b5"),
        (cluster({"tp": 8, "ranks_per_node": 4}), "a5 b1 b5"),
        (cluster({"tp": 8}), "b1"),
        (cluster({"tp": 2, "dp": 4}), "b1 b3 b5 b7"),
        (cluster({"tp": 4}), "a5 b1 b5"),
        (cluster({"tp": 8}, {"dp": 8}), "b0 b1 b2 b3 b4 b5 b6 b7"),
        (cluster({"workers": 0}, {"tp": 8}), "b1"),
    ],
)
def test_the_paths_are_those_that_the_config_uses(config, from_gpu_1):
    paths = used_paths(NODES, config)
    reached = [f"{to.node}{to.gpu}" for writer, to in paths if writer[:2] == ("a", 1)]
    assert reached == from_gpu_1.split()
    assert len(paths) == 16 * len(reached)


class Peer:
    def __init__(self, end):
        self.end = end

    def call(self, *_):
        return f"nic{self.end.gpu}"

    def close(self):
        pass


@pytest.fixture
def wire(monkeypatch):
    """Gives a function that lays a fabric on which the paths work that its argument admits."""

    def wire(works):
        def measure(writer, target, _):
            if not works(writer.end, target.end):
                raise TransportError("retry counter exceeded")
            return {"ok": True, "backend": "mori", "gb_per_s": 40.0 + writer.end.gpu}

        monkeypatch.setattr(survey, "measure", measure)

    return wire


def verdicts(config, nodes=NODES, open_end=Peer):
    outcomes = survey.survey(used_paths(nodes, config), open_end, 1)
    return {verdict.name: verdict for verdict in judge(outcomes, config is not None)}


def statuses(config):
    return {name: verdict.status for name, verdict in verdicts(config).items()}


def test_isolated_rails_pass_unless_the_config_crosses_them(wire):
    wire(lambda writer, target: writer.gpu == target.gpu)
    passed = {"a -> b": "ok", "b -> a": "ok"}
    assert statuses(None) == passed | {"rails": "note"}
    assert statuses(cluster({"dp": 8}, same_rail=True)) == statuses(cluster({"tp": 8})) == passed
    assert statuses(cluster({"dp": 8})) == dict.fromkeys([*passed, "rails"], "failed")
    assert "same_rail" in verdicts(cluster({"dp": 8}))["rails"].fix


@pytest.mark.parametrize(
    ("isolated", "nodes", "blamed"),
    [
        (False, NODES, "GPU 3 (nic3) of b"),
        (True, NODES, "GPU 3 (nic3) of a or GPU 3 (nic3) of b"),
        (True, NODES | {"c": 8}, "GPU 3 (nic3) of b"),
    ],
)
def test_the_bad_rail_is_named(wire, isolated, nodes, blamed):
    def works(writer, target):
        return ("b", 3) not in (writer[:2], target[:2]) and (
            writer.gpu == target.gpu or not isolated
        )

    wire(works)
    found = verdicts(None, nodes)
    assert [name for name in found if name.startswith("rail ")] == ["rail 3"]
    assert found["rail 3"].detail == f"no path works at {blamed}"
    assert found["a -> b"].status == found["b -> a"].status == "failed"


def test_one_dead_path_blames_no_rail_and_a_gpu_that_cannot_start_gives_its_cause(wire):
    wire(lambda writer, target: (writer[:2], target.gpu) != (("a", 2), 5))
    found = verdicts(None)
    assert {name: each.status for name, each in found.items()} == {
        "a -> b": "failed",
        "b -> a": "ok",
    }
    assert found["a -> b"].detail.startswith("1 of 64 paths failed, such as GPU 2 to GPU 5")

    def open_end(end):
        if end[:2] == ("a", 0):
            raise ConfigError("RDMA cannot work (gpu_direct): nic0 refuses GPU memory.")
        return Peer(end)

    found = verdicts(None, open_end=open_end)
    assert (found["b -> a"].cause, found["rail 0"].status) == ("gpu_direct", "failed")


def test_one_machine_crosses_no_rails_of_its_own_accord(wire, monkeypatch):
    monkeypatch.setattr(
        "kvferry.doctor.fabric.survey", lambda paths, *_: survey.survey(paths, Peer, 1)
    )
    wire(lambda writer, target: writer.gpu == target.gpu)
    [verdict] = judge(survey_here(TransportConfig(backend="mori"), None, 8, 1), False)
    assert verdict.detail == "8 paths verified over mori, the slowest at 40.0 GB/s"


def test_doctor_takes_the_config_and_prints_the_matrix(wire, monkeypatch, tmp_path):
    def run_checks(transport, *_, config):
        assert (transport.backend, transport.rdma_devices) == ("mori", ("nic0", "nic1", "nic2"))
        return verdicts(config, {"a": 3, "b": 3}).values()

    monkeypatch.setattr(checks, "run_checks", lambda *given: run_checks(*given, config=given[-1]))
    wire(lambda writer, target: writer.gpu != 1)
    (path := tmp_path / "cluster.yaml").write_text(
        "{model: m, transport: mori, rdma_devices: [nic0, nic1, nic2], same_rail: true,"
        " prefill: {dp: 3}, decode: {dp: 3}}"
    )
    result = CliRunner().invoke(app, ["doctor", "--config", str(path)])
    assert result.exit_code == 1
    assert [" ".join(line.split()) for line in result.stdout.splitlines()[1:5]] == [
        "GB/s to GPU 0 1 2",
        "GPU 0 (nic0) 40.0 - -",
        "GPU 1 (nic1) - fail -",
        "GPU 2 (nic2) - - 42.0",
    ]
    assert "failed rail 1" in result.stdout
