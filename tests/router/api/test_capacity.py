"""The router's memory for bodies and replies, silent connections, and replies in pieces."""

import contextlib
import gzip
import itertools
import json
import random
import socket
from unittest import mock

import pytest

from router.api import body_json
from router.api.capacity import MemoryBudget, MemoryHold
from router.api.pieces import LargeItems, encode, json_pieces
from router.errors import ApiError
from router.text import large_json
from router.text.stop_strings import StopStrings, unfinished_marker
from tests.router.routing.test_failures import PATH
from tests.router.simulated import wait_until

MIB = 1 << 20


def connect(router, first_bytes=b""):
    connection = socket.create_connection(("127.0.0.1", router.port), timeout=60)
    connection.sendall(first_bytes)
    return connection


def test_unfinished_uploads_are_refused_at_their_headers_once_memory_is_short(simulate):
    _, router = simulate(max_buffered_bytes=9 * MIB)
    headers = b"POST /tokenize HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n"
    with contextlib.ExitStack() as uploads:
        for _ in range(3):
            uploads.enter_context(connect(router, headers % MIB))
        wait_until(lambda: router.metric("buffered_bytes") == 6 * MIB)
        for size, status in (MIB, b"429"), (3 * MIB, b"413"):
            reply = uploads.enter_context(connect(router, headers % size)).recv(4096)
            assert reply.split()[1] == status
        assert router.complete().choices[0].text == "Hello, world!"
    wait_until(lambda: not router.metric("buffered_bytes"))


@pytest.mark.parametrize("kind", ["compressed", "many values"])
def test_a_body_counts_by_what_it_becomes(simulate, kind):
    _, router = simulate(max_buffered_bytes=4 * MIB)
    if kind == "compressed":
        body, headers = gzip.compress(b" " * 3 * MIB), {"Content-Encoding": "gzip"}
    else:
        body, headers = {"prompt": "a", "metadata": {"a": [0] * 100_000}}, {}
    refusal = router.request(PATH, body, headers)
    assert refusal.status == 413 and "--max-buffered-bytes" in refusal.text


def test_a_reply_that_outgrows_the_memory_is_ended_but_streams(simulate):
    cluster, router = simulate(max_buffered_bytes=MIB)
    cluster.say("x" * 1000)
    cluster.tokens_per_step = 20
    body = {"prompt": "a", "max_tokens": 1000, "logprobs": 5}
    refusal = router.request(PATH, body)
    assert refusal.status == 413 and "--max-buffered-bytes" in refusal.text
    assert router.request(PATH, body | {"stream": True}).text.endswith("[DONE]\n\n")
    wait_until(lambda: not router.metric("buffered_bytes"))


def test_one_tenant_cannot_take_the_memory_of_all():
    def admit(tenant):
        hold = MemoryHold(budget)
        hold.tenant = tenant
        hold.admit(10)

    budget = MemoryBudget(100)
    for tenant in ["loud"] * 5 + ["quiet"] * 2:
        admit(tenant)
    with pytest.raises(ApiError, match="is full"):
        admit("loud")
    admit("third")


def test_one_tenants_growing_replies_leave_room_for_the_others():
    budget = MemoryBudget(10_000)
    *replies, quiet = (MemoryHold(budget) for _ in range(101))
    for reply in replies:
        reply.tenant = "loud"
    with pytest.raises(ApiError, match="is full"):
        for reply in itertools.cycle(replies):
            reply.grow(1)
    quiet.tenant = "quiet"
    quiet.admit(1000)
    assert 7500 < budget.by_tenant["loud"] <= 8000


@pytest.mark.parametrize("tenant", ["", "search"])
def test_a_lone_reply_may_grow_to_half_of_the_memory(tenant):
    reply = MemoryHold(MemoryBudget(100))
    reply.tenant = tenant
    for _ in range(50):
        reply.grow(1)
    with pytest.raises(ApiError, match="over half"):
        reply.grow(1)


def test_a_connection_without_a_request_is_closed_and_a_used_one_is_kept(simulate):
    _, router = simulate(client_timeout_s=0.3)
    used = router.start("/health")
    used.getresponse().read()
    with connect(router) as silent, connect(router, b"POST /tokenize HTTP/1.1\r\nHo") as halfway:
        assert silent.recv(1) == halfway.recv(1) == b""
    with contextlib.closing(used):
        used.request("GET", "/health")
        assert used.getresponse().status == 200


def test_a_large_reply_is_rendered_only_as_it_is_read(simulate):
    _, router = simulate(max_model_len=1 << 20, max_buffered_bytes=16 * MIB, client_timeout_s=1)
    body = {"prompt": "x" * 400_000, "echo": True, "n": 128, "max_tokens": 1}
    for count, stream in enumerate([False, True], 1):
        with contextlib.closing(router.start(PATH, body | {"stream": stream})):
            wait_until(lambda count=count: router.metric("requests_total", status="408") == count)
    reply = router.request(PATH, body)
    assert len(reply.text) > 48 * MIB
    assert {choice["text"] for choice in reply.json["choices"]} == {body["prompt"] + "H"}


