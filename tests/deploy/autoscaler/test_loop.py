"""From the workers' counters to a call of the controller."""

import asyncio
import itertools
from dataclasses import replace

import pytest

from deploy.controller.autoscaler import autoscale, goals_of, measure
from deploy.controller.autoscaler_policy import PoolLoad, Window
from protocol.cluster import ROLES, parse_cluster_config
from protocol.errors import ConfigError, KvferryError
from protocol.status import WorkerStatus

TARGETS = {"ttft_target_s": 1, "tpot_target_s": 0.05}


def config(**settings):
    return parse_cluster_config({"model": "m", "autoscale": True, **TARGETS, **settings})


def worker(name, role="decode", state="ready", **fields):
    return WorkerStatus(id=name, role=role, state=state, max_num_seqs=10, **fields)


def test_it_is_off_by_default_and_needs_targets_and_a_bound():
    assert not parse_cluster_config({"model": "m"}).autoscale
    with pytest.raises(ConfigError, match="--max-workers"):
        config()
    with pytest.raises(ConfigError, match="--tpot-target-s"):
        config(max_workers=4, tpot_target_s=None)


def test_a_pool_never_empties_and_a_unified_cluster_stays_unified():
    goals = goals_of(config(min_workers=0, max_workers=4, decode={"max_workers": 9}))
    assert (goals.least, goals.most) == ({"prefill": 1, "decode": 1}, {"prefill": 4, "decode": 9})
    goals = goals_of(config(max_workers=4, prefill={"workers": 0}))
    assert goals.least["prefill"] == goals.most["prefill"] == 0
    assert goals.share_nodes
    assert not goals_of(config(max_workers=4, decode={"ray_resource": "big"})).share_nodes


def test_a_window_counts_each_scheduler_of_the_workers_that_served_throughout():
    work = {"busy_s": 5, "sequence_s": 20, "tokens_generated": 1000}
    work |= {"first_tokens": 4, "first_token_s": 2}
    noise = dict.fromkeys(work, 999)
    before = [
        worker("wide", ranks=[worker("wide.0"), worker("wide.1")]),
        worker("switched", "prefill"),
        worker("late", state="starting"),
    ]
    after = [
        worker("wide", ranks=[worker("wide.0", **work), worker("wide.1", **work)]),
        *(worker(name, **noise) for name in ("switched", "late", "new")),
    ]
    window = measure(before, after, 10)
    assert (window.ttft_s, window.tpot_s, window.pools["prefill"].ready) == (0.5, 0.02, 0)
    decode = window.pools["decode"]
    assert (decode.ready, decode.busy, decode.sequences, decode.fullness) == (1, 0.5, 4, 0.2)


def test_it_waits_for_a_drain_and_asks_again_after_a_refusal():
    looks, asked = itertools.count(), []

    def workers():
        look = next(looks)
        busy = worker("p", "prefill", busy_s=look * 1e3)
        return [busy, worker("d"), *[worker("leaving", state="draining")] * (look < 20)]

    async def resize(sizes):
        asked.append((next(looks), sizes))
        raise KvferryError("no") if len(asked) == 1 else asyncio.CancelledError

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(autoscale(config(max_workers=2, autoscale_window_s=0.001), workers, resize))
    assert [sizes for _, sizes in asked] == [{"prefill": 2, "decode": 1}] * 2
    assert asked[0][0] > 20


@pytest.mark.parametrize(("gpus", "expected"), [(8, (6, 2)), (9, (7, 2))])
def test_a_refused_size_still_gives_the_switches_and_workers_that_fit(monkeypatch, gpus, expected):
    swamped = PoolLoad(ready=4, busy=1, tokens_per_s=1000)
    window = Window(30, 0.0, 0.0, {"prefill": swamped, "decode": PoolLoad(ready=4)})
    windows = (replace(window, ttft_s=5 + 20 * n) for n in itertools.count())
    monkeypatch.setattr("deploy.controller.autoscaler.measure", lambda *_: next(windows))
    workers = [worker(f"{role}-{n}", role) for role in ROLES for n in range(4)]
    granted = []

    async def resize(sizes):
        if sum(sizes.values()) > gpus:
            raise ConfigError("too few GPUs")
        granted.append(tuple(sizes.values()))
        raise asyncio.CancelledError

    settings = config(max_workers=16, autoscale_window_s=0.001)
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(autoscale(settings, lambda: workers, resize))
    assert granted == [expected]
