"""Engines of several ranks against transformers."""

import pytest

from protocol.requests import SamplingParams
from tests.support.oracle import assert_greedy, random_prompt
from tests.support.ranks import Group

GREEDY = SamplingParams(max_tokens=6)
PROMPTS = [random_prompt(length) for length in (70, 1, 33)]


def assert_answers(folder, group, batches, sampling=GREEDY):
    for prompts, answers in zip(batches, group.generate(batches, sampling), strict=True):
        for prompt, answer in zip(prompts, answers, strict=True):
            assert len(answer) == sampling.max_tokens
            assert_greedy(folder, prompt, answer)


@pytest.mark.parametrize(
    ("variant", "tp"),
    [("llama", 2), ("llama", 4), ("mistral", 2), ("qwen2", 4), ("qwen3", 2), ("qwen3-moe", 2)],
)
def test_tensor_parallel_ranks_equal_the_oracle(tiny_model, variant, tp):
    with Group(tiny_model(variant), tp, max_num_batched_tokens=48) as group:
        assert_answers(tiny_model(variant), group, [PROMPTS])


@pytest.mark.parametrize(("tp", "dp"), [(2, 1), (4, 1), (1, 2), (2, 2)])
def test_deepseek_v4_with_its_drafting_head_equals_the_oracle(with_head, tp, dp):
    batches = [[random_prompt(140), random_prompt(3)], [random_prompt(9)]][:dp]
    with Group(with_head.folder, tp, dp, speculative_tokens=2, max_num_batched_tokens=64) as group:
        assert_answers(with_head.folder, group, batches)
        assert all(engine.scheduler.drafted_steps for engine in group.engines)


@pytest.mark.parametrize("dp", [2, 3])
def test_data_parallel_ranks_equal_the_oracle_under_uneven_load(tiny_model, dp):
    folder, idle = tiny_model("qwen3-moe"), [[]] * (dp - 2)
    with Group(folder, dp=dp, max_num_batched_tokens=32) as group:
        assert_answers(folder, group, [PROMPTS, [random_prompt(2)], *idle])
        assert_answers(folder, group, [[], *idle, [random_prompt(40)]])
