"""What the controller makes of commands and settings, on nodes that exist only as numbers."""

import ast
import asyncio
import json

import msgspec
import pytest
from msgspec.structs import replace

from deploy import control_plane
from deploy.controller.budgets import DeviceInfo, fix_budgets
from deploy.controller.bundle import MOST_INCIDENTS, Incident, public_settings, remember
from deploy.controller.placement import gpu_reservation
from deploy.controller.pool_state import PoolState, Slot, new_status
from deploy.controller.pools import Pools
from protocol.admin import Drain
from protocol.cluster import PoolConfig, parse_cluster_config
from protocol.errors import ConfigError, WireError
from protocol.status import ClusterState, Membership
from protocol.wire import PROTOCOL_VERSION
from tests.support.serving import ROOT

JOINED = {"ray_address": "auto"}


def running(gpus=(0,), pool_state=None, **settings):
    """Pools whose workers are ready, on nodes with so many GPUs each."""
    config = parse_cluster_config({"model": "m"} | settings)
    nodes = {
        f"n{i}": (f"10.0.0.{i}", {"CPU": 8} | ({"GPU": n} if n else {})) for i, n in enumerate(gpus)
    }
    pools = Pools(config, "secret", pool_state or PoolState(), lambda: nodes)
    pools.follow_settings()
    new = [] if pool_state else pools.state.slots
    for slot in new:
        pools.on_placed(slot, ["n0"] * config.pool(slot.role).ranks)
        make_ready(pools, slot)
    for slot in new:
        cards = [n % gpus[0] if gpus[0] else None for _, n in slot.local_ranks]
        pools.on_measured(slot, [site(card, gpus[0]) for card in cards])
    return pools


def site(gpu=None, gpus=1, free=1000):
    return DeviceInfo(host="a", gpu=gpu, gpus=gpus, free_memory=free, cores=8)


def make_ready(pools, slot):
    slot.status = replace(slot.status, state="ready")
    slot.group, slot.build = slot.status.id, pools.builds[slot.role]
    slot.request = pools.request(slot.role)


def successor(pools, **settings):
    stored = msgspec.msgpack.decode(msgspec.msgpack.encode(pools.state), type=PoolState)
    return running(pool_state=stored, **settings)


def actions(pools):
    return [(slot.role[0] + str(slot.index), slot.pending_action) for slot in pools.state.slots]


def sizes(prefill, decode):
    return {"prefill": prefill, "decode": decode}


def test_roles_switch_only_between_pools_of_equal_settings():
    pools = running(decode={"workers": 3})
    pools.scale(sizes(2, 1))
    assert set(actions(pools)) == {("p0", None), ("p1", "switch"), ("d0", None), ("d1", "leave")}
    for different in ({"tp": 2}, {"max_num_seqs": 7}, {"env": {"A": "b"}}):
        pools = running(decode={"workers": 2} | different)
        assert f"pools differ in {next(iter(different))}" in pools.scale(sizes(2, 1)).notes[-1]
        assert actions(pools) == [("p0", None), ("p1", None), ("d0", None), ("d1", "leave")]


AUTOSCALE = {"autoscale": True, "ttft_target_s": 1, "tpot_target_s": 1, "max_workers": 2}


@pytest.mark.parametrize("asked", [{"switchable": True}, AUTOSCALE])
def test_workers_are_built_for_both_pools_batch_limits_only_if_that_lets_them_switch(asked):
    decode = {"workers": 2, "max_num_seqs": 7}
    assert "--switchable" in running(decode=decode).scale(sizes(2, 1)).notes[-1]
    pools = running(decode=decode, **asked)
    assert "switches to prefill" in pools.scale(sizes(2, 1)).notes[0]
    after = successor(pools, decode=decode | {"max_num_seqs": 8}, **asked)
    assert all(map(after.is_outdated, after.state.slots))
    apart = running(decode=decode | {"tp": 2}, **asked).config
    assert not apart.worker("w", "decode", "h", folder="f").limits_by_role


@pytest.mark.parametrize("asked", [{}, {"switchable": True}, AUTOSCALE])
def test_a_prefill_worker_loads_its_whole_drafter_only_if_it_may_switch(asked):
    worker = running(speculative_tokens=2, **asked).config.worker("w", "prefill", "h", folder="f")
    assert (worker.may_draft_later is True) == bool(asked)


def test_a_pool_shrinks_by_those_that_are_not_ready():
    pools = running(decode={"workers": 3})
    pools.state.slots[1].status = new_status("decode", 0)
    pools.scale(sizes(1, 2))
    assert actions(pools)[1:] == [("d0", "leave"), ("d1", None), ("d2", None)]


