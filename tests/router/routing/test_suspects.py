"""A request that kills each worker that it is given to, among others that do no harm."""

import openai
import pytest

from router.routing.generation import PROGRESS_TOKENS
from tests.router.routing.test_changes import HELLO, text_of, wait_for_tokens
from tests.router.routing.test_failures import PATH, busy_decode
from tests.router.simulated import finish, wait_until

POISON = {"X-Request-Id": "poison"}


def crash_under_the_poison(cluster, role="decode", by_itself=False):
    """Returns the successor, which is loading. Unless `by_itself`, the signal was SIGKILL."""

    def victims():
        for decode in cluster.role("decode"):
            live = {key[1] for key, choices in list(decode.active.items()) if choices}
            for request in decode.generates:
                if request.trace_id == "poison" and request.request_id in live:
                    yield decode if role == "decode" else cluster.workers.get(request.prefill)

    victim = wait_until(lambda: next(filter(None, victims()), None))
    successor = cluster.add_worker(role, state="starting", pid=1)
    cluster.routers[0].settle()
    if by_itself:  # the router sees the connection close before the controller says why
        cluster.kill(victim, unlist=False)
        cluster.routers[0].settle()
        successor.status["last_crashed"] = victim.id
        cluster.unlist(victim)
    else:
        cluster.kill(victim)
    return successor


@pytest.mark.parametrize(
    ("role", "prefill", "decode"), [("decode", 1, 2), ("prefill", 2, 2), ("prefill", 1, 1)]
)
def test_a_request_that_crashes_a_worker_at_once_never_gets_the_last(
    simulate, role, prefill, decode
):
    cluster, router = simulate(prefill, decode, fallback_grace_s=0.01)
    cluster.hold_prefill = True
    poison = router.start(PATH, {"prompt": "a"}, POISON)
    for _ in range(3):
        successor = crash_under_the_poison(cluster, role, by_itself=True)
        cluster.hold_prefill = False
        assert router.complete().choices[0].text == HELLO
        assert router.metric("num_requests_waiting") == 1
        cluster.hold_prefill, successor.state = True, "ready"
    crash_under_the_poison(cluster, role, by_itself=True)
    assert "gave up after 4 attempts" in finish(poison).json["error"]["message"]


@pytest.mark.parametrize(("role", "decode"), [("decode", 2), ("prefill", 1)])
def test_one_crash_fails_no_request_however_long_the_replacement_loads(simulate, role, decode):
    cluster, router = simulate(1, decode, suspect_wait_s=0.6, queue_timeout_s=0.3)
    cluster.hold_prefill = True
    request = router.start(PATH, {"prompt": "a"}, POISON)
    crash_under_the_poison(cluster, role, by_itself=True)
    cluster.hold_prefill = False
    assert text_of(request) == HELLO


def test_a_prefill_crash_does_not_keep_a_prompt_from_the_only_decode_worker(simulate):
    cluster, router = simulate(3, 1, suspect_wait_s=600)
    cluster.add_worker("decode", state="starting", pid=1)
    cluster.hold_prefill = True
    request = router.start(PATH, {"prompt": "a"}, POISON)
    crash_under_the_poison(cluster, "prefill", by_itself=True)
    cluster.hold_prefill = False
    assert text_of(request) == HELLO


def test_a_stream_that_has_gone_on_since_a_crash_moves_off_a_draining_worker(simulate):
    cluster, router = simulate(decode=3, suspect_wait_s=600, drain_grace_s=0)
    cluster.say(answer := HELLO * 8)
    cluster.hold_after = 1
    request = router.start(PATH, {"prompt": "a", "max_tokens": 200}, POISON)
    wait_for_tokens(router, 1)
    crash_under_the_poison(cluster, by_itself=True)
    cluster.hold_after = 1 + PROGRESS_TOKENS
    wait_for_tokens(router, 1 + PROGRESS_TOKENS)
    busy_decode(cluster).state = "draining"
    wait_until(lambda: len(cluster.generates) == 2)
    cluster.hold_after = None
    assert text_of(request) == answer


@pytest.mark.parametrize("reason", ["it had gone on", "killed", "no verdict"])
def test_others_get_the_last_worker_without_waiting_for_a_replacement(simulate, reason):
    cluster, router = simulate(decode=2, suspect_wait_s=600)
    cluster.say(answer := HELLO * 8)
    cluster.hold_after = tokens = PROGRESS_TOKENS if reason == "it had gone on" else 1
    request = router.start(PATH, {"prompt": "a", "max_tokens": 200}, POISON)
    wait_for_tokens(router, tokens)
    if reason == "no verdict":
        cluster.controller_away = True
        cluster.kill(busy_decode(cluster))
    else:
        crash_under_the_poison(cluster, by_itself=reason != "killed")
    cluster.hold_after = None
    assert text_of(request) == answer


