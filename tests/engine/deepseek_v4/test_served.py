"""Quantized checkpoints under DeepSeek's names, through the router and a real pair."""

import json

import pytest

from tests.engine.deepseek_v4.official import save_servable
from tests.router.test_real_workers import AS_SCHEMA, ask, outcome, real_cluster, total
from tests.support.oracle import oracle_logits

# Long enough for a group of 128 to cross.
QUESTION = [{"role": "user", "content": "When does the ferry leave? " * 3}]
PROMPT = "<｜begin▁of▁sentence｜><｜User｜>{content}<｜Assistant｜></think>"  # noqa: RUF001


@pytest.mark.parametrize("form", ["fp8", "fp4"])
def test_answers_are_transformers_with_and_without_the_head(tmp_path, form):
    folder, shaped = save_servable(tmp_path, form, head=True), []
    for drafts in (None, 2):
        with real_cluster(folder, speculative_tokens=drafts) as router:
            prompt = router.request("/tokenize", {"prompt": PROMPT.format(**QUESTION[0])})
            prompt = prompt.json["tokens"]
            greedy = {"temperature": 0, "max_tokens": 6, "logprobs": True}
            (choice,) = router.chat(
                QUESTION, **greedy, extra_body={"return_token_ids": True}
            ).choices
            logits = oracle_logits(folder, prompt + choice.token_ids[:-1])
            best = logits[len(prompt) - 1 :].log_softmax(dim=1).max(dim=1)
            assert choice.token_ids == best.indices.tolist()
            reported = [entry.logprob for entry in choice.logprobs.content]
            assert reported == pytest.approx(best.values.tolist(), abs=1e-4)

            reply = ask(router, response_format=AS_SCHEMA, temperature=1, seed=1, max_tokens=60)
            assert json.loads(reply.choices[0].text).keys() == {"tide", "late"}
            shaped.append(outcome(reply))
            assert router.workers[1].status().kernels.get("drafts") == (drafts and "head")
            assert total(router, "kv_bytes_received")
            assert bool(total(router, "drafted_steps")) == bool(drafts)
    assert shaped[0] == shaped[1]