@pytest.mark.parametrize(
    ("gpus", "settings", "decode", "reason"),
    [
        ([0], {"min_workers": 1, "max_workers": 2}, 3, "above max_workers, 2"),
        ([0], {"kv_offloading_size": 1e5}, 3, "--kv-offloading-size needs 200,000.00 GiB more"),
        ([0], {}, 10**12, "too little memory for"),
        ([0], {"gpu_memory_utilization": 0.4}, 2, "is given away"),
        ([2], {}, 2, "the memory of GPU 0 of a is given away"),
        ([2, 1], JOINED, 3, "room for --prefill 1 --decode 2"),
    ],
)
def test_a_size_that_cannot_be_had_is_refused_and_changes_nothing(gpus, settings, decode, reason):
    pools = running(gpus, **settings)
    with pytest.raises(ConfigError, match=reason):
        pools.scale(sizes(1, decode))
    assert actions(pools) == [("p0", None), ("d0", None)]


@pytest.mark.parametrize(
    ("gpus", "settings"),
    [
        ([3], {}),
        ([1], {"kv_cache_tokens": 4096}),
        ([1], {"gpu_memory_utilization": 0.3}),
        ([1, 1], JOINED | {"max_workers": 2}),
    ],
)
def test_a_pool_grows_where_there_is_room_or_ray_may_add_some(gpus, settings):
    assert running(gpus, **settings).scale(sizes(1, 2)).sizes == sizes(1, 2)


@pytest.mark.parametrize(
    ("gpus", "advice"),
    [
        ([8, 4], "--prefill 0 --decode 1, or these workers with a TP x DP of at most 4"),
        ([4, 2], "room for these workers with a TP x DP of at most 3"),
    ],
)
def test_groups_that_cannot_be_placed_are_refused_with_sizes_that_can(gpus, advice):
    pools = running(gpus, prefill={"dp": 8}, decode={"tp": 8}, **JOINED)
    with pytest.raises(ConfigError, match=advice):
        pools.check_placeable(sizes(1, 1))


def test_a_group_spans_nodes_only_if_none_can_hold_it():
    assert running([8, 4], decode={"tp": 8}, **JOINED).request("decode").one_node
    assert not running([4, 4, 1], decode={"tp": 8}, **JOINED).request("decode").one_node


def test_ranks_share_cards_only_on_a_single_host_with_too_few():
    def reserved(ranks, gpus, **settings):
        config = parse_cluster_config({"model": "m", "decode": {"tp": ranks}} | JOINED | settings)
        return gpu_reservation(config, sizes(0, 1), [{"GPU": n} for n in gpus])

    assert reserved(2, [8]) == reserved(3, [1, 1]) == reserved(3, [2], ray_resource="pod") == 1
    assert reserved(3, [2]) == 0.5
    assert 0.99 < 6 * reserved(6, [1]) <= 1


def test_cards_are_dealt_in_turn_with_a_warning(caplog):
    pools = running([2], decode={"tp": 2})
    assert [b.device.gpu for slot in pools.state.slots for b in slot.budgets] == [0, 1, 0]
    assert "2 workers or ranks share GPU 0" in caplog.text


def test_a_pool_whose_gpus_are_all_cordoned_does_not_move_to_a_cpu():
    pools = running([2, 0], **JOINED)
    assert len(pools.drain(Drain(node="10.0.0.0")).draining) == 2
    assert pools.request("decode").bundle["GPU"] == 1 and pools.request("decode").avoid == ["n0"]
    assert pools.state.sizes() == sizes(1, 1)
    pools.drain(Drain(node="10.0.0.0", undo=True))
    assert not pools.request("decode").avoid


def test_a_latecomer_takes_nothing_from_the_budgets_that_are_fixed():
    pool = PoolConfig()
    first, second = fix_budgets([(pool, site(0))] * 2)
    assert fix_budgets([(pool, site(0, free=550))], [first]) == [second]
    on_the_host = fix_budgets([(pool, site())] * 2)
    assert fix_budgets([(pool, site(free=300))], on_the_host)[0].memory_bytes == 150


def test_the_last_of_a_pool_waits_for_a_successor_only_if_there_is_a_card_for_one():
    for cards, expected in ((3, [("d0", "leave"), ("d1", None)]), (2, [("d0", "replace")])):
        pools = running([cards], kv_cache_tokens=4096)
        pools.drain(Drain(worker=pools.state.slots[1].status.id))
        assert actions(pools)[1:] == expected


def test_a_successor_keeps_sizes_and_budgets_until_the_settings_name_others():
    pools = running()
    pools.scale(sizes(2, 3))
    after = successor(pools, policy="round-robin")
    assert after.state.sizes() == sizes(2, 3)
    assert [s.budgets for s in after.state.slots] == [s.budgets for s in pools.state.slots]
    assert not any(map(after.is_outdated, after.state.slots))
    assert successor(pools, decode={"workers": 2}).state.sizes() == sizes(2, 2)
    assert successor(pools, max_workers=1).state.sizes() == sizes(1, 1)


def test_a_new_version_renews_one_worker_at_a_time(monkeypatch):
    pools = running(prefill={"workers": 2})
    monkeypatch.setattr("deploy.controller.pool_state.version", lambda: "the next")
    after = successor(pools, prefill={"workers": 2})
    for _ in range(3):
        after.renew_one()
    assert actions(after) == [("p0", "replace"), ("p1", None), ("d0", None)]


