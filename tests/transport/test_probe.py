"""The probe's reasoning, on NICs that the software RDMA rig cannot imitate, such as for GPUs."""

import errno
import itertools
import mmap
import resource
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from kvferry.doctor import checks as doctor_checks
from protocol.config import TransportConfig
from transport.rdma import probe, verbs
from transport.rdma.probe import chosen_devices, diagnose

MIB, GIB = 1 << 20, 1 << 30
POOL_BYTES = 7_345_537_024


@dataclass
class FakeNic:
    region: int = 1 << 50
    total: int = 1 << 50
    atomics: bool = True
    gpu_direct: bool = True
    error: int = errno.EINVAL
    name = "nic0"
    held = 0

    def register(self, pool, nbytes, flags=verbs.READ_WRITE_ATOMIC):
        assert 0 < nbytes <= pool.nbytes
        fits = nbytes <= self.region and self.held + nbytes <= self.total
        allowed = self.atomics or flags == verbs.READ_WRITE
        if not (fits and allowed and (self.gpu_direct or pool.gpu is None)):
            return self.error
        self.held += nbytes
        return 0

    def release(self):
        self.held = 0


@pytest.mark.parametrize(
    ("nic", "memlock", "cause", "region_bytes"),
    [
        (FakeNic(), -1, None, GIB),
        (FakeNic(region=4 * GIB), -1, None, GIB),
        (FakeNic(total=POOL_BYTES), -1, None, GIB),
        (FakeNic(region=301 * MIB), -1, "region_limit", 300 * MIB),
        (FakeNic(region=GIB - 1), -1, "region_limit", GIB - 2 * MIB),
        (FakeNic(region=2 * MIB - 1), -1, "region_limit", 2 * MIB - mmap.PAGESIZE),
        (FakeNic(region=MIB), -1, "region_limit", 0),
        (FakeNic(total=3968 * MIB), -1, "total_limit", 0),
        (FakeNic(total=POOL_BYTES - 1), -1, "total_limit", 0),
        (FakeNic(total=100 * MIB), -1, "total_limit", 0),
        (FakeNic(region=64 * MIB, total=GIB), -1, "total_limit", 0),
        (FakeNic(atomics=False), -1, "access_flags", 0),
        (FakeNic(gpu_direct=False), -1, "gpu_direct", 0),
        (FakeNic(total=8 * MIB, error=errno.ENOMEM), 8 * MIB, "memlock", 0),
        (FakeNic(total=0, error=errno.EPERM), 0, "memlock", 0),
        # A privileged process passes its memlock limit, so these refusals are the NIC's own.
        (FakeNic(total=2 * GIB, error=errno.ENOMEM), 8 * MIB, "total_limit", 0),
        (FakeNic(region=512 * MIB, error=errno.ENOMEM), 8 * MIB, "region_limit", 512 * MIB),
    ],
)
def test_each_limit_has_its_own_diagnosis(monkeypatch, nic, memlock, cause, region_bytes):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (memlock, memlock))
    page, sample = SimpleNamespace(nbytes=MIB, gpu=None), SimpleNamespace(nbytes=GIB, gpu=0)
    finding = diagnose(nic, page, sample, POOL_BYTES)
    assert (finding.cause, finding.region_bytes) == (cause, region_bytes)
    assert bool(finding.fix) == bool(cause)


@pytest.mark.parametrize(
    ("setting", "variable", "expected"),
    [
        ((), "", ["a", "b"]),
        (("b",), "a", ["b"]),
        ((), "b, down", ["b"]),
        ((), "^a", ["b"]),
        (("down",), "", "no port is active on down"),
        (("a", "typo"), "", "there is no NIC typo, only a, b, down"),
    ],
)
def test_the_choice_of_nics(list_nics, monkeypatch, setting, variable, expected):
    list_nics(a="4: ACTIVE", b="4: ACTIVE", down="1: DOWN")
    monkeypatch.setenv("MORI_RDMA_DEVICES", variable)
    chosen = chosen_devices(TransportConfig(rdma_devices=setting))
    assert getattr(chosen, "detail", chosen) == expected


@pytest.mark.parametrize("others", [[], ["nic1"]])
def test_doctor_names_the_nics_in_use_when_some_cannot_be_opened(monkeypatch, others):
    monkeypatch.setattr(probe, "open_nics", lambda _: [FakeNic()])
    finding = probe._Prober().ask_nics(["nic0", *others], MIB, None, GIB)
    monkeypatch.setattr(doctor_checks, "probe", lambda *_: finding)
    checks = doctor_checks.run_checks(TransportConfig(backend="mori"), MIB, False, None, None)
    before = itertools.takewhile(lambda result: result.name != "RDMA", checks)
    notes = [result.detail for result in before if result.name == "verbs"]
    assert notes == ["the kernel lists nic0, nic1, but libibverbs opens only nic0"] * len(others)
    assert finding.region_bytes == MIB
