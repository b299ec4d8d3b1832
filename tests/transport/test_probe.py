"""The probe's reasoning, on NICs that the software RDMA rig cannot imitate, such as for GPUs."""

import errno
import itertools
import mmap
import os
import resource
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import pytest

from kvferry.doctor import checks as doctor_checks
from protocol.config import TransportConfig
from transport.rdma import affinity, probe, verbs
from transport.rdma.probe import chosen_devices, diagnose, rehearse

MIB, GIB = 1 << 20, 1 << 30
POOL_BYTES = 7_345_537_024


@dataclass
class FakeNic:
    region: int = 1 << 50
    total: int = 1 << 50
    atomics: bool = True
    gpu_direct: bool = True
    error: int = errno.EINVAL
    offsets: range = range(1 << 50)
    name: str = "nic0"
    held = 0

    def register(self, pool, nbytes, flags=verbs.READ_WRITE_ATOMIC, offset=0):
        assert 0 <= offset < offset + nbytes <= pool.nbytes
        fits = nbytes <= self.region and self.held + nbytes <= self.total and offset in self.offsets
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
        (FakeNic(offsets=range(1)), -1, "sub_range", 0),
        (FakeNic(total=8 * MIB, error=errno.ENOMEM), 8 * MIB, "memlock", 0),
        (FakeNic(total=0, error=errno.EPERM), 0, "memlock", 0),
        # A privileged process passes its memlock limit, so these refusals are the NIC's own.
        (FakeNic(total=2 * GIB, error=errno.ENOMEM), 8 * MIB, "total_limit", 0),
        (FakeNic(region=512 * MIB, error=errno.ENOMEM), 8 * MIB, "region_limit", 512 * MIB),
    ],
)
def test_each_limit_has_its_own_diagnosis(monkeypatch, nic, memlock, cause, region_bytes):
    monkeypatch.setattr(probe, "memlock_limit", lambda: None if memlock < 0 else memlock)
    page, sample = SimpleNamespace(nbytes=MIB, gpu=None), SimpleNamespace(nbytes=GIB, gpu=0)
    finding = diagnose(nic, page, sample, POOL_BYTES)
    assert (finding.cause, finding.region_bytes) == (cause, region_bytes)
    assert bool(finding.fix) == bool(cause)


@pytest.mark.parametrize(
    ("capabilities", "ids", "advice"),
    [
        ("00000000a80425fb", "0 0 4294967295", ("note", "65,536 bytes")),
        ("00000000a80465fb", "0 0 4294967295", ("ok", "unlimited")),
        ("000001ffffffffff", "0 100000 65536", ("note", "65,536 bytes")),
    ],
)
def test_memlock_advice_knows_ipc_lock(list_nics, monkeypatch, tmp_path, capabilities, ids, advice):
    list_nics(nic0="4: ACTIVE")
    (tmp_path / "status").write_text(f"CapPrm:\t0\nCapEff:\t{capabilities}\nCapBnd:\t0\n")
    (tmp_path / "uid_map").write_text(ids)
    monkeypatch.setattr(probe, "PROC_SELF", tmp_path)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (65536, 65536))
    [verdict] = [each for each in doctor_checks._host() if each.name == "memlock"]
    assert (verdict.status, verdict.detail) == advice


@pytest.mark.parametrize(
    ("nic", "cause", "refused"),
    [
        (FakeNic(total=POOL_BYTES), None, ""),
        (FakeNic(offsets=range(2 * GIB)), "sub_range", "3,220,176,896 to 4,293,918,720"),
        (FakeNic(total=POOL_BYTES - 1), "total_limit", "6,441,402,368 to 7,345,537,024"),
    ],
)
def test_a_rank_tries_the_very_regions_of_its_pool(nic, cause, refused):
    finding = rehearse(nic, SimpleNamespace(address=MIB, nbytes=POOL_BYTES, gpu=0), GIB)
    assert (finding and finding.cause, nic.held) == (cause, 0)
    assert not finding or f"nic0 refuses bytes {refused} of the pool" in finding.detail


def test_a_range_of_gpu_memory_is_registered_at_its_offset_in_the_dma_buf(monkeypatch):
    library = mock.Mock(**{"ibv_reg_mr.return_value": None})
    monkeypatch.setattr(verbs, "_verbs", lambda: library)
    monkeypatch.setattr(verbs.runtime, "export_dmabuf", export := mock.Mock(return_value=os.dup(1)))
    pool = SimpleNamespace(address=64 * GIB, nbytes=POOL_BYTES, gpu=2)
    assert verbs.Nic("nic0", 7).register(pool, MIB, offset=GIB) == 0
    export.assert_called_once_with(2, 64 * GIB, POOL_BYTES)
    library.ibv_reg_dmabuf_mr.assert_called_once_with(
        7, GIB, MIB, 65 * GIB, export.return_value, 15
    )


@pytest.fixture
def machine(list_nics, monkeypatch, tmp_path):
    """Four GPUs on two sockets, each on a switch with its rail's NIC, and a slow front-end NIC."""
    monkeypatch.setattr(affinity, "PCI_DEVICES", tmp_path)

    def plug(link, socket, switch):
        (
            device := tmp_path / f"socket{socket}/switch{switch}/{link.parent.name}.{link.name}"
        ).mkdir(parents=True)
        (device / "numa_node").write_text(str(socket))
        link.symlink_to(device)

    for switch, nic in enumerate(["rail3", "rail2", "rail1", "rail0", "front"]):
        list_nics(**{nic: "4: ACTIVE"})
        (verbs.SYSFS / nic / "ports/1/rate").write_text(f"{100 if nic == 'front' else 400} Gb/sec")
        plug(verbs.SYSFS / nic / "device", switch // 2 % 2, switch)
    gpus = [f"gpu{gpu}" for gpu in range(4)]
    for switch, gpu in enumerate(gpus):
        plug(tmp_path / gpu, switch // 2, switch)
    return gpus


def test_each_gpu_keeps_its_own_nic_whatever_befalls_another(machine):
    own = ["rail3", "rail2", "rail1", "rail0"]
    assert affinity.assign_nics(machine, ["front", *sorted(own)]) == own
    assert affinity.assign_nics(machine, own[1:]) == ["rail2", *own[1:]]
    (verbs.SYSFS / "rail3/ports/1/rate").write_text("200 Gb/sec (2X NDR)")
    assert affinity.assign_nics(machine, ["front", *own]) == own


@pytest.mark.parametrize(
    ("gpu", "index", "name"), [(2, "", "rail1"), (None, "", "front"), (None, "1", "rail0")]
)
def test_a_rank_probes_its_own_nic_and_no_other(machine, monkeypatch, gpu, index, name):
    nics = [FakeNic(name=each, gpu_direct=each != "front") for each, _ in verbs.sysfs_devices()]
    monkeypatch.setenv("MORI_IO_RDMA_NIC_IDX", index)
    monkeypatch.setattr(probe, "open_nics", lambda _: nics)
    monkeypatch.setattr(
        probe, "allocate_pool", lambda size, gpu: SimpleNamespace(nbytes=size, gpu=gpu)
    )
    monkeypatch.setattr(probe.runtime, "pci_addresses", lambda: machine)
    finding = probe._Prober().ask_nics([nic.name for nic in nics], POOL_BYTES, gpu, GIB)
    assert (finding.cause, finding.nic) == (None, name)
    assert {nic.name: nic.held for nic in nics if nic.held} == {name: POOL_BYTES}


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