def test_the_last_worker_stays_while_new_settings_fail():
    after = successor(running(prefill={"workers": 0}), prefill={"workers": 0}, dtype="float16")
    after.renew_one()
    old, new = after.state.slots
    new.status = replace(new.status, state="failed")
    assert old.awaits_successor and not after.is_relieved(old)
    make_ready(after, new)
    assert after.is_relieved(old)


def test_the_last_worker_waits_for_a_new_node_only_within_the_pools_bound():
    for most, waits in ((1, False), (2, True)):
        pools = running([2], max_workers=most, **JOINED)
        last = pools.state.slots[1]
        pools.drain(Drain(worker=last.status.id))
        for slot in pools.state.slots[2:]:
            pools.on_stage(slot, "unplaced")
        assert (last.awaits_successor and not pools.is_relieved(last)) == waits


def test_each_field_of_the_stored_state_has_one_writer():
    def assigned(*modules):
        sources = [(ROOT / f"deploy/controller/{name}.py").read_text() for name in modules]
        return {*Slot.__struct_fields__, *PoolState.__struct_fields__} & {
            node.attr
            for source in sources
            for node in ast.walk(ast.parse(source))
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        }

    decided, observed = assigned("pools", "pool_state"), assigned("supervisor")
    assert "pending_action" in decided and "status" in observed
    assert not decided & observed and not assigned("controller")


def test_a_worker_that_drains_by_itself_is_replaced_in_its_slot():
    pools = running()
    slot = pools.state.slots[0]
    pools.on_status(slot, replace(slot.status, state="draining"))
    assert actions(pools)[0] == ("p0", "replace")
    assert pools.on_dismissed(slot) and actions(pools)[0] == ("p0", None)


def test_incidents_are_bounded_and_a_crash_loop_crowds_none_out():
    def incidents(*indices):
        kept, all_of_them = [], [Incident.now(new_status("decode", i), []) for i in indices]
        for incident in all_of_them:
            kept = remember(kept, incident)
        return [all_of_them.index(incident) for incident in kept]

    assert incidents(1, *[0] * 50) == [0, 1, 49, 50]
    assert len(incidents(*range(50))) == MOST_INCIDENTS


def test_exported_settings_hold_no_key_and_no_variables_value():
    settings = {"api_key": "hush", "env": {"A": "hush"}, "decode": {"env": {"B": "hush"}}}
    exported = json.dumps(public_settings(parse_cluster_config({"model": "m"} | settings)))
    assert "hush" not in exported and '"B"' in exported


@pytest.mark.parametrize("action", ["scale", "drain", "bundle"])
def test_commands_demand_the_secret_and_a_small_size(action):
    obeyed = []

    async def obey(*command):
        obeyed.append(command)
        return b"done"

    async def scenario():
        state = ClusterState(membership=Membership(workers=[]))
        server, port = await control_plane.start_server(
            "127.0.0.1:0", "secret", lambda: state, obey
        )
        address = f"127.0.0.1:{port}"
        with pytest.raises(WireError, match="refused the secret"):
            await control_plane.call(address, "wrong", action, b"{}")
        with pytest.raises(ConfigError, match="larger than max"):
            await control_plane.call(address, "secret", action, b" " * (1 << 20))
        assert await control_plane.call(address, "secret", action, b"{}") == b"done"
        await server.stop(None)

    asyncio.run(asyncio.wait_for(scenario(), 120))
    assert obeyed == [(action, b"{}")]


def test_ranks_per_node_spreads_a_worker_even_before_any_node_has_joined():
    spread = {"decode": {"dp": 16, "ranks_per_node": 8}, "prefill": {"workers": 0}} | JOINED
    request = running([0], **spread).request("decode")
    assert (request.one_node, request.ranks_per_node) == (False, 8)
    assert running([8], **spread).request("decode").bundle["GPU"] == 1
    running([8, 8], **spread).check_placeable({"prefill": 0, "decode": 1})
    running([16, 16], **spread).check_placeable({"prefill": 0, "decode": 2})
    for gpus in [16], [8, 4, 4]:
        with pytest.raises(ConfigError, match="16 ranks, 8 to a node"):
            running(gpus, **spread).check_placeable({"prefill": 0, "decode": 1})
    with pytest.raises(ConfigError, match="--decode-ranks-per-node 5 does not divide"):
        running(decode={"dp": 16, "ranks_per_node": 5})


def test_workers_of_another_protocol_meet_no_new_one_and_are_renewed_together():
    pools = running(prefill={"workers": 2}, decode={"workers": 2}, max_surge=0)
    new_prefill, old_prefill, new_decode, old_decode = pools.state.slots
    for slot in pools.state.slots:
        version = 2 if slot in (old_prefill, old_decode) else PROTOCOL_VERSION
        slot.status = replace(slot.status, protocol=version)
    assert pools.peers_of(new_decode) == [new_prefill]
    assert pools.peers_of(old_prefill) == [old_decode]
    assert pools.renew_one()
    assert actions(pools) == [("p0", None), ("p1", "replace"), ("d0", None), ("d1", "replace")]