def test_steps_keep_their_order_behind_a_large_first_one(cluster, router):
    body = {"prompt": "x" * 3000, "echo": True, "logprobs": 2, "n": 3}
    whole = router.request(PATH, body).json["choices"]
    events = router.request(PATH, body | {"stream": True}).text.split("\n\n")[:-2]
    steps = [json.loads(event.removeprefix("data: "))["choices"][0] for event in events]
    for choice in whole:
        own = [step for step in steps if step["index"] == choice["index"]]
        assert "".join(step["text"] for step in own) == "x" * 3000 + "Hello, world!"
        for name, values in choice["logprobs"].items():
            assert [value for step in own for value in step["logprobs"][name]] == values


def test_pieces_add_up_to_the_json_and_stay_small():
    def value():
        items = LargeItems({"long": iter(range(5000)), "none": iter(())} for _ in range(2))
        return {"items": items, "empty": {}, "é\n": [{1: None}], "also": LargeItems([])}

    pieces = list(json_pieces(value()))
    assert b"".join(pieces) == encode(value()) and max(map(len, pieces)) < 2000
    assert json.loads(encode(value()))["items"][1] == {"long": list(range(5000)), "none": []}


@pytest.mark.parametrize("ending", [b"1e3", b'"\\ud83d\\ude00\xc3\xa9"', b"[{}, null, -0.5]"])
def test_a_body_of_very_many_values_is_read_and_written_like_any_other(monkeypatch, ending):
    raw = b'{"a": {"b": [1, "\\n", true]}, "prompt": %b}' % ending
    quickly = body_json.decode_object(raw)
    for name in "QUICK_MARKS", "QUICK_VALUES":
        monkeypatch.setattr(large_json, name, -1)
    assert body_json.decode_object(raw) == large_json.read_object(raw.decode()) == quickly
    assert large_json.dumps(quickly, ensure_ascii=False) == json.dumps(quickly, ensure_ascii=False)
    monkeypatch.setattr(large_json, "MAX_KEYS", 2)
    for broken, problem in (
        (b'{"prompt": NaN}', "prompt: holds NaN"),
        (b'{"user": "\\ud83d"}', "user: holds"),
        (b'{"a": 1,}', "not valid JSON"),
        (b'{"a": "\xff"}', "not valid JSON"),
        (b"[" * 5000, "nested deeper"),
        (b'{"a": 1, "b": 2, "c": 3}', "over 2 keys"),
    ):
        with pytest.raises(ApiError, match=problem):
            body_json.decode_object(broken)


@pytest.mark.parametrize("separator", [",", ", ", ",\r\n\t", " ," + " " * 70])
@pytest.mark.parametrize("count", [16, 17, 8193, 20_000])
def test_runs_of_token_ids_are_read_as_the_standard_library_reads_them(separator, count):
    ids = separator.join(map(str, range(count)))
    for rest in "", ".5", "e2", ",-1", ',"1,2"', f",[{ids}],{ids}", "0" * 30:
        assert large_json.read_slowly(text := f"[{ids}{rest}]") == json.loads(text)
    for broken in f"[{ids},]", f"[,{ids}]", f"[{ids},01,{ids}]", f"[{ids},,1]", f"[{ids}":
        with pytest.raises(json.JSONDecodeError) as expected:
            json.loads(broken)
        with pytest.raises(json.JSONDecodeError) as found:
            large_json.read_slowly(broken)
        assert found.value.pos == pytest.approx(expected.value.pos, abs=1)


def test_very_long_integers_are_left_to_the_slow_codecs_and_keep_their_value():
    value = {"a": [10**4000 + 1] * 100}
    raw = json.dumps(value).encode()
    assert not large_json.is_quick_to_read(raw)
    assert large_json.is_quick_to_read(json.dumps({"a": [10**18] * 20_000}).encode())
    with mock.patch("json.dumps", side_effect=AssertionError("it would hold the GIL")):
        assert large_json.dumps(body_json.decode_object(raw)).encode() == raw


def test_a_long_answer_keeps_every_logprob_in_order(cluster, router):
    cluster.say(text := "abcdefg" * 100)
    cluster.tokens_per_step = 30
    scores = router.complete(max_tokens=700, logprobs=1).choices[0].logprobs
    assert scores.token_logprobs == [-token / 1024 for token in cluster.encode(text)]


def test_overlapping_stop_strings_hold_back_only_what_may_become_one():
    draws = random.Random(0)
    for _ in range(300):
        stops = ["".join(draws.choices("ab", k=draws.randint(2, 6))) for _ in range(3)]
        matcher, text = StopStrings(stops, keep_stop=False), ""
        for _ in range(8):
            text += (new := "".join(draws.choices("aabc", k=2)))
            matcher.feed(new, may_stop=False)
            assert matcher.held == text[min(unfinished_marker(text, stop) for stop in stops) :]
