"""Every port of a running cluster's workers and controller, found by asking the kernel."""

import asyncio
import contextlib
import random
import socket
import threading
from typing import get_args

import psutil
import pytest

from deploy import control_plane
from hardware.distributed.mesh import Mesh, open_rendezvous
from protocol.admin import AdminAction
from protocol.config import ParallelConfig
from protocol.errors import ConfigError, RankError, WireError
from tests.support.network import only_loopback
from tests.support.oracle import assert_greedy, random_prompt
from tests.support.serving import environment, serve

SECRET, CONTROL_PORT = "sixteen letters!", 7000
CONTROL = f"127.0.0.1:{CONTROL_PORT}"
NOISE = random.Random(0).randbytes(1 << 16)
# A whole ZMTP 3.0 handshake, so that what follows is read as a frame.
ZMTP = b"\xff" + bytes(8) + b"\x7f\x03\x00" + b"NULL".ljust(52, b"\0")
ZMTP += b"\x04\x1c\x05READY\x0bSocket-Type\x00\x00\x00\x06DEALER"
HTTP2 = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
JUNK = [
    *(b"", b"\x01", bytes(4096), b"\xff" * 4096, NOISE),
    (1000).to_bytes(4, "little") + NOISE[:10],
    ZMTP + b"\x00\xff" + NOISE[:10],
    ZMTP + b"\x02" + (1 << 40).to_bytes(8, "big") + NOISE,
    HTTP2 + b"\xff\xff\xff" + NOISE,
    b"GET /" + b"a" * (1 << 17) + b" HTTP/1.1\r\n\r\n",
]


def send_junk(port):
    for junk in JUNK:
        with socket.create_connection(("127.0.0.1", port), 60) as stranger:  # noqa: SIM117
            with contextlib.suppress(ConnectionError):
                stranger.sendall(junk)


@pytest.fixture(scope="module")
def server(tiny_model):
    flags = ("--device", "cpu", "--transport", "tcp", "--decode-tp", 2)
    flags += ("--control-address", CONTROL, "--kv-cache-tokens", 2048)
    with only_loopback(), serve(tiny_model(), *flags, env=environment(KVFERRY_SECRET=SECRET)) as up:
        yield up


@contextlib.contextmanager
def changing_nothing(server, folder, seed):
    before = [(worker["id"], worker["state"]) for worker in server.workers()]
    yield
    prompt = random_prompt(70, seed)
    assert_greedy(folder, prompt, server.complete(prompt))
    server.wait_until_idle()
    assert [(worker["id"], worker["state"]) for worker in server.workers()] == before
    assert not server.total("handoff_failures")


def test_every_port_survives_junk_and_a_silent_stranger(server, tiny_model):
    ranks = [psutil.Process(pid) for worker in server.workers() for pid in worker["pids"]]
    sockets = [found for rank in ranks for found in rank.net_connections("tcp")]
    ports = {found.laddr.port for found in sockets if found.status == psutil.CONN_LISTEN}
    assert len(ranks) == 3 and len(ports) >= 7  # data for each; requests and metrics for two
    with contextlib.ExitStack() as silent, changing_nothing(server, tiny_model(), "junk"):
        for port in [*ports, CONTROL_PORT]:
            silent.enter_context(socket.create_connection(("127.0.0.1", port), 60))
            send_junk(port)


@pytest.mark.parametrize("action", get_args(AdminAction))
def test_each_command_refuses_a_wrong_secret_and_a_truncated_or_oversized_body(
    server, tiny_model, action
):
    with changing_nothing(server, tiny_model(), action):
        with pytest.raises(WireError, match="refused the secret"):
            asyncio.run(control_plane.call(CONTROL, "another secret", action, b'{"decode": 2}'))
        with pytest.raises(ConfigError, match="larger than max"):
            asyncio.run(control_plane.call(CONTROL, SECRET, action, b" " * (1 << 20) + b"{}"))
        if action != "bundle":  # which reads no body
            with pytest.raises(ConfigError):
                asyncio.run(control_plane.call(CONTROL, SECRET, action, b'{"decode": 2'))


def test_ranks_still_meet_after_junk_and_a_wrong_secret():
    rendezvous, meshes = open_rendezvous("127.0.0.1"), []

    def join(rank, secret=SECRET):
        meshes.append(
            Mesh(ParallelConfig(tp=2, rank=rank, rendezvous=rendezvous), "127.0.0.1", secret)
        )

    first = threading.Thread(target=join, args=[0], daemon=True)
    first.start()
    send_junk(int(rendezvous.rpartition(":")[2]))
    with pytest.raises(RankError, match="cannot join rank 0"):
        join(1, "another secret")
    join(1)
    first.join(60)
    sender, receiver = meshes
    with contextlib.closing(sender), contextlib.closing(receiver):
        sender.send(receiver.parallel.rank, b"hello")
        assert receiver.receive(sender.parallel.rank, 60) == b"hello"
