"""DeepSeek-V4 in fp8 and fp4, each as base, mtp, dp-ep and dp-ep with mtp, through the router."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from protocol.status import Membership
from tests.engine.deepseek_v4.official import save_servable
from tests.router.simulated import RouterUnderTest
from tests.router.test_real_workers import ask
from tests.support.groups import running_groups
from tests.support.oracle import oracle_logits, random_prompt
from tests.support.serving import wait_for
from tests.support.workers import SECRET
from tests.worker.rig import HANDOFF

# With the first, a group of 128 crosses.
PROMPTS = [random_prompt(length) for length in (135, 21, 6)]
TOKENS = 5


def assert_exact(folder, prompt, choice):
    logits = oracle_logits(folder, prompt + choice.token_ids[:-1])
    best = logits[len(prompt) - 1 :].log_softmax(dim=1).max(dim=1)
    assert choice.token_ids == best.indices.tolist() and len(choice.token_ids) == TOKENS
    assert choice.logprobs.token_logprobs == pytest.approx(best.values.tolist(), abs=1e-4)


@pytest.fixture(scope="module", params=["fp8", "fp4"])
def folder(request, tmp_path_factory):
    return save_servable(tmp_path_factory.mktemp(request.param), request.param, head=True)


def check(folder, prefill_size, decode_size, drafts, prompts=PROMPTS):
    """Gives the decode worker's last status. A size is (tp, dp)."""
    settings = {"speculative_tokens": drafts, "kv_cache_tokens": 4096, "handoff": HANDOFF}
    with running_groups(folder, prefill_size, decode_size, **settings) as groups:

        def membership():
            return Membership(workers=[group.status() for group in groups])

        def complete(prompt):
            return ask(router, prompt, max_tokens=TOKENS, logprobs=0, ignore_eos=True).choices[0]

        def settled():
            statuses = membership().workers
            done = statuses[1].tokens_generated == TOKENS * len(prompts)
            return done and not any(status.pages.held for status in statuses) and statuses

        router = RouterUnderTest(folder, membership, SECRET, policy="round-robin")
        with contextlib.closing(router), ThreadPoolExecutor(len(prompts)) as clients:
            wait_for(lambda: router.request("/ready").status == 200, "the router")
            choices = list(clients.map(complete, prompts))
            prefill, decode = wait_for(settled, "every page to be released")
    for prompt, choice in zip(prompts, choices, strict=True):
        assert_exact(folder, prompt, choice)
    assert (decode.handoffs, decode.handoff_failures) == (len(prompts), 0)
    assert prefill.kv_bytes_sent == decode.kv_bytes_received > 0
    assert decode.prompt_tokens_computed == len(prompts)
    assert decode.kernels.get("drafts") == (drafts and "head")
    assert bool(decode.drafted_steps) == bool(drafts)
    return decode


@pytest.mark.parametrize(
    ("size", "drafts"),
    [((2, 1), None), ((2, 1), 2), ((1, 2), None), ((1, 2), 2)],
    ids=["base", "mtp", "dp-ep", "dp-ep-mtp"],
)
def test_at_two_ranks(folder, size, drafts):
    decode = check(folder, size, size, drafts)
    assert all(scheduler.handoffs for scheduler in decode.schedulers)


def test_replicated_state_crosses_once_for_each_decode_rank(tmp_path):
    folder, prompts = save_servable(tmp_path, "fp8", head=True), PROMPTS[1:2]
    decode = check(folder, (2, 1), (1, 2), None, prompts)
    entries, raw, window = 20 // 4 * (32 + 16), 4 * 4 * (32 + 16) + 20 * 2 * 32, 3 * 20 * 32
    assert decode.kv_bytes_received == 4 * (entries + raw + window)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_dp8ep8(tmp_path):
    prompts = PROMPTS + [random_prompt(length) for length in range(7, 14)]
    decode = check(save_servable(tmp_path, "fp4", head=True), (1, 8), (1, 8), 2, prompts)
    assert len(decode.pairs) == 64 and all(scheduler.handoffs for scheduler in decode.ranks)
