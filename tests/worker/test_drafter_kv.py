"""A drafter's KV follows its conversation everywhere. Only its logits show that it is intact."""

import itertools

import pytest

from protocol.config import ReuseConfig
from tests.engine.deepseek_v3.tiny import ModelWithMTP
from tests.engine.spec_decode import test_dspark, test_head
from tests.engine.spec_decode.injection import inject_drafts
from tests.support.oracle import assert_greedy, random_prompt
from tests.worker.rig import Rig
from tests.worker.test_drain import HERE, begin_drain, finish_drain
from tests.worker.test_fetch import held_by

REUSE = ReuseConfig(kv_offloading_size=0.02, min_fetch_tokens=16, fetch_timeout_s=600)


def empty_pool(rig, node):
    rig.settle()
    prefixes = node.engine.cache.prefixes
    prefixes.evict(list(prefixes.full.pages_of))


@pytest.mark.parametrize("drafter", ["with_head", "with_dspark", "latent"])
def test_rows_from_among_rejected_drafts_are_reloaded_fetched_and_adopted(
    request, tmp_path, monkeypatch, drafter
):
    monkeypatch.setattr("kv_connector.evacuator.QUIET_S", 0)
    if drafter == "latent":
        model, block = ModelWithMTP(tmp_path, "glm"), 32
    else:
        model, block = request.getfixturevalue(drafter), 256
    settings = {"speculative_tokens": test_head.DRAFTS, "kv_cache_tokens": 1024, "reuse": REUSE}
    with Rig(model.folder, decode=2, **settings) as rig:
        prefill, leaver, heir = rig.nodes
        inject_drafts(leaver, model.folder, itertools.cycle([1, 0, 2]))
        if drafter == "with_dspark":
            seen, check = test_dspark.watch(heir.engine), test_dspark.assert_drafts_match
        else:
            seen, check = test_head.watch_head(heir), test_head.assert_drafts_match

        # The block ends within the answer, so steps with rejected drafts wrote its last rows.
        prompt = random_prompt(block - 5)
        turn = prompt + rig.ask(prompt, 8, request=HERE).tokens
        empty_pool(rig, leaver)
        begin_drain(leaver)
        finish_drain(rig, leaver)
        assert heir.status.adopted_tokens == block

        for fields in HERE, held_by(heir, block):
            empty_pool(rig, heir)
            answer = rig.ask(turn, 6, request=fields)
            assert answer.prefilled.cached_tokens == block
            assert_greedy(model.folder, turn, answer.tokens)
            check(model, seen)
        assert heir.status.reloaded_tokens == prefill.status.fetched_tokens == block
