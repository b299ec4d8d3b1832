"""Clients that leave, and workers that fail."""

import random

import openai
import pytest

from tests.router.simulated import finish, wait_until

PATH = "/v1/completions"
TEXT = "渡し船 crosses the river"


def busy_decode(cluster):
    return wait_until(lambda: [worker for worker in cluster.role("decode") if worker.active])[0]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("state", ["queued", "prefilling", "decoding"])
def test_a_client_that_leaves_cancels(simulate, state, stream):
    cluster, router = simulate(status={"max_num_seqs": 1})
    cluster.hold_prefill, cluster.hold_after = state != "decoding", 3
    connection = router.start(PATH, {"prompt": ["a", "b"], "n": 2, "stream": stream})
    wait_until(lambda: cluster.generates)
    if state == "queued":
        waiting = router.start(PATH, {"prompt": "c", "stream": stream})
        wait_until(lambda: router.metric("num_requests_waiting") == 2)
        waiting.close()
        wait_until(lambda: router.metric("num_requests_waiting") == 1)
    if state == "decoding":
        wait_until(lambda: router.metric("charged_tokens", role="decode") == 1 + 2 * 3)
    connection.close()
    cluster.wait_until_idle()
    assert len(cluster.generates) == 1
    assert router.metric("requests_total", status="499") == 1 + (state == "queued")


def test_many_clients_leave_at_random_moments(simulate):
    cluster, router = simulate(2, 2, status={"max_num_seqs": 8})
    cluster.say("x" * 50)
    cluster.hold_after = 40
    draws, connections = random.Random(0), []
    for _ in range(1000):
        body = {"prompt": "a", "max_tokens": 50, "n": draws.randint(1, 3)}
        connections.append(router.start(PATH, body | {"stream": draws.random() < 0.5}))
        if len(connections) > 12:
            connections.pop(draws.randrange(len(connections))).close()
    for connection in connections:
        connection.close()
    cluster.wait_until_idle()
    cluster.hold_after = None
    assert router.complete().choices[0].text == "x" * 16


@pytest.mark.parametrize("how", ["killed", "killed but still listed", "unlisted", "garbled"])
def test_a_stream_goes_on_when_its_decode_worker_is_lost(simulate, how):
    cluster, router = simulate(decode=2)
    cluster.say(TEXT, TEXT[::-1])
    cluster.hold_after = 4  # within a character
    options = {"n": 2, "max_tokens": 50, "stream_options": {"include_usage": True}}
    stream = router.complete("p" * 40, stream=True, **options)
    chunks = [next(stream) for _ in range(8)]
    victim = busy_decode(cluster)
    (spare,) = set(cluster.role("decode")) - {victim}
    if how == "garbled":
        cluster.call(victim.send_frame, victim.watchers[0], b"not a frame of ours" * 2)
    elif how == "unlisted":
        cluster.unlist(victim)
    else:
        cluster.kill(victim, unlist=how == "killed")
    wait_until(lambda: len(spare.generates) == 2)
    cluster.kill(victim)
    cluster.hold_after = None
    *chunks, last = *chunks, *stream
    for index, text in enumerate([TEXT, TEXT[::-1]]):
        assert "".join(c.choices[0].text for c in chunks if c.choices[0].index == index) == text
    assert last.usage.completion_tokens == 2 * (len(TEXT.encode()) + 1)
    assert (last.usage.prompt_tokens, last.usage.prompt_tokens_details.cached_tokens) == (40, 0)
    assert sorted((r.choices, len(r.emitted)) for r in spare.generates) == [((0,), 4), ((1,), 4)]
    assert all(request.sampling == victim.generates[0].sampling for request in spare.generates)


def test_a_request_waits_for_the_replacement(cluster, router):
    cluster.hold_after = 2
    connection = router.start(PATH, {"prompt": "a"})
    cluster.kill(busy_decode(cluster))
    wait_until(lambda: router.request("/ready").status == 503)
    assert router.request("/health").status == 200
    assert router.request(PATH, {"prompt": "a" * 4096}).status == 400
    cluster.hold_after = None
    cluster.add_worker("decode")
    assert finish(connection).json["choices"][0]["text"] == "Hello, world!"


def test_a_prompt_moves_when_its_prefill_worker_is_lost(simulate):
    cluster, router = simulate(prefill=2)
    cluster.hold_prefill = True
    connection = router.start(PATH, {"prompt": "a", "n": 2})
    (first,) = wait_until(lambda: cluster.generates)
    cluster.kill(cluster.workers[first.prefill])
    second = wait_until(lambda: cluster.generates[1:])[0]
    cluster.hold_prefill = False
    assert len(finish(connection).json["choices"]) == 2
    assert (second.prefill, second.choices) == (cluster.role("prefill")[0].id, (0, 1))
    assert [cancel.request_id for cancel in cluster.role("decode")[0].cancels] == [first.request_id]


