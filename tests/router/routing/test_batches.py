"""The prompts of one request take turns on a decode worker, and hold nobody else up."""

import json
import time
from collections import Counter

import pytest

from tests.router.routing.test_failures import PATH
from tests.router.simulated import finish, wait_until


@pytest.fixture(autouse=True)
def small_share(monkeypatch):
    monkeypatch.setattr("router.routing.generation.BATCH_TOKENS_PER_WORKER", 1024)


def start_batch(cluster, router, count, length, **fields):
    cluster.hold_after = 1
    prompts = [[10 + index] * length for index in range(count)]
    return router.start(PATH, {"prompt": prompts} | fields)


def wait_for_queue(cluster, router, running, waiting):
    wait_until(lambda: len(cluster.generates) >= running)
    wait_until(lambda: router.metric("num_requests_waiting") == waiting)
    assert len(cluster.generates) == running


@pytest.mark.parametrize(
    ("length", "fields", "at_once"),
    [
        (256, {}, 4),
        (2000, {}, 1),
        (10, {"response_format": {"type": "json_object"}}, 16),
        (10, {"response_format": {"type": "json_object"}, "n": 5}, 3),
    ],
)
def test_other_requests_pass_the_rest_of_a_batch(simulate, length, fields, at_once):
    cluster, router = simulate()
    batch = start_batch(cluster, router, 20, length, **fields)
    wait_for_queue(cluster, router, at_once, 20 - at_once)
    other = router.start(PATH, {"prompt": [7] * 2000})
    wait_for_queue(cluster, router, at_once + 1, 20 - at_once)
    cluster.hold_after = None
    assert finish(other).status == 200
    assert len(json.loads(finish(batch).text)["choices"]) == 20 * fields.get("n", 1)
    order = [request.prompt[0] for request in cluster.generates if request.prompt[0] != 7]
    assert order == list(range(10, 30))


def test_each_decode_worker_takes_a_share(simulate):
    cluster, router = simulate(decode=3)
    batch = start_batch(cluster, router, 20, 512)
    wait_for_queue(cluster, router, 6, 14)
    assert Counter(len(worker.generates) for worker in cluster.workers.values())[2] == 3
    batch.close()
    router.wait_until_idle()


def test_a_batch_does_not_time_out_behind_itself(simulate):
    cluster, router = simulate(queue_timeout_s=0.2)
    batch = start_batch(cluster, router, 3, 1024)
    wait_for_queue(cluster, router, 1, 2)
    time.sleep(0.8)
    cluster.hold_after = None
    assert finish(batch).status == 200


def test_only_the_prompts_of_one_request_share_a_batch_id(cluster, router):
    for prompt in ["a", "b"], ["a", "b"], "a":
        router.complete(prompt, extra_headers={"X-Request-Id": "the-same"})
    first, second, third, fourth, single = (request.batch_id for request in cluster.generates)
    assert first == second != third == fourth != single == ""
