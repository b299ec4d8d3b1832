"""Who can join the ranks, and what happens when one is idle, late or gone."""

import contextlib
import os
import select
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from msgspec.structs import replace

from engine.core.sequence import Sequence
from hardware.distributed.bootstrap import join_ranks
from hardware.distributed.collectives import prove
from hardware.distributed.mesh import Mesh
from hardware.platform import Platform
from protocol.errors import ConfigError, RankError
from protocol.requests import SamplingParams
from tests.support.ranks import HOST, SECRET, Group, places, together


def joined(tp, dp, **settings):
    def join(parallel):
        return join_ranks(parallel, Platform("cpu"), HOST, SECRET)

    return together(join, places(tp, dp, **settings))


def listening():
    connections = psutil.Process().net_connections("tcp")
    return {tuple(each.laddr) for each in connections if each.status == psutil.CONN_LISTEN}


def test_only_a_rank_of_this_worker_with_the_secret_can_join():
    first, second = places(2, 1)
    with ThreadPoolExecutor(1) as thread:
        leader = thread.submit(Mesh, first, HOST, SECRET)
        for parallel, secret in (second, "another secret"), (replace(second, tp=4), SECRET):
            with pytest.raises(RankError, match="cannot join rank 0"):
                Mesh(parallel, HOST, secret)
        meshes = Mesh(second, HOST, SECRET), leader.result()
    large = os.urandom(8 << 20)  # more than the sockets can buffer
    assert together(lambda mesh: mesh.exchange(large) == [large] * 2, meshes) == [True, True]
    for mesh in meshes:
        mesh.close()


def test_a_rank_that_loads_longer_than_a_step_may_take_is_waited_for():
    meshes = together(lambda parallel: Mesh(parallel, HOST, SECRET), places(2, 1))
    digests = bytes(16 << 20)  # more than the sockets can buffer

    def finish_loading(mesh):
        mesh.parallel = replace(mesh.parallel, timeout_s=0.1)
        time.sleep(0.5 * mesh.parallel.rank)
        with contextlib.closing(mesh):
            return mesh.exchange(b"" if mesh.parallel.rank else digests) == [digests, b""]

    assert together(finish_loading, meshes) == [True, True]


def test_ranks_listen_only_on_their_host_and_close_the_rendezvous():
    before = listening()
    ranks = joined(2, 2)
    opened = listening() - before
    assert {host for host, _ in opened} == {HOST}
    assert ranks[0].parallel.rendezvous not in {f"{host}:{port}" for host, port in opened}
    for each in ranks:
        each.close()


@pytest.mark.parametrize(("rank", "message"), [(0, "rank 1 did not join"), (1, "cannot join")])
def test_a_rank_does_not_wait_for_ever_for_the_others(rank, message):
    parallel = places(2, 1, timeout_s=0.2)[rank]
    with pytest.raises(RankError, match=message):
        Mesh(parallel, HOST, SECRET)


def test_a_collective_that_a_rank_stays_out_of_ends_at_its_deadline():
    ranks = joined(2, 1, timeout_s=2)
    with pytest.raises(RankError, match=r"all_reduce failed over gloo: .*Timed out"):
        ranks[0].tensor.all_reduce(torch.ones(1))
    for each in ranks:
        each.close()


def test_a_rank_that_leaves_ends_the_collectives_of_the_others():
    first, second = joined(2, 1, timeout_s=20)
    second.close()
    with pytest.raises(RankError, match="all_reduce failed") as failure:
        first.tensor.all_reduce(torch.ones(1))
    assert "Timed out" not in str(failure.value)
    first.close()


def test_a_collective_that_gives_wrong_values_is_refused():
    ranks = joined(2, 1)
    for each in ranks:
        each.tensor.all_reduce = lambda x: x
    with pytest.raises(ConfigError, match="all-reduce over gloo gave"):
        together(lambda each: prove(each.tensor, torch.device("cpu")), ranks)
    for each in ranks:
        each.close()


def test_idle_schedulers_run_nothing_until_one_calls_a_step(tiny_model):
    with Group(tiny_model("qwen3-moe"), dp=2) as group, ThreadPoolExecutor(1) as thread:
        busy, idle = group.engines

        def assert_at_rest():
            for engine in group.engines:
                assert not engine.step().stepped
                assert select.select(engine.wakers, [], [], 0)[0] == []

        assert_at_rest()
        busy.scheduler.add(Sequence([5, 6], 2, SamplingParams(max_tokens=1)))
        called = thread.submit(busy.step)
        assert select.select(idle.wakers, [], [], 60)[0]
        progress = idle.step(may_launch=lambda: False)
        assert progress.stepped and not progress.launched
        assert len(called.result().sampled) == 1
        assert_at_rest()


def test_a_scheduler_gives_up_on_one_that_hangs_and_notices_one_that_is_gone(tiny_model):
    with Group(tiny_model("qwen3-moe"), dp=2, timeout_s=3) as group:
        busy, other = group.engines
        with pytest.raises(RankError, match="rank 1 did not answer within 3 s"):
            busy.generate([[5, 6]], SamplingParams(max_tokens=1))
        other.runner.close()
        assert select.select(busy.wakers, [], [], 60)[0]
        with pytest.raises(RankError, match="rank 1 is gone"):
            busy.step()
