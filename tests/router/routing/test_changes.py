"""Workers that drain, switch roles or have several ranks, and retries that are earned back."""

import pytest

from router.routing.generation import PROGRESS_TOKENS
from tests.router.routing.test_failures import PATH, busy_decode
from tests.router.simulated import finish, wait_until

HELLO = "Hello, world!"


def text_of(connection):
    return finish(connection).json["choices"][0]["text"]


def wait_for_tokens(router, count):
    """Of the one running request, whose prompt is one token."""
    wait_until(lambda: router.metric("charged_tokens", role="decode") == 1 + count)


def add_group(cluster, role, name):
    return [cluster.add_worker(role, f"{name}.{rank}", group=name) for rank in range(4)]


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_draining_worker_finishes_its_requests_and_gets_no_more(simulate, role):
    cluster, router = simulate(2, 2, drain_grace_s=600)
    cluster.hold_prefill = True
    connection = router.start(PATH, {"prompt": "a"})
    decode = busy_decode(cluster)
    leaving = decode if role == "decode" else cluster.workers[decode.generates[0].prefill]
    leaving.state = "draining"
    router.settle()
    cluster.hold_prefill = False
    assert text_of(connection) == HELLO
    for _ in range(4):
        router.complete()
    visits = [(w.id, request.prefill) for w in cluster.role("decode") for request in w.generates]
    assert (len(visits), sum(leaving.id in visit for visit in visits)) == (5, 1)


@pytest.mark.parametrize("how", ["its time is up", "it stops"])
@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_what_is_left_on_a_draining_worker_moves_for_free(simulate, role, how):
    grace_s = 600 if how == "it stops" else 0.05
    cluster, router = simulate(2, 2, max_retries=0, drain_grace_s=grace_s)
    cluster.hold_prefill, cluster.hold_after = role == "prefill", 3
    connection = router.start(PATH, {"prompt": "a"})
    wait_for_tokens(router, 3 if role == "decode" else 0)
    decode = busy_decode(cluster)
    leaving = decode if role == "decode" else cluster.workers[decode.generates[0].prefill]
    leaving.state = "draining"
    if how == "it stops":
        router.settle()
        cluster.kill(leaving)
    wait_until(lambda: len({*map(id, cluster.generates + decode.generates)}) == 2)
    wait_until(lambda: how == "it stops" or not leaving.active)
    cluster.hold_prefill, cluster.hold_after = False, None
    assert text_of(connection) == HELLO
    assert router.metric("retries_total") == 0
    assert router.metric("migrations_total", cause="drained") == (role == "decode")


def test_requests_outlast_a_slow_replacement_of_the_only_decode_worker(simulate):
    cluster, router = simulate(max_retries=0, drain_grace_s=0, unavailable_timeout_s=0.3)
    cluster.hold_after = 3
    running = router.start(PATH, {"prompt": "a"})
    leaving = busy_decode(cluster)
    leaving.state = "draining"
    router.settle()
    waiting = router.start(PATH, {"prompt": "b"})
    for _ in range(10):
        router.settle()
    assert not leaving.cancels
    successor = cluster.add_worker("decode", state="starting")
    cluster.kill(leaving)
    for _ in range(15):  # twice the time-out
        router.settle()
    assert (router.request("/ready").status, router.request("/accepting").status) == (503, 200)
    successor.state, cluster.hold_after = "ready", None
    assert [text_of(running), text_of(waiting)] == [HELLO, HELLO]


def test_a_replacement_that_fails_ends_the_wait(simulate):
    cluster, router = simulate(unavailable_timeout_s=0.2)
    (decode,) = cluster.role("decode")
    decode.state = "draining"
    router.settle()
    decode.state = "failed"
    assert router.request(PATH, {"prompt": "a"}).status == 503
    assert router.request("/accepting").status == 200  # an answer beats a refused connection


def test_only_a_router_that_cannot_reach_ready_workers_stops_accepting(simulate):
    cluster, router = simulate(unavailable_timeout_s=0.1)
    cluster.kill(cluster.role("decode")[0], unlist=False)
    wait_until(lambda: router.request("/accepting").status == 503)
    cluster.role("decode")[0].state = "starting"
    wait_until(lambda: router.request("/accepting").status == 200)


def test_a_worker_switches_role_at_the_same_address(simulate):
    cluster, router = simulate(prefill=2, policy="round-robin")
    worker = cluster.role("prefill")[0]
    worker.state = "draining"
    router.settle()
    cluster.call(vars(worker).update, id="decode-9", role="decode", state="ready")
    wait_until(lambda: router.metric("workers", role="decode") == 2)
    assert [router.complete().choices[0].text for _ in range(2)] == [HELLO] * 2
    assert [request.prefill for request in worker.generates] == [cluster.role("prefill")[0].id]


def test_a_new_controller_that_knows_nobody_yet_disturbs_nothing(simulate):
    cluster, router = simulate(max_retries=0)
    cluster.hold_after = 3
    connection = router.start(PATH, {"prompt": "a"})
    busy_decode(cluster)
    cluster.controller_is_new = True
    router.settle()
    cluster.hold_after = None
    assert [text_of(connection), router.complete().choices[0].text] == [HELLO, HELLO]


