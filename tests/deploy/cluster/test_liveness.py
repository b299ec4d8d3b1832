"""Deadlines and orders against a clock and statuses that are made up."""

import msgspec
import pytest
from msgspec.structs import replace
from ray.exceptions import AuthenticationError

from deploy import standalone
from deploy.controller import watchdog
from deploy.controller.supervisor import WorkerSupervisor
from deploy.controller.watchdog import Watchdog, WorkerFailedError
from deploy.runtime.messages import DesiredState, ProcessStatus, RankStatus
from protocol.cluster import parse_cluster_config
from protocol.errors import ConfigError, KvferryError
from protocol.group import combine, partners
from protocol.status import PairStatus
from tests.deploy.cluster.test_decisions import JOINED, running, site


class Clock:
    now = 0.0

    def monotonic(self):
        return self.now

    def poll(self, seconds, check):
        for _ in range(seconds):
            self.now += 1
            check()


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(watchdog, "time", clock := Clock())
    return clock


@pytest.fixture
def dog(clock):
    return Watchdog(parse_cluster_config({"model": "m"}))


def test_a_load_may_take_hours_while_its_slowest_rank_moves(clock, dog):
    clock.poll(7200, lambda: dog.check_start(["done", f"tensor {clock.now // 500}"], ""))
    with pytest.raises(ConfigError, match="no progress for 600 s"):
        clock.poll(602, lambda: dog.check_start(["done", "stuck"], ""))


@pytest.mark.parametrize("starting", [True, False])
def test_a_stalled_controller_blames_no_worker_and_still_finds_one_that_hangs(clock, dog, starting):
    def look_after(seconds):
        clock.now += seconds
        return dog.check_start("loading", "") if starting else dog.check_turns([7])

    for _ in range(3):
        look_after(3600)
    with pytest.raises(ConfigError if starting else WorkerFailedError):
        for _ in range(400):
            look_after(6)


def test_a_failure_waits_a_while_for_the_end_of_a_rank_that_is_silent(clock, dog):
    ranks = [ProcessStatus(), ProcessStatus(silent=True)]
    assert not dog.awaits_cause(ranks, ["ready", "failed"])
    clock.poll(9, lambda: dog.awaits_cause(ranks, ["failed", "ready"]))
    assert dog.awaits_cause(ranks, ["failed", "ready"])
    clock.now += 1
    assert not dog.awaits_cause(ranks, ["failed", "ready"])


def test_a_head_that_was_replaced_ends_the_controller_with_one_line(monkeypatch):
    monkeypatch.chdir(".")
    monkeypatch.setattr(standalone, "QUIET_RAY", {})
    monkeypatch.setattr(standalone, "join_ray", lambda *_: None)
    lost = pytest.raises(KvferryError, match=r"^Ray's head was lost.*WrongClusterID[^\n]*$")
    with lost, standalone.ray_connection("auto", "default"):
        raise AuthenticationError("WrongClusterID\nand a page of advice")


def measure(pools, slot, node, gpu):
    slot.local_ranks, slot.budgets = [(node, 0)], []
    pools.on_measured(slot, [replace(site(gpu), node=node)])


def test_a_download_holds_up_only_the_workers_on_its_node():
    pools = running([3, 3], decode={"workers": 2}, **JOINED)
    downloading, beside, elsewhere = pools.state.slots
    pools.on_stage(downloading, "measuring")
    measure(pools, beside, "n0", 1)
    measure(pools, elsewhere, "n1", 0)
    assert elsewhere.budgets and not beside.budgets


def test_a_dead_workers_budget_does_not_keep_its_gpu_from_the_one_that_ray_gave_it_to():
    pools = running([2], **JOINED)
    dead, heir = pools.state.slots
    measure(pools, dead, "n0", 0)
    measure(pools, heir, "n0", 0)
    assert heir.budgets[0].memory_bytes == 900 and not dead.budgets


def test_news_of_peers_holds_what_pairing_needs_and_not_their_own_pairs():
    pools = running([8], prefill={"dp": 2}, decode={"dp": 2})
    pairs = [PairStatus(peer=f"peer-{n}", healthy=True) for n in range(128)]
    for slot in pools.state.slots:
        own = replace(slot.status, dp=2, pairs=pairs)
        ranks = [replace(own, dp_rank=n, address=f"tcp://a:{n}", card=f"c{n}") for n in range(2)]
        slot.status = combine(ranks)
    supervisor = WorkerSupervisor(slot, pools, None, None)
    supervisor._reports = [RankStatus(status=rank) for rank in ranks]
    order = msgspec.msgpack.encode(supervisor._desired_state())
    [peer] = partners(
        ranks[1], msgspec.msgpack.decode(order, type=DesiredState).peers, same_rail=True
    )
    prefill = pools.state.slots[0].status.id
    assert (peer.id, peer.address, peer.card) == (f"{prefill}.1", "tcp://a:1", "c1")
    assert len(order) < 1000
