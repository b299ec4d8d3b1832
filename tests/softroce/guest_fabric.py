"""Runs inside the rig: three ranks, each with an address of its own, and one path that is cut."""

import ipaddress
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from kvferry.doctor.fabric import judge
from protocol.config import TransportConfig
from protocol.errors import TransportError
from tests.transport.peers import SECRET, Remote, eventually
from transport.peer import pair
from transport.survey import End, survey

WRITER, CUT_OFF, OTHER = ADDRESSES = "192.0.2.11", "192.0.2.12", "192.0.2.13"
POOL_BYTES = 64 << 10
CONFIG = TransportConfig(backend="mori", rdma_queue_pairs=2, timeout_s=200)
RETRIES = 20
CUT = Path("/var/tmp/cut")


def gid_index(address):
    for entry in Path("/sys/class/infiniband/rxe0/ports/1/gids").iterdir():
        if str(ipaddress.IPv6Address(entry.read_text().strip()).ipv4_mapped) == address:
            return entry.name
    return None


def open_rank(peer):
    peer.open(POOL_BYTES, None, CONFIG, "127.0.0.1", SECRET)


def queue_pairs():
    listed = json.loads(subprocess.check_output(["/usr/bin/rdma", "-j", "resource", "show", "qp"]))
    return sum(each["type"] == "RC" for each in listed)


def assert_moves(writer, target, seed):
    writer.fill(seed)
    writer.send_pool()
    assert writer.digest() == target.digest()


@pytest.fixture
def ranks():
    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        peers = []
        for address in ADDRESSES:
            subprocess.run(["/bin/ip", "addr", "add", f"{address}/24", "dev", "dummy0"], check=True)
            index = eventually(lambda address=address: gid_index(address))
            environment = {"MORI_IB_GID_INDEX": index, "MORI_IO_QP_TIMEOUT": "16"}
            if address == CUT_OFF:
                environment |= {"FAULT_CUT_FROM": WRITER, "FAULT_CUT_WHILE": str(CUT)}
            peers.append(stack.enter_context(closing(Remote(environment))))
        list(threads.map(open_rank, peers))
        yield peers


def test_a_dead_path_costs_only_its_own_pairs(ranks):
    writer, cut_off, other = ranks
    pair(other, cut_off)
    pair(writer, other)
    writer.set_link_aside()
    pair(writer, cut_off)
    assert_moves(writer, cut_off, 1)
    keys, before = [rank.engine_key() for rank in ranks], queue_pairs()
    connection = 2 * CONFIG.rdma_queue_pairs  # It has two ends.
    assert before == 6 * connection  # Each rank also has one to itself.

    CUT.touch()
    cut_off.cut_connections()
    with pytest.raises(TransportError, match="link is broken"):
        writer.send_pool()
    writer.take_link_back()
    for retry in range(RETRIES):
        with pytest.raises(TransportError, match=r"trial of the path.*retry counter exceeded"):
            pair(writer, cut_off)
        assert_moves(writer, other, 100 + retry)
        assert_moves(other, cut_off, 200 + retry)
        eventually(lambda: queue_pairs() == before)
        print("retry", retry, "leaves", before, flush=True)

    ends = dict(zip((End(address, None) for address in ADDRESSES), ranks, strict=True))
    first, second, third = ends
    verdicts = judge(survey([(first, second), (first, third)], ends.get, POOL_BYTES), True)
    assert {each.name: each.detail for each in verdicts if each.status == "failed"}[
        "rail 0"
    ] == f"no path works at host memory (rxe0) of {CUT_OFF}"

    CUT.unlink()
    pair(writer, cut_off)
    assert_moves(writer, cut_off, 2)
    assert_moves(other, cut_off, 3)
    assert [rank.engine_key() for rank in ranks] == keys
    assert [rank.on_endpoint("revoked") for rank in ranks] == [[]] * 3
    eventually(lambda: queue_pairs() == before + connection)
