"""`python -m transport.check` and `kvferry doctor`, as a user runs them."""

import json
import subprocess
import sys

import pytest

from protocol.errors import TransportError
from tests.deploy.cluster.test_network import NODES
from tests.support.ray_nodes import RAY_ADDRESS, ray_nodes
from tests.support.serving import environment, kvferry
from transport.peer import CheckPeer, measure

SMALL = ("--pool-bytes", 1_000_003)


def check(*arguments):
    command = [sys.executable, "-m", "transport.check", "--json", *map(str, arguments)]
    result = subprocess.run(command, env=environment(), capture_output=True, text=True)
    report = json.loads(result.stdout.splitlines()[-1])
    assert result.returncode == (0 if report["ok"] else 1)
    return report


def doctor(*arguments, **options):
    result = kvferry("doctor", "--json", *SMALL, *arguments, **options)
    report = json.loads(result.stdout)
    assert result.returncode == (0 if report["ok"] else 1)
    assert all(item.get("fix") for item in report["checks"] if item["status"] == "failed")
    return {item["name"]: item for item in report["checks"]}


@pytest.mark.parametrize("backend", ["shm", "tcp", pytest.param("ipc", marks=pytest.mark.gpu)])
def test_check_moves_a_pool(backend):
    report = check("--backend", backend, "--pool-bytes", 9_000_001)
    assert (report["ok"], report["backend"]) == (True, backend)
    assert (report["regions"], report["region_bytes"]) == (1, 9_000_001)
    assert report["gb_per_s"] > 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--backend", "mori", "--rdma-devices", "absent"), "no_device"),
        (("--pool-bytes", 0), "settings"),
        (("--pool-bytes", 1 << 62, "--rdma-region-bytes", 1 << 62), "settings"),
        (("--pool-bytes", 1 << 64), "settings"),
        (("--rdma-region-bytes", 1 << 64), "settings"),
        (("--rdma-queue-pairs", 1 << 64), "settings"),
        (("--backend", "tcp", "--host", "é..b"), "settings"),
    ],
)
def test_check_names_cause_and_fix(arguments, cause):
    report = check(*arguments)
    assert (report["ok"], report["cause"]) == (False, cause)
    assert report["fix"]


class DamagingPeer(CheckPeer):
    def call(self, method, *arguments):
        result = getattr(self, method)(*arguments)
        if method == "send_pool":
            self.pool.array[-1] ^= 1
        return result


def test_check_notices_one_wrong_bit():
    ends = DamagingPeer(), DamagingPeer()
    for end in ends:
        end.open(5_000_001, None, {"backend": "shm"}, "127.0.0.1", "secret")
    with pytest.raises(TransportError, match="differ"):
        measure(*ends, 5_000_001)


def test_doctor_measures_transports_and_explains_failures():
    no_gpu = environment(CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="")
    checks = doctor("--kernels", "--rdma-devices", "absent", "--ray-address", "?", env=no_gpu)
    assert {"GPU", "NIC", "memlock", "huge pages"} < set(checks)
    assert checks["shm"]["gb_per_s"] > 0 and checks["tcp"]["gb_per_s"] > 0
    assert "2 ranks over gloo" in checks["collectives"]["detail"]
    assert checks["RDMA"]["cause"] == "no_device"
    failed = {name for name, item in checks.items() if item["status"] == "failed"}
    assert failed == {"RDMA", "Ray", "kernels"}


def test_doctor_prints_a_line_for_each_check():
    result = kvferry("doctor", "--transport", "tcp", *SMALL)
    assert result.returncode == 0
    assert "GB/s over tcp, verified" in result.stdout.splitlines()[-1]


def test_doctor_tests_transfers_between_nodes():
    with ray_nodes() as cluster:
        for address in NODES:
            cluster.add(address)
        checks = doctor("--ray-address", RAY_ADDRESS, "--transport", "tcp", env=cluster.env)
    for writer, target in NODES, NODES[::-1]:
        assert checks[f"{writer} -> {target}"]["gb_per_s"] > 0


@pytest.mark.gpu
def test_doctor_checks_the_kernels():
    checks = doctor("--kernels", "--transport", "ipc")
    assert {"ipc", "copy", "checksum", "decode_attention", "graphs"} < set(checks)
    assert [item for item in checks.values() if item["status"] == "failed"] == []