@pytest.mark.parametrize(("first", "decode"), [("prefill", 2), ("decode", 4)])
def test_an_unlucky_stream_is_not_kept_from_the_last_prefill_worker(simulate, first, decode):
    cluster, router = simulate(2 if first == "prefill" else 1, decode, suspect_wait_s=600)
    if first == "decode":
        cluster.add_worker("prefill", state="starting", pid=1)
    cluster.say(answer := HELLO * 8)
    cluster.hold_prefill, cluster.hold_after = True, 1
    request = router.start(PATH, {"prompt": "a", "max_tokens": 200}, POISON)
    crash_under_the_poison(cluster, first)
    cluster.hold_prefill = False
    wait_for_tokens(router, 1)
    crash_under_the_poison(cluster)
    cluster.hold_after = None
    assert text_of(request) == answer


@pytest.mark.parametrize("role", ["decode", "prefill"])
def test_a_poisonous_request_leaves_a_pool_of_three_one_worker(simulate, role, monkeypatch):
    monkeypatch.setattr("router.routing.poison_guard.REPLACEMENT_S", 0.15)
    cluster, router = simulate(3, 3)
    cluster.hold_prefill = True
    poison = router.start(PATH, {"prompt": "a"}, POISON)
    loading = [crash_under_the_poison(cluster, role) for _ in range(2)]
    for _ in range(2):
        wait_until(lambda: router.metric("num_requests_waiting") == 1)
        cluster.hold_prefill = False
        for _ in range(8):  # for longer than it would wait if no worker were loading
            router.settle()
        assert router.complete().choices[0].text == HELLO
        assert (router.metric("num_requests_waiting"), router.metric("workers")) == (1, 4)
        cluster.hold_prefill = True
        monkeypatch.setattr("router.routing.poison_guard.REPLACEMENT_S", 60)
        loading.pop().state = "ready"
        loading.append(crash_under_the_poison(cluster, role))
    assert "gave up after 4 attempts" in finish(poison).json["error"]["message"]
    assert router.metric("workers", role=role) == 1


@pytest.mark.parametrize("loads", [False, True])
def test_the_wait_for_a_spare_worker_ends(simulate, loads, monkeypatch):
    monkeypatch.setattr("router.routing.poison_guard.REPLACEMENT_S", 0.3)
    cluster, router = simulate(decode=3, queue_timeout_s=0.6 if loads else 600)
    cluster.hold_prefill = True
    suspect = router.start(PATH, {"prompt": "a"}, POISON)
    for _ in range(2):
        crash_under_the_poison(cluster).status["pid"] = int(loads)  # 0 if it has no node
    cluster.hold_prefill = False
    response = finish(suspect)
    assert (response.status, "none was spare" in response.text) == (503 if loads else 200, loads)


def test_requests_that_moved_along_with_it_get_their_last_try_apart(simulate):
    cluster, router = simulate()
    cluster.hold_prefill = True
    poison = router.start(PATH, {"prompt": "a"}, POISON)
    busy_decode(cluster)
    others = [router.start(PATH, {"prompt": "b"}) for _ in range(3)]
    for _ in range(3):
        wait_until(lambda: len(cluster.generates) == 4)
        crash_under_the_poison(cluster).state = "ready"
    wait_until(lambda: cluster.generates)
    successor = crash_under_the_poison(cluster)
    assert finish(poison).status == 503
    successor.state, cluster.hold_prefill = "ready", False
    assert [text_of(other) for other in others] == [HELLO] * 3


def test_the_official_client_does_not_send_it_again(simulate):
    cluster, router = simulate(max_retries=0)
    cluster.failures = ["handoff"]
    with pytest.raises(openai.InternalServerError, match="gave up"):
        router.client.with_options(max_retries=2).completions.create(model="model", prompt="a")


@pytest.mark.parametrize("how", ["killed", "drained"])
def test_the_choices_of_a_request_move_to_one_pair(simulate, how):
    cluster, router = simulate(4, 5, policy="round-robin", drain_grace_s=0)
    cluster.hold_after = 2
    connection = router.start(PATH, {"prompt": "a", "n": 4})
    wait_for_tokens(router, 8)
    first = busy_decode(cluster)
    if how == "killed":
        cluster.kill(first)
    else:
        first.state = "draining"

    def moved():
        others = set(cluster.role("decode")) - {first}
        return [(worker.id, request.prefill) for worker in others for request in worker.generates]

    wait_until(lambda: len(moved()) == 4)
    cluster.hold_after = None
    assert [choice["text"] for choice in finish(connection).json["choices"]] == [HELLO] * 4
    assert len(set(moved())) == 1
