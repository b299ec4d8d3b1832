"""The chaos run in short, and proof that its judge can say no."""

import random

import pytest

from tests.chaos.load import judge, make_requests
from tests.chaos.run import parse, run
from tests.router.test_real_workers import ask, real_cluster

KINDS = [
    *("corrupt", "kill decode", "kill prefill", "kill controller", "pause prefill"),
    *("freeze decode", "drain decode", "terminate prefill", "scale"),
]


def test_no_request_fails_and_no_token_differs_under_faults(tiny_model, tmp_path):
    sizes = ["--prefill", "2", "--decode", "2", "--requests", "250", "--clients", "24"]
    sizes += ["--longest-conversation", "800", "--kv-cache-tokens", "2048"]
    sizes += ["--most-growth-mib", "64"]  # so short a run is all warm-up
    options = parse([*sizes, "--faults", str(len(KINDS)), "--kinds", *KINDS])
    report = run(options, tiny_model(), tmp_path)
    print(report)
    assert not report.problems


@pytest.mark.parametrize("temperature", [0, 1])
def test_the_judge_notices_a_lost_a_repeated_and_a_wrong_token(tiny_model, temperature):
    [request] = make_requests(random.Random(0), 1, 24)
    request.body |= {"temperature": temperature, "max_tokens": 24, "n": 1, "stream": False}
    with real_cluster(tiny_model(), prefill=0) as router:
        right = ask(router, **request.body).choices[0].token_ids
    cut = next(i for i in range(4, 20) if right[i - 1] != right[i] != right[i + 1])
    damaged = [right[:cut] + right[cut + 1 :], right[:cut] + right[cut - 1 :]]
    for tokens in [right, *damaged, [*right[:-1], right[-1] ^ 1]]:
        request.tokens = {0: tokens}
        assert bool(judge(tiny_model(), [request]).wrong) == (tokens is not right)
