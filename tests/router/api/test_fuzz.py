"""A broken worker that knows the secret, so that its outputs get as far as a reply."""

import json
import random
import socket

import msgspec
import pytest

from protocol.requests import Logprobs, Outputs
from router.api.sender import CHUNK_BYTES
from tests.chaos.test_fuzz import mutate
from tests.router.routing.test_changes import HELLO
from tests.router.routing.test_failures import PATH
from tests.router.simulated import finish


def test_a_first_token_that_cannot_be_shown_is_a_status(simulate, monkeypatch, caplog):
    _, router = simulate()
    lopsided = Logprobs(-1.0, top_ids=[1], top_logprobs=[])
    monkeypatch.setattr("tests.router.simulated.logprobs_of", lambda *_: lopsided)
    assert router.request(PATH, {"prompt": "a", "logprobs": 1, "stream": True}).status == 500
    assert "ValueError" in caplog.text
    caplog.clear()


def test_a_step_that_cannot_be_shown_after_the_headers_is_an_event(simulate, monkeypatch, caplog):
    _, router = simulate()
    lopsided = Logprobs(-1.0, top_ids=[1], top_logprobs=[])
    monkeypatch.setattr("tests.router.simulated.logprobs_of", lambda *_: lopsided)
    reply = router.request(PATH, {"prompt": [70], "logprobs": 1, "echo": True, "stream": True})
    assert reply.status == 200 and reply.text.strip().startswith('data: {"error"')
    assert "ValueError" in caplog.text
    caplog.clear()


def test_a_whole_reply_that_breaks_midway_is_cut_off(simulate, monkeypatch, caplog):
    def whole(reply):
        yield b" " * CHUNK_BYTES
        raise ValueError("a bug")

    _, router = simulate()
    monkeypatch.setattr("router.api.dialects.choices.ChoicesReply.whole", whole)
    with socket.create_connection(("127.0.0.1", router.port), timeout=60) as connection:
        body = json.dumps({"prompt": "a", "logprobs": 1})
        head = f"POST {PATH} HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        received = b"".join(iter(lambda: connection.recv(1 << 20), b""))
    assert received.count(b"HTTP/1.1") == 1 and not received.endswith(b"0\r\n\r\n")
    assert "a bug" in caplog.text
    caplog.clear()


@pytest.mark.slow
def test_every_reply_ends_in_good_form_and_the_router_serves_on(simulate, monkeypatch, caplog):
    cluster, router = simulate(max_retries=1, stall_timeout_s=0.3)
    [worker], draws, statuses = cluster.role("decode"), random.Random(0), set()

    def emit(to, event):
        message = msgspec.msgpack.decode(msgspec.msgpack.encode(Outputs(events=[event])))
        message = mutate(message, draws) if draws.random() < 0.3 else message
        worker.send_frame(to, worker._codec.encode(message))

    with monkeypatch.context() as patch:
        patch.setattr(worker, "_emit", emit)
        for _ in range(400):
            body = {"prompt": "ab c", "logprobs": 2, "max_tokens": 4, "n": draws.randint(1, 3)}
            body |= {name: draws.random() < 0.5 for name in ("echo", "stream")}
            reply = finish(router.start(PATH, body))
            statuses.add(reply.status)
            if reply.status != 200:
                assert reply.json["error"]["message"]
            elif body["stream"]:
                assert reply.text.split("\n\n")[-2].startswith(("data: [DONE]", 'data: {"error"'))
    worker.active.clear()  # the simulation gives up on a retry that brings altered tokens
    caplog.clear()
    assert statuses == {200, 500, 503}
    assert router.complete().choices[0].text == HELLO
