"""Paging, prefix hits, forks and the handoff need only a model's declaration of its KV groups."""

from tests.support.oracle import random_prompt
from tests.worker.rig import Rig
from tests.worker.synthetic import expected_answer, load_synthetic


def test_three_unlike_streams_cross_the_pair(tmp_path):
    with Rig(str(tmp_path), load=load_synthetic, max_num_batched_tokens=13) as rig:
        for length in [1, 2, 4, 5, 6, 12, 13, 16, 17, 18, 33, 50]:
            prompt = random_prompt(length, vocab_size=251)
            assert rig.ask(prompt, 7).tokens == expected_answer(prompt, 7)
        before = rig.decode.status.kv_bytes_received
        longer = prompt + random_prompt(21, vocab_size=251)
        answer = rig.ask(longer, 7, request={"choices": (0, 1)})
        assert answer.choices[0] == answer.choices[1] == expected_answer(longer, 7)
        assert answer.prefilled.cached_tokens == 48
        # Groups 12 to 16 follow the hit. The windows cross from their pages for resuming at 64.
        assert rig.decode.status.kv_bytes_received - before == 5 * 16 + 22 * 16 + 8 * 36


def test_they_survive_preemption(tmp_path):
    prompts = [random_prompt(20 + seed, seed, vocab_size=251) for seed in range(5)]
    settings = {"kv_cache_tokens": 80, "max_num_batched_tokens": 13}
    with Rig(str(tmp_path), load=load_synthetic, **settings) as rig:
        answers = [rig.submit(prompt, 30) for prompt in prompts]
        rig.finish(*answers)
        assert rig.decode.status.preemptions > 0
    assert [answer.tokens for answer in answers] == [expected_answer(p, 30) for p in prompts]
