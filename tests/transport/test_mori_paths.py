"""What a dead RDMA path costs, on a stand-in for MORI. tests/softroce repeats it on MORI itself."""

import os
import socket
from contextlib import ExitStack, closing
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.msgpack import decode, encode

from hardware.memory import allocate_pool
from protocol.config import TransportConfig
from protocol.errors import TransportError
from protocol.kv_transfer.offer import Offer
from tests.transport.fake_mori import FakeMori
from tests.transport.peers import SECRET, eventually
from tests.transport.test_endpoint import FAR_AWAY, altered, assert_carries
from transport.backends import mori, mori_engine, mori_paths, mori_trials
from transport.backends.mori_engine import MoriEngine, MoriOffer, RemoteEngine
from transport.endpoint import Endpoint, Unreachable
from transport.rdma.probe import Finding

REGION_BYTES = 1 << 16
CONNECTION = 2 * TransportConfig().rdma_queue_pairs  # It has two ends.
LAST_REGION = np.array([[3 * REGION_BYTES, 3 * REGION_BYTES, 8]])


def child_in_this_process(*_):
    engines = mori_trials.TrialEngines()
    return SimpleNamespace(
        call=lambda method, *arguments: getattr(engines, method)(*decode(encode(arguments))),
        close=lambda: None,
    )


@pytest.fixture
def fabric(monkeypatch):
    """Gives the stand-in, with the endpoints `a`, `b` and `c` on NICs of those names."""
    monkeypatch.setattr(os, "environ", os.environ.copy())
    fabric = FakeMori(lambda: os.environ["MORI_RDMA_DEVICES"])
    monkeypatch.setattr(mori_engine, "mori_io", lambda: fabric)
    monkeypatch.setattr(mori_trials, "Child", child_in_this_process)
    with ExitStack() as stack:
        for nic in "abc":
            finding = Finding(region_bytes=REGION_BYTES, nic=nic)
            monkeypatch.setattr(mori, "probe_pool", lambda *_, finding=finding: finding)
            pool = stack.enter_context(closing(allocate_pool(4 * REGION_BYTES, None)))
            endpoint = Endpoint(pool, TransportConfig(backend="mori"), "127.0.0.1", SECRET)
            endpoint.pool = pool
            setattr(fabric, nic, stack.enter_context(closing(endpoint)))
        yield fabric


def connect(writer, target, name=None):
    name = name or os.urandom(4).hex()
    try:
        link = eventually(writer.connect(target.offer(name, FAR_AWAY)).poll)
    except TransportError:
        target.forget(name)
        raise
    target.use(name, link.backend)
    return link


def assert_breaks(link):
    with pytest.raises(TransportError, match="link is broken"):
        eventually(link.write(LAST_REGION).poll)


@pytest.mark.parametrize("fault", ["lost", "no route"])
@pytest.mark.parametrize("in_use", [False, True])
def test_a_dead_path_costs_only_its_own_pairs(fabric, fault, in_use):
    a, b, c = fabric.a, fabric.b, fabric.c
    others = [(connect(*ends), *ends) for ends in ((a, c), (c, b), (c, a))]
    engines, link = set(fabric.engines), in_use and connect(a, b)
    fabric.faults["a", "b"] = fault
    if link:
        assert_breaks(link)
    else:
        with pytest.raises(Unreachable):
            connect(a, b)
    level = fabric.queue_pairs()
    for _ in range(5):
        with pytest.raises(Unreachable, match="trial of the path"):
            connect(a, b)
        eventually(lambda: set(fabric.engines) == engines)
        assert fabric.queue_pairs() == level
        for other in others:
            assert_carries(*other)
    fabric.faults.clear()
    for _ in range(2):
        assert_carries(connect(a, b), a, b)
    eventually(lambda: set(fabric.engines) == engines)
    assert fabric.queue_pairs() == level + CONNECTION
    assert [end.revoked() for end in (a, b, c)] == [[]] * 3


