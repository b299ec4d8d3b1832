"""Conversations through HTTP keep their cache, although they compute far more windows than fit."""

import pytest

from protocol.config import HandoffConfig
from tests.router.test_real_workers import ask, real_cluster, total
from tests.support.oracle import assert_greedy, random_prompt

SYSTEM = random_prompt(600, "system")
CONVERSATIONS = 12
# A batch this small leaves room for few windows beside those that the pool's size adds.
SETTINGS = {"kv_cache_tokens": 32_768, "max_num_seqs": 2, "max_num_batched_tokens": 128}


def turn(router, prompt):
    reply = ask(router, prompt, max_tokens=4, ignore_eos=True)
    return reply.choices[0].token_ids, reply.usage.prompt_tokens_details.cached_tokens


@pytest.mark.parametrize("drafts", [None, 2], ids=["plain", "mtp"])
def test_a_dozen_conversations_reuse_their_turns_on_both_roles(with_head, drafts):
    folder, by_cost = with_head.folder, HandoffConfig()
    with real_cluster(folder, handoff=by_cost, speculative_tokens=drafts, **SETTINGS) as router:
        histories = [SYSTEM + random_prompt(1725, seed) for seed in range(CONVERSATIONS)]
        histories = [history + turn(router, history)[0] for history in histories]
        # A turn that is longer than a step goes to the prefill worker, and a shorter one stays.
        prompts = [
            history + random_prompt(150 if seed % 2 else 40, seed)
            for seed, history in enumerate(histories)
        ]
        turns = [turn(router, prompt) for prompt in prompts]
        assert [cached for _, cached in turns] == [2304] * CONVERSATIONS
        assert 0.9 * max(map(len, prompts)) < 2304
        assert router.metric("computed_prompts_total", role="decode") == CONVERSATIONS // 2

        newcomer = SYSTEM + random_prompt(200, "newcomer")
        answer, cached = turn(router, newcomer)
        assert cached == 512
        computed = router.metric("computed_tokens_total")
        assert computed == router.metric("computed_tokens_total", reason="new") > 0
    assert total(router, "kv_bytes_received")
    assert_greedy(folder, newcomer, answer)
    for prompt, (answer, _) in zip(prompts, turns, strict=True):
        assert_greedy(folder, prompt, answer)