def test_a_failed_handoff_tries_another_prefill_worker(simulate):
    cluster, router = simulate(prefill=2)
    router.complete("x" * 2000)
    cluster.failures = ["handoff"]
    assert router.complete("x" * 2000).choices[0].text == "Hello, world!"
    first, failed, retried = (request.prefill for request in cluster.generates)
    assert first == failed != retried
    assert router.metric("retries_total", cause="handoff") == 1


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("cause", "status", "attempts"),
    [("invalid", 400, 1), ("handoff", 503, 2), ("overloaded", 429, 2)],
)
def test_a_failure_before_the_first_token_is_a_status(simulate, cause, status, attempts, stream):
    cluster, router = simulate(max_retries=1)
    cluster.failures = [cause] * 5
    with pytest.raises(openai.APIStatusError, match="ouch") as raised:
        router.complete(stream=stream)
    assert (raised.value.status_code, len(cluster.generates)) == (status, attempts)


def test_a_failure_after_the_first_token_is_an_error_event(simulate):
    cluster, router = simulate(unavailable_timeout_s=0.3)
    cluster.hold_after = 1
    stream = router.complete(stream=True)
    assert next(stream).choices[0].text == "H"
    cluster.kill(busy_decode(cluster))
    with pytest.raises(openai.APIError, match="no worker was ready"):
        next(stream)
    wait_until(lambda: router.metric("requests_total", status="503") == 1)


def test_stopping_the_router_ends_streams_with_an_error(cluster):
    router = cluster.add_router()
    cluster.wait_until_connected()
    cluster.hold_after = 1
    response = router.start(PATH, {"prompt": "a", "stream": True}).getresponse()
    cluster.routers.pop().close()
    body = response.read()
    assert b"shutting down" in body
    assert b"[DONE]" not in body
    cluster.hold_after = None


def test_before_any_worker_is_ready(simulate):
    cluster, router = simulate(prefill=1, decode=0, unavailable_timeout_s=0.2)
    assert router.request("/ready").status == router.request("/accepting").status == 503
    response = router.request(PATH, {"prompt": "a"})
    assert (response.status, response.headers["Retry-After"]) == (503, "1")
    decode = cluster.add_worker("decode")
    cluster.wait_until_connected()
    assert router.request("/ready").status == 200
    assert not decode.generates


def test_a_cluster_that_was_never_paired_does_not_fall_back(simulate):
    cluster, router = simulate(decode=0, unavailable_timeout_s=1, fallback_grace_s=0.01)
    cluster.unlist(prefill := cluster.role("prefill")[0])
    cluster.add_worker("decode")
    cluster.wait_until_connected()
    assert router.request(PATH, {"prompt": "a"}).status == 503
    cluster.kill(prefill)


def test_without_prefill_workers_the_decode_worker_computes_visibly(simulate, caplog):
    cluster, router = simulate(fallback_grace_s=0.2)
    cluster.kill(cluster.role("prefill")[0])
    wait_until(lambda: router.request("/ready").status == 503)
    assert router.complete().choices[0].text == "Hello, world!"
    assert cluster.generates[-1].prefill is None
    assert router.metric("fallbacks_total") == 1
    assert "no prefill worker is healthy" in caplog.text
    replacement = cluster.add_worker("prefill")
    cluster.wait_until_connected()
    router.complete()
    assert cluster.generates[-1].prefill == replacement.id


def test_a_short_gap_in_prefill_workers_is_waited_out(simulate):
    cluster, router = simulate(fallback_grace_s=600)
    cluster.kill(cluster.role("prefill")[0])
    wait_until(lambda: router.request("/ready").status == 503)
    connection = router.start(PATH, {"prompt": "a"})
    wait_until(lambda: router.metric("num_requests_waiting"))
    replacement = cluster.add_worker("prefill")
    assert finish(connection).status == 200
    assert [request.prefill for request in cluster.generates] == [replacement.id]


def test_unified_is_no_fallback(simulate):
    cluster, router = simulate(prefill=0)
    router.complete()
    assert (cluster.generates[0].prefill, router.metric("fallbacks_total")) == (None, 0)
    assert router.request("/ready").status == 200


def test_serving_goes_on_without_the_controller(cluster, router):
    cluster.controller_away = True
    assert [router.complete().choices[0].text for _ in range(3)] == ["Hello, world!"] * 3


def test_the_context_limit_is_the_least_and_outlives_its_worker(cluster, router):
    (decode,) = cluster.role("decode")
    decode.max_model_len = 100
    router.settle()
    cluster.kill(decode)
    router.settle()
    assert router.client.models.list().data[0].max_model_len == 100
