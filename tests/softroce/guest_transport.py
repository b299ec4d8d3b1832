"""Runs inside the rig. A process takes seconds to start there, so the tests share what they can."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import closing
from typing import ClassVar

import msgspec
import pytest

from hardware.vendor import mori_io
from protocol.config import TransportConfig
from protocol.errors import ConfigError, TransportError
from protocol.kv_transfer.offer import Offer
from tests.transport import test_contract
from tests.transport.peers import SECRET, Remote, eventually
from transport.backends.mori_engine import MoriOffer
from transport.child import ChildDied
from transport.peer import pair
from transport.process import Process
from transport.rdma.probe import probe

MIB = 1 << 20
POOL_BYTES = 9 * MIB + 3  # more than soft-RoCE's longest message
CONFIG = TransportConfig(rdma_queue_pairs=2)


class MoriAlone:
    def test_regions_follow_each_sides_limit(self):
        assert self.writer.on_endpoint("stats")["region_bytes"] == 2 * MIB
        assert self.target.on_endpoint("stats")["region_bytes"] == 768 << 10
        assert self.writer.tier_is_registered()

    def test_one_fence_revokes_the_other_pairings_and_spares_our_own_links(self):
        other, _, _ = pair(self.writer, self.target)
        backwards, _, _ = pair(self.target, self.writer)
        eventually(lambda: self.target.on_endpoint("fence", self.pairing))
        assert self.target.on_endpoint("revoked") == [other]
        assert self.target.on_endpoint("revoked") == []
        assert self.target.on_endpoint("fence", other)
        self.assert_whole_pool_moves(self.target, self.writer)
        self.writer.on_endpoint("forget", backwards)

    def test_a_frozen_target_does_not_stall_the_writers_loop(self):
        eventually(lambda: self.target.on_endpoint("fence", self.pairing))  # a key not yet met
        offers = self.target.on_endpoint("offer", self.pairing, self.writer.on_endpoint("describe"))
        self.target.process.send_signal(signal.SIGSTOP)
        try:
            assert self.writer.turns_while_connecting(offers, 100) == 100
        finally:
            self.target.process.send_signal(signal.SIGCONT)

    def test_moris_own_port_survives_junk(self):
        [offer] = self.target.on_endpoint(
            "offer", self.pairing, self.writer.on_endpoint("describe")
        )
        engine = msgspec.msgpack.decode(offer["details"], type=MoriOffer).engine
        for junk in (b"\xff" * 64, b"GET / HTTP/1.1\r\n\r\n", bytes(3)):
            with socket.create_connection(
                ("127.0.0.1", mori_io().EngineDesc.unpack(engine).port)
            ) as s:
                s.sendall(junk)
        with pytest.raises(TransportError, match="malformed MORI descriptor"):
            self.writer.connect([Offer("mori", msgspec.msgpack.encode(MoriOffer(b"junk", [b"x"])))])
        self.assert_whole_pool_moves(self.writer, self.target)


class TestMori(test_contract.Contract, MoriAlone):
    """Neither side's NIC takes the pool whole, and their region edges differ."""

    backend = "mori"
    pool_bytes = POOL_BYTES
    environments = ({"FAULT_MAX_MR_BYTES": str(3 * MIB)}, {"FAULT_MAX_MR_BYTES": str(768 << 10)})
    settings: ClassVar = {"timeout_s": 200, "rdma_queue_pairs": 2}


def test_the_same_pool_as_one_region_aborts_the_process():
    with closing(Remote(TestMori.environments[0])) as peer:
        with pytest.raises(
            ChildDied, match=r"Aborted.*RegisterRdmaMemoryRegion\w* failed.*errno:22"
        ):
            peer.register_whole(POOL_BYTES)
        assert peer.process.returncode == -signal.SIGABRT


def test_auto_picks_mori_for_a_writer_on_another_host():
    with closing(Remote()) as peer:
        peer.open(MIB, None, CONFIG, "192.0.2.1", SECRET)  # the guest's own address
        assert pair(peer, peer)[1] == "shm"
        far_away = msgspec.msgpack.encode(Process("another host", 1, "1"))
        backend, reason = peer.connect(peer.on_endpoint("offer", "far", far_away))
        assert backend == "mori"
        assert "do not share a host" in reason


def test_a_host_tier_that_the_nic_cannot_hold_is_sent_through_a_buffer():
    config = TransportConfig(backend="mori", rdma_queue_pairs=2, rdma_region_bytes=MIB)
    with closing(Remote({"FAULT_MAX_TOTAL_BYTES": str(7 * MIB)})) as peer:
        peer.open(4 * MIB, None, config, "127.0.0.1", SECRET)
        pair(peer, peer)
        peer.write_from_tier(tier := os.urandom(4 * MIB), [[5, 0, 4 * MIB - 5]])
        assert peer.read_pool()[:-5] == tier[5:]
        assert not peer.tier_is_registered()


def test_refused_atomics_stop_a_worker_with_cause_and_fix():
    refusal = pytest.raises(ConfigError, match=r"access_flags.*rxe0.*firmware")
    with closing(Remote({"FAULT_NO_ATOMIC": "1"})) as peer, refusal:
        peer.open(MIB, None, TransportConfig(backend="mori"), "127.0.0.1", SECRET)


def test_a_nic_that_does_not_exist():
    finding = probe(MIB, None, TransportConfig(rdma_devices=("ionic_0",)), "127.0.0.1")
    assert (finding.cause, finding.detail) == ("no_device", "there is no NIC ionic_0, only rxe0")


def check(*prefix, **faults):
    command = [sys.executable, "-m", "transport.check", "--backend=mori", "--json"]
    result = subprocess.run(
        [*prefix, *command, f"--pool-bytes={POOL_BYTES}"],
        env=os.environ | faults,
        stdout=subprocess.PIPE,
    )
    report = json.loads(result.stdout.splitlines()[-1])
    assert result.returncode == (0 if report["ok"] else 1)
    return report


def test_a_total_limit():
    report = check(FAULT_MAX_TOTAL_BYTES=str(5 * MIB))
    assert (report["ok"], report["cause"]) == (False, "total_limit")
    assert "--kv-cache-tokens" in report["fix"]


def probe_under(*prefix):
    script = (
        "from transport.rdma.probe import *;"
        f"print(probe({POOL_BYTES}, None, TransportConfig(), '127.0.0.1').cause)"
    )
    return subprocess.check_output([*prefix, sys.executable, "-c", script], text=True).strip()


def test_a_real_memlock_limit():
    unprivileged = "setpriv", "--bounding-set=-ipc_lock", "--inh-caps=-ipc_lock"
    assert probe_under("prlimit", f"--memlock={4 * MIB}", *unprivileged) == "memlock"


def test_a_container_without_the_nics_provider():
    hide = 'mount -t tmpfs none /etc/libibverbs.d && exec "$@"'
    in_container = "unshare", "--mount", "--propagation=unchanged", "sh", "-c", hide, "sh"
    assert probe_under(*in_container) == "provider_mismatch"
