"""Requests that move: off a node that vanishes, with all their choices, and to a new worker."""

import asyncio
import contextlib

import pytest

from tests.router.routing.test_failures import PATH, busy_decode
from tests.router.simulated import finish, wait_until


class Cable:
    """Carries a worker's connections until it is cut. It then drops every byte, and closes none."""

    def __init__(self, port):
        self.cut, self._port, self._tasks = False, port, set()

    async def plug_in(self):
        self._server = await asyncio.start_server(self._join, "127.0.0.1")
        return f"tcp://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"

    def close(self):
        self._server.close()
        for task in self._tasks:
            task.cancel()

    async def _join(self, reader, writer):
        self._tasks.add(asyncio.current_task())
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._port)
        with contextlib.suppress(asyncio.CancelledError, ConnectionError):
            await asyncio.gather(self._carry(reader, far_writer), self._carry(far_reader, writer))

    async def _carry(self, reader, writer):
        with contextlib.closing(writer):
            while data := await reader.read(1 << 16):
                if not self.cut:
                    writer.write(data)


def test_a_stream_resumes_elsewhere_when_its_node_vanishes(simulate):
    cluster, router = simulate(decode=0)
    vanishing = cluster.add_worker("decode", state="starting")
    cable = Cable(int(vanishing.address.rpartition(":")[2]))
    vanishing.address, vanishing.state = cluster._loop.run(cable.plug_in()), "ready"
    cluster.hold_after = 5
    stream = router.complete(stream=True)
    text = "".join(next(stream).choices[0].text for _ in range(5))
    spare = cluster.add_worker("decode")
    cluster.wait_until_connected()
    cable.cut, cluster.hold_after = True, None  # The controller goes on listing it as ready.
    assert text + "".join(chunk.choices[0].text for chunk in stream) == "Hello, world!"
    assert [request.emitted for request in spare.generates] == [cluster.encode("Hello")]
    cluster.call(cable.close)


def test_begun_choices_move_as_one_request(simulate):
    cluster, router = simulate(decode=2, status={"continues_choices": True})
    cluster.say("Hello, world!", "Hi", "Good morning")
    cluster.hold_after = 4
    response = router.start(PATH, {"prompt": "a", "n": 63, "stream": True}).getresponse()
    events = [response.readline() + response.readline() for _ in range(21 * (4 + 3 + 4))]
    cluster.kill(busy_decode(cluster))
    [moved] = wait_until(lambda: cluster.generates)
    assert moved.choices == tuple(choice for choice in range(63) if choice % 3 != 1)
    assert moved.emitted_by(0) + moved.emitted_by(62) == cluster.encode("HellGood")
    cluster.hold_after = None
    rest = response.read()
    assert rest.endswith(b"[DONE]\n\n") and len(events) + rest.count(b"text_compl") == 21 * 30
    assert len(cluster.generates) == 1


@pytest.mark.parametrize("pairs", [True, False])
def test_requests_wait_for_the_only_decode_workers_replacement_to_pair(
    simulate, monkeypatch, pairs
):
    cluster, router = simulate(fallback_grace_s=0.001)
    [prefill], cluster.hold_after = cluster.role("prefill"), 1
    moved = router.start(PATH, {"prompt": "a"})
    cluster.kill(busy_decode(cluster))
    wait_until(lambda: router.metric("workers") == 1)
    fresh = router.start(PATH, {"prompt": "b"})
    successor = cluster.add_worker("decode", state="starting")
    successor.unhealthy, successor.state, cluster.hold_after = {prefill.id}, "ready", None
    cluster.wait_until_connected()
    wait_until(lambda: router.metric("num_requests_waiting") == 2)
    for _ in range(5):  # The router's timers try the queue again meanwhile.
        router.settle()
    assert not successor.generates
    if pairs:
        successor.unhealthy = set()
    else:
        monkeypatch.setattr("router.routing.placer.PAIRING_S", 0)
    assert finish(moved).status == finish(fresh).status == 200
    assert [request.prefill for request in successor.generates] == [
        prefill.id if pairs else None
    ] * 2