def test_requests_are_placed_on_ranks_and_drain_with_their_worker(simulate):
    cluster, router = simulate(prefill=1, decode=0, policy="round-robin")
    cluster.kill(cluster.role("prefill")[0])
    prefills, decodes = add_group(cluster, "prefill", "p"), add_group(cluster, "decode", "d")
    cluster.wait_until_connected()
    for _ in range(4):
        router.complete()
    assert [len(rank.generates) for rank in decodes] == [1] * 4
    assert {request.prefill for request in cluster.generates} == {rank.id for rank in prefills}
    assert [w["id"] for w in router.request("/v1/cluster").json["workers"]] == ["p", "d"]
    decodes[0].state = "draining"  # which is the whole worker's
    wait_until(lambda: router.metric("workers", role="decode") == 0)


def test_a_dead_ranks_siblings_cost_no_retry(simulate):
    cluster, router = simulate(decode=0)
    ranks = add_group(cluster, "decode", "d")
    cluster.wait_until_connected()
    cluster.hold_after = 3
    connection = router.start(PATH, {"prompt": "a"})
    cluster.kill(victim := busy_decode(cluster), unlist=False)
    wait_until(lambda: router.metric("num_requests_waiting"))
    cluster.hold_after = None
    cluster.add_worker("decode")
    assert text_of(connection) == HELLO
    assert [rank for rank in ranks if rank.generates] == [victim]
    cluster.unlist(victim)


@pytest.mark.parametrize(("stride", "kills"), [(PROGRESS_TOKENS - 1, 2), (PROGRESS_TOKENS, 4)])
def test_progress_earns_retries_back_but_not_for_ever(simulate, stride, kills):
    cluster, router = simulate(decode=5, max_retries=1)
    cluster.say("x" * 200)
    cluster.hold_after = 0
    connection = router.start(PATH, {"prompt": "a", "max_tokens": 200})
    for kill in range(1, kills + 1):
        victim = busy_decode(cluster)
        cluster.hold_after = kill * stride
        wait_for_tokens(router, kill * stride)
        cluster.kill(victim)
    assert f"gave up after {kills} attempts" in finish(connection).json["error"]["message"]


@pytest.mark.parametrize("policy", ["cache-aware", "least-loaded", "round-robin"])
def test_an_early_retry_counts_the_hit_but_not_its_own_work(simulate, policy, monkeypatch):
    monkeypatch.setattr("router.routing.retries.BACKOFF_S", 0.01)
    cluster, router = simulate(policy=policy)
    for cause, role, salt in ("handoff", "prefill", "a"), ("overloaded", "decode", "b"):
        router.complete("x" * 40, extra_body={"cache_salt": salt})
        cluster.failures, cluster.computes_in_vain = [cause], role
        usage = router.complete("x" * 100, extra_body={"cache_salt": salt}).usage
        assert usage.prompt_tokens_details.cached_tokens == 32


def test_a_decode_workers_own_work_is_no_hit_beside_another_prefill_worker(simulate):
    cluster, router = simulate(prefill=2)
    cluster.failures, cluster.computes_in_vain = ["handoff"], "decode"
    assert router.complete("x" * 100).usage.prompt_tokens_details.cached_tokens == 0


def test_an_early_retry_counts_a_hit_that_only_the_decode_worker_has(simulate):
    cluster, router = simulate()
    router.complete("x" * 40)
    cluster.kill(cluster.role("prefill")[0])
    cluster.add_worker("prefill")
    cluster.wait_until_connected()
    cluster.failures = ["handoff"]
    assert router.complete("x" * 40).usage.prompt_tokens_details.cached_tokens == 32


def test_a_worker_is_told_how_long_a_request_has_waited(cluster, router):
    cluster.failures = ["handoff"]
    router.complete()
    first, retried = cluster.generates
    assert 0 < first.waited_s < retried.waited_s


def test_prometheus_is_told_of_every_rank_by_its_place(simulate):
    cluster, router = simulate(prefill=0, decode=0, api_key="key")
    for rank in range(2):
        url = f"http://127.0.0.1:{rank + 1}/metrics"
        cluster.add_worker("decode", f"decode-3-7f3a.{rank}", "decode-3-7f3a", metrics_url=url)
    cluster.add_worker("prefill", "prefill-0-1234", state="failed", metrics_url=url)
    cluster.add_worker("decode", "decode-3-0bad.0", "decode-3-0bad", "draining", metrics_url=url)
    router.settle()
    assert router.request("/metrics/targets").json == [
        {"targets": ["127.0.0.1:1"], "labels": {"instance": "decode-3.0", "role": "decode"}},
        {"targets": ["127.0.0.1:2"], "labels": {"instance": "decode-3.1", "role": "decode"}},
    ]


def test_each_restart_is_counted_once(cluster, router):
    for step, restarts in enumerate([2, 3, 3, 0, 1]):  # then a new controller, which counts anew
        worker = cluster.add_worker(
            "decode", f"decode-7-{step}a", state="starting", restarts=restarts
        )
        router.settle()
        cluster.kill(worker)
        router.settle()
    assert router.metric("worker_restarts_total", role="decode") == 2


def test_gaps_between_tokens_are_counted(cluster, router):
    tokens = router.complete().usage.completion_tokens
    assert router.metric("inter_token_latency_seconds_count") == tokens - 1
    assert router.metric("first_token_stage_seconds_count") == 4


def test_a_worker_of_another_protocol_version_is_listed_and_gets_no_request(simulate, caplog):
    cluster, router = simulate(1, 1, policy="round-robin")
    old = cluster.add_worker("decode", "old", protocol=2)
    router.settle()
    assert "old" in [worker["id"] for worker in router.request("/v1/cluster").json["workers"]]
    for _ in range(4):
        router.complete()
    assert not old.generates and router.metric("workers", role="decode") == 1
    assert caplog.text.count("workers of protocol version 2 get no requests") == 1
