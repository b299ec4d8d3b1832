"""Overload, slow clients, keys and request ids."""

import gc
import logging
import socket
import threading

import openai
import pytest

from router.api.dialects.completions import CompletionBody
from router.server import THREADS
from router.text import grammar
from router.text.tokenizer import Tokenizer
from tests.router.routing.test_failures import PATH
from tests.router.simulated import finish, wait_until


def test_a_full_queue_answers_429_and_the_probes_still_answer(simulate):
    cluster, router = simulate(status={"max_num_seqs": 1}, max_queued_requests=3)
    cluster.hold_after = 1
    accepted = []
    for count in range(4):
        accepted.append(router.start(PATH, {"prompt": [10 + count]}))
        wait_until(lambda: router.metric("num_requests_running") == 1)
        wait_until(lambda count=count: router.metric("num_requests_waiting") == count)
    with pytest.raises(openai.RateLimitError) as raised:
        router.complete()
    assert raised.value.response.headers["Retry-After"] == "1"
    assert router.request("/health").status == router.request("/ready").status == 200
    cluster.hold_after = None
    assert [finish(connection).status for connection in accepted] == [200] * 4
    assert [request.prompt for request in cluster.generates] == [[10], [11], [12], [13]]


def test_waiting_for_room_has_a_deadline(simulate):
    cluster, router = simulate(status={"max_num_seqs": 1}, queue_timeout_s=0.2)
    cluster.hold_after = 1
    with router.complete(stream=True), pytest.raises(openai.RateLimitError, match="had room"):
        router.complete()


def test_a_silent_worker_has_a_deadline(simulate):
    cluster, router = simulate(decode=2, stall_timeout_s=0.2, max_retries=1)
    cluster.hold_prefill = True
    with pytest.raises(openai.InternalServerError, match="was silent"):
        router.complete()
    wait_until(lambda: [len(worker.generates) for worker in cluster.role("decode")] == [1, 1])


def test_a_client_that_stops_reading_is_cut_off(simulate):
    cluster, router = simulate(max_model_len=1 << 20)
    cluster.say("x" * 100_000)
    cluster.tokens_per_step = 100
    body = {"messages": [{"role": "user", "content": "a"}], "stream": True}
    unread = router.start("/v1/chat/completions", body | {"logprobs": True, "top_logprobs": 20})
    wait_until(lambda: router.metric("requests_total", status="408"))
    assert router.metric("generation_tokens_total") < 100_000
    cluster.wait_until_idle()
    unread.close()


def test_a_large_echo_is_not_taken_for_a_slow_reader(simulate):
    _, router = simulate(max_model_len=1 << 20)
    body = {"prompt": "x" * 60_000, "echo": True, "logprobs": 20, "stream": True}
    response = router.request(PATH, body)
    assert len(response.text) > 8 << 20
    assert response.text.endswith("data: [DONE]\n\n")


def test_a_body_that_never_comes_has_a_deadline(simulate):
    _, router = simulate(client_timeout_s=0.2)
    with socket.create_connection(("127.0.0.1", router.port), timeout=60) as connection:
        connection.sendall(b"POST /tokenize HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{")
        assert connection.recv(12) == b"HTTP/1.1 408"


def test_streams_flow_while_a_large_prompt_is_tokenized(cluster, router, monkeypatch):
    began, may_end, encode = threading.Event(), threading.Event(), Tokenizer.encode

    def slow_encode(self, text, add_special_tokens):
        if len(text) > 10_000:
            began.set()
            assert may_end.wait(60)
        return encode(self, text, add_special_tokens)

    monkeypatch.setattr(Tokenizer, "encode", slow_encode)
    large = router.start("/tokenize", {"prompt": "x" * 20_000})
    assert began.wait(60)
    assert len(list(router.complete(stream=True))) == 14
    may_end.set()
    assert finish(large).json["count"] == 20_000


