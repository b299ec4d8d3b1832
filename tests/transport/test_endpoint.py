"""Choosing a back end, the TCP port's manners and fences, with both ends in this process."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, closing, suppress

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

from hardware.memory import allocate_pool
from protocol.config import TransportConfig
from protocol.errors import ConfigError, TransportError, WireError
from protocol.kv_transfer.offer import Offer
from tests.transport.peers import PATIENCE_S, SECRET, Remote, eventually
from transport.backends import tcp
from transport.backends.mapped import ShmOffer
from transport.backends.staging import BATCH_BYTES
from transport.endpoint import Endpoint, Unreachable
from transport.process import Process

POOL_BYTES = 32 << 20
FAR_AWAY = msgspec.msgpack.encode(Process("another host", 1, "1"))
SPAN = np.array([[0, 8, 5]])


@pytest.fixture
def open_end(list_nics):
    with ExitStack() as stack:

        def open_end(backend="auto", secret=SECRET, host="127.0.0.1", **settings):
            pool = stack.enter_context(closing(allocate_pool(POOL_BYTES, None)))
            endpoint = Endpoint(pool, TransportConfig(backend=backend, **settings), host, secret)
            endpoint.pool = pool
            return stack.enter_context(closing(endpoint))

        yield open_end


def connect(writer, target, name="w", identity=None):
    link = eventually(writer.connect(target.offer(name, identity or writer.describe())).poll)
    target.use(name, link.backend)
    return link


def assert_carries(link, writer, target):
    writer.pool.write(0, word := os.urandom(5))
    eventually(link.write(SPAN).poll)
    assert target.pool.read(8, 5) == word


def altered(offer, kind, **fields):
    details = replace(msgspec.msgpack.decode(offer.details, type=kind), **fields)
    return replace(offer, details=msgspec.msgpack.encode(details))


def test_auto_picks_for_each_pair_and_says_why(open_end):
    writer, target = open_end(), open_end()
    near, far = connect(writer, target, "near"), connect(writer, target, "far", FAR_AWAY)
    assert (near.backend, far.backend) == ("shm", "tcp")
    assert "do not share a host" in far.reason and "no RDMA NIC" in far.reason
    assert_carries(near, writer, target)
    assert_carries(far, writer, target)


@pytest.mark.parametrize("fault", [{"inode": 1}, {"fd": 0}, {"fd": 1 << 20}])
def test_auto_passes_over_a_mapping_that_does_not_work(open_end, fault):
    writer, target = open_end(), open_end()
    shm, *others = target.offer("w", writer.describe())
    link = eventually(writer.connect([altered(shm, ShmOffer, **fault), *others]).poll)
    assert link.backend == "tcp"


def test_tcp_beside_an_unusable_nic_needs_a_setting(open_end, list_nics):
    plain = open_end()
    list_nics(nic0="1: DOWN")
    strict, lenient = open_end(), open_end(allow_tcp_fallback=True)
    assert connect(strict, strict).backend == "shm"
    for writer, target in (strict, plain), (plain, strict):
        with pytest.raises(TransportError, match="--allow-tcp-fallback") as refusal:
            connect(writer, target, "far", FAR_AWAY)
        assert not isinstance(refusal.value, Unreachable)
    link = connect(lenient, plain, "allowed", FAR_AWAY)
    assert link.backend == "tcp" and "no_device" in link.reason
    with pytest.raises(ConfigError, match=r"no_device.*bring its port up.*--allow-tcp-fallback"):
        open_end(host="worker.invalid")  # refused before anything is bound or looked up


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backend": "ipc"}, "GPU memory only"),
        ({"backend": "mori"}, "no_device"),
        ({"rdma_region_bytes": 4096}, "at least"),
        ({"rdma_queue_pairs": 0}, "from 1 to 64"),
        ({"timeout_s": 0.0}, "timeout_s"),
    ],
)
def test_settings_that_cannot_work(open_end, settings, message):
    with pytest.raises(ConfigError, match=message):
        open_end(**settings)


def test_an_explicit_back_end_never_falls_back(open_end):
    with pytest.raises(TransportError, match="do not share a host"):
        connect(open_end("shm"), open_end(), identity=FAR_AWAY)
    with pytest.raises(TransportError, match="offers only tcp"):
        connect(open_end("shm"), open_end("tcp"))


def test_a_writer_chooses_once_among_what_it_was_offered(open_end):
    target = open_end()
    assert target.offer("w", FAR_AWAY) == target.offer("w", FAR_AWAY)
    target.use("w", "tcp")
    target.offer("other", FAR_AWAY)
    for name, backend in ("w", "shm"), ("other", "shm"), ("other", "pigeon"):
        with pytest.raises(WireError):
            target.use(name, backend)


def test_a_wrong_secret_and_an_ended_pairing_are_refused(open_end):
    writer, target = open_end("tcp"), open_end("tcp")
    with pytest.raises(Unreachable, match="did not admit us"):
        connect(open_end("tcp", "another secret"), target)
    offers = target.offer("w", writer.describe())
    assert target.fence("w")
    with pytest.raises(Unreachable, match="did not admit us"):
        eventually(writer.connect(offers).poll)
    assert_carries(connect(writer, target, "again"), writer, target)


def test_a_fence_stops_one_writer_only(open_end):
    writer, target = open_end("tcp"), open_end("tcp")
    fenced, spared = connect(writer, target, "fenced"), connect(writer, target, "spared")
    eventually(lambda: target.fence("fenced"))
    with pytest.raises(TransportError):
        eventually(fenced.write(SPAN).poll)
    assert_carries(spared, writer, target)


def test_the_port_survives_junk_and_silent_strangers(open_end):
    writer, target = open_end("tcp", timeout_s=PATIENCE_S), open_end("tcp", timeout_s=PATIENCE_S)
    [offer] = target.offer("w", writer.describe())
    address = "127.0.0.1", msgspec.msgpack.decode(offer.details)["port"]
    with ExitStack() as stack:
        for junk in [b"GET / HTTP/1.1\r\n\r\n" * 9, b"\xff", *[b""] * (tcp.MAX_STRANGERS + 20)]:
            stack.enter_context(socket.create_connection(address)).sendall(junk)
        link = connect(writer, target)
        eventually(lambda: target.stats()["tcp_connections"] <= tcp.MAX_STRANGERS + tcp.LANES)
    eventually(lambda: target.stats()["tcp_connections"] == tcp.LANES)
    assert_carries(link, writer, target)


@pytest.mark.parametrize(
    "frame",
    [
        tcp.COUNT.pack(2**32 - 1),
        *(
            tcp.COUNT.pack(1) + np.array([0, offset, length]).tobytes()
            for offset, length in [(POOL_BYTES - 1, 2), (-8, 4), (8, -4), (0, BATCH_BYTES + 1)]
        ),
    ],
    ids=["count", "past the end", "before the start", "negative", "oversized"],
)
def test_the_target_checks_frames_itself(open_end, frame):
    writer, target = open_end("tcp"), open_end("tcp")
    link = connect(writer, target)
    connection = link._lanes[0].connection
    with suppress(OSError):
        connection.send(frame, b"\xff" * 64)
    eventually(lambda: target.stats()["tcp_connections"] == tcp.LANES - 1)
    assert not target.pool.array.any()
    assert_carries(connect(writer, target, "again"), writer, target)


def test_a_frozen_target_is_an_error(open_end):
    with closing(Remote()) as target:
        target.open(POOL_BYTES, None, TransportConfig(backend="tcp"), "127.0.0.1", SECRET)
        writer = open_end("tcp")
        offers = msgspec.convert(target.on_endpoint("offer", "w", writer.describe()), list[Offer])
        link = eventually(writer.connect(offers).poll)
        for lane in link._lanes:
            lane.connection.set_timeout(0.2)
        target.process.send_signal(signal.SIGSTOP)
        os.waitpid(target.process.pid, os.WUNTRACED)
        transfers = [link.write(np.array([[0, 0, POOL_BYTES]])) for _ in range(3)]
        for transfer in transfers:
            with pytest.raises(TransportError, match=r"silent for 0\.2 s"):
                eventually(transfer.poll)


def test_a_fence_spares_a_later_process_with_the_writers_pid(open_end):
    target = open_end("shm")
    with closing(Remote()) as bystander:
        earlier = replace(Process.current(), pid=bystander.process.pid, started="an earlier time")
        target.offer("w", msgspec.msgpack.encode(earlier))
        target.use("w", "shm")
        assert target.fence("w")
        assert bystander.mapped_pools() == 0  # it still answers


def test_a_process_is_not_judged_by_the_proc_of_another_pid_namespace():
    script = "from transport.process import Process; print(Process.current().is_visible())"
    command = ["unshare", "--pid", "--fork", sys.executable, "-c", script]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.stderr.startswith("unshare:"):
        pytest.skip(result.stderr)
    assert result.stdout == "False\n"


def test_an_abandoned_attempt_leaves_no_connection(open_end):
    writer, target = open_end("tcp"), open_end("tcp")
    connecting = writer.connect(target.offer("w", writer.describe()))
    eventually(lambda: target.stats()["tcp_connections"] == tcp.LANES)
    connecting.cancel()
    eventually(lambda: target.stats()["tcp_connections"] == 0)


def test_without_linuxs_files_auto_uses_tcp(open_end, monkeypatch):
    monkeypatch.delattr(os, "memfd_create")
    writer, target = open_end(), open_end()
    link = connect(writer, target)
    assert link.backend == "tcp"
    assert_carries(link, writer, target)


def test_a_host_pool_is_untouched_unnamed_and_needs_few_packages():
    script = """
import os, sys
before = set(sys.modules)
import transport.check
from hardware.memory import allocate_pool
pool = allocate_pool(1 << 36, None)
pool.write(1 << 35, b"x")
status = os.fstat(pool.fd)
assert status.st_nlink == 0 and status.st_blocks * 512 <= 2 << 20, status
paths = {name: repr(sys.modules[name]) for name in set(sys.modules) - before}
print(*{name.partition(".")[0] for name, path in paths.items() if "site-packages" in path})
"""
    packages = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert packages - {"typing_extensions"} == {"msgspec", "numpy", "xxhash"}