@pytest.mark.parametrize(("fault", "rebuilt"), [("no control", False), ("silence", True)])
def test_only_a_write_that_may_still_read_its_source_costs_the_engine(fabric, fault, rebuilt):
    a, b, c = fabric.a, fabric.b, fabric.c
    link, spared, _ = connect(a, b), connect(a, c), connect(c, a, "inbound")
    fabric.faults["a", "b"] = fault
    assert_breaks(link)
    assert a.revoked() == ["inbound"] * rebuilt
    assert_carries(spared, a, c)


@pytest.mark.parametrize("in_use", [False, True])
def test_a_dead_peer_of_a_gpus_host_tier_costs_no_engine(fabric, monkeypatch, in_use):
    def on_gpu(nbytes, gpu):
        pool = allocate_pool(nbytes, None)
        pool.gpu = gpu
        return pool

    monkeypatch.setattr(mori_engine, "allocate_pool", on_gpu)
    host, settings = on_gpu(4 * REGION_BYTES, None), (TransportConfig(), "127.0.0.1", REGION_BYTES)
    tier = SimpleNamespace(registrable=lambda _: host)
    writer = MoriEngine(on_gpu(REGION_BYTES, 0), *settings, tier)
    target = MoriEngine(on_gpu(4 * REGION_BYTES, 1), *settings)
    writer.reach(remote := RemoteEngine(target.offer))
    if in_use:
        writer.write(remote, host, np.array([[0, 0, 8]]))
    target.destroy()
    with pytest.raises(TransportError, match="Connection refused") as failure:
        writer.write(remote, host, LAST_REGION)
    assert failure.value.final if in_use else failure.type is TransportError


def test_a_path_that_passes_its_trials_and_fails_is_replaced_ever_more_rarely(fabric, monkeypatch):
    a, b, now, replaced_at = fabric.a, fabric.b, 0, []
    monkeypatch.setattr(mori_paths, "time", SimpleNamespace(monotonic=lambda: now))
    monkeypatch.setattr(a._backends["mori"]._paths, "_trial", lambda *_: replaced_at.append(now))
    offer = decode(b.offer("w", FAR_AWAY)[0].details, type=MoriOffer)
    fabric.faults["a", "b"] = "lost"
    for now in range(0, 5 * 3600, 30):  # noqa: B007
        with pytest.raises(TransportError, match="retry counter"):
            a._backends["mori"].connect(encode(offer))
    assert np.diff(replaced_at)[-3:].tolist() == [3600] * 3
    assert len(replaced_at) < 20


def test_an_engine_that_cannot_be_rebuilt_returns_with_its_port(fabric):
    a, b = fabric.a, fabric.b
    connect(a, b, "fenced")
    fabric.down.add("b")
    eventually(lambda: b.fence("fenced"))
    with pytest.raises(TransportError, match="could not be rebuilt: no active RDMA device"):
        connect(a, b)
    fabric.down.clear()
    eventually(lambda: not b.offer(os.urandom(4).hex(), FAR_AWAY)[0].problem)
    assert_carries(connect(a, b), a, b)


def test_trials_demand_the_offers_token_and_an_earlier_releases_offer_needs_none(fabric):
    a, b = fabric.a, fabric.b
    link, [offer] = connect(a, b), b.offer("w", FAR_AWAY)
    fabric.faults["a", "b"] = "lost"
    assert_breaks(link)
    fabric.faults.clear()
    details = decode(offer.details)
    socket.create_connection(("127.0.0.1", details["trial_port"])).close()
    with pytest.raises(Unreachable, match="has no engine"):
        eventually(a.connect([altered(offer, MoriOffer, trial_token=bytes(16))]).poll)
    earlier = Offer("mori", encode({name: details[name] for name in ("engine", "regions")}))
    assert_carries(eventually(a.connect([earlier]).poll), a, b)