def test_slow_schemas_do_not_hold_up_other_prompts(simulate, monkeypatch):
    _, router = simulate(max_model_len=1 << 15)
    began, may_end = threading.Semaphore(0), threading.Event()

    def slow_trial(rules):
        began.release()
        may_end.wait()
        return "too slow"

    monkeypatch.setattr(grammar, "_problem_with", slow_trial)
    body = {"prompt": "a", "response_format": {"type": "json_object"}}
    slow = [router.start(PATH, body) for _ in range(THREADS)]
    try:
        assert all(began.acquire(timeout=60) for _ in slow)
        assert router.complete("x" * 20_000).choices[0].text == "Hello, world!"
    finally:
        may_end.set()
    assert [finish(connection).status for connection in slow] == [400] * THREADS


def test_finished_requests_are_freed_without_the_cycle_collector(cluster, router):
    gc.collect()
    gc.disable()
    try:
        for fields in {}, {"stream": True}, {"max_tokens": 9999}, {"prompt": "x" * 9999}:
            router.request(PATH, {"prompt": "a"} | fields)
        cluster.failures = ["invalid"]
        router.request(PATH, {"prompt": "a"})
        cluster.hold_after = 1
        with router.complete(stream=True):
            pass
        wait_until(lambda: not any(type(kept) is CompletionBody for kept in gc.get_objects()))
    finally:
        gc.enable()


def test_the_key_guards_all_but_probes_and_metrics(simulate):
    _, router = simulate(api_key="sesame")
    guarded = ["/v1/models", "/v1/cluster", "/nowhere", PATH, "/tokenize", "/detokenize"]
    for header in "", "Bearer sesam", "Basic sesame", "sesame", "Bearer \xff":
        for path in guarded:
            response = router.request(path, headers={"Authorization": header})
            assert (response.status, response.json["error"]["code"]) == (401, "invalid_api_key")
    assert [router.request(path).status for path in ("/health", "/ready", "/metrics")] == [200] * 3
    assert router.complete().choices[0].text == "Hello, world!"


def test_the_request_id_is_kept_everywhere(cluster, router, caplog):
    caplog.set_level(logging.INFO, "router")
    cluster.failures = ["handoff"]
    for stream in False, True:
        response = router.request(PATH, {"prompt": "a", "stream": stream}, {"X-Request-Id": "r-7"})
        assert response.headers["X-Request-Id"] == "r-7"
        assert '"id":"cmpl-r-7"' in response.text
    assert [request.trace_id for request in cluster.generates] == ["r-7"] * 3
    wait_until(lambda: caplog.text.count("request r-7") == 3)
    assert router.request(PATH, {}, {"X-Request-Id": "r-8"}).headers["X-Request-Id"] == "r-8"
    assert router.request(PATH, {"prompt": "a"}, {"X-Request-Id": "a b"}).status == 400
    made_up = router.request(PATH, {"prompt": "a"}).headers["X-Request-Id"]
    assert made_up == cluster.generates[-1].trace_id != ""


def test_keys_and_prompts_stay_out_of_logs_and_status(simulate, caplog):
    caplog.set_level(logging.DEBUG, "router")
    cluster, router = simulate(api_key="sesame")
    cluster.failures = ["handoff"]
    router.complete("confidential", extra_body={"cache_salt": "pepper"})
    with pytest.raises(openai.BadRequestError):
        router.chat([{"role": "confidential", "content": "confidential"}])
    with socket.create_connection(("127.0.0.1", router.port), timeout=60) as connection:
        connection.sendall(b"GET /v1/models HTTP/1.1\r\nAuthorization: Bearer sesame\x01\r\n\r\n")
        assert b"400" in connection.recv(12)
    status = router.request("/v1/cluster", headers={"Authorization": "Bearer sesame"})
    shown = caplog.text + status.text + router.request("/metrics").text
    assert "malformed HTTP" in shown
    assert not [word for word in ("sesame", "confidential", "pepper") if word in shown]
