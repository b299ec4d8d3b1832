from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from engine.core.scheduler_output import PageCopy, SchedulerOutput, TableWrite
from engine.kernels import reference
from engine.runner.request_state import MOST_SCATTERED_PAGES, RequestState
from tests.engine.driver import Driver, small_runner
from tests.support.oracle import assert_greedy, oracle_logits, random_prompt
from tests.support.tiny_models import VARIANTS


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("chunk", [7, 64])
def test_mixed_batches_equal_transformers(tiny_model, variant, chunk):
    folder = tiny_model(variant)
    prompts = [random_prompt(length) for length in (1, 15, 16, 17, 50, 131)]
    answers = Driver(small_runner(folder)).generate(prompts, 20, chunk)
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_greedy(folder, prompt, answer)


@pytest.mark.parametrize("variant", VARIANTS)
def test_inspected_logits_equal_transformers(tiny_model, variant):
    folder, prompt = tiny_model(variant), random_prompt(400)
    driver = Driver(small_runner(folder, block_size=12, kernels={"linear": "torch"}))
    logits = torch.cat([driver.prompt_logits(0, part) for part in (prompt[:150], prompt[150:])])
    torch.testing.assert_close(logits, oracle_logits(folder, prompt), atol=2e-4, rtol=0)


def test_the_attention_twin_bounds_the_scores_that_it_holds(tiny_model, monkeypatch):
    folder, prompt = tiny_model("qwen2-mixed"), random_prompt(100)
    expected = oracle_logits(folder, prompt)
    attend, scores = F.scaled_dot_product_attention, []

    def count_scores(queries, keys, *arguments, **options):
        scores.append(queries.shape[:3].numel() * keys.shape[2])
        return attend(queries, keys, *arguments, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", count_scores)
    monkeypatch.setattr(reference, "MOST_SCORES", 3000)
    logits = Driver(small_runner(folder)).prompt_logits(0, prompt)
    torch.testing.assert_close(logits, expected, atol=2e-4, rtol=0)
    assert max(scores) <= 3000


def test_smollm2_equals_transformers(smollm2):
    prompts = [random_prompt(length, vocab_size=49152) for length in (5, 40)]
    answers = Driver(small_runner(smollm2)).generate(prompts, 6, chunk=32)
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_greedy(smollm2, prompt, answer)


def test_adjusted_logits_decide_the_token_and_feed_the_next_step(tiny_model):
    folder, prompt = tiny_model(), random_prompt(9)
    driver = Driver(small_runner(folder))

    def force_77(logits):
        torch.testing.assert_close(logits, oracle_logits(folder, prompt)[-1:], atol=1e-4, rtol=0)
        logits[0, 77] = 1e4

    plan = driver.plan({0: random_prompt(5), 1: prompt}, sampled=[1])
    step = driver.runner.launch(plan, process_logits=force_77, inspect_hidden=lambda hidden: None)
    assert step.result().tokens == step.token_tensor.tolist() == [77]
    assert_greedy(
        folder, [*prompt, 77], driver.runner.launch(driver.plan({1: None})).result().tokens
    )


def test_a_step_may_only_copy_pages(tiny_model):
    driver = Driver(small_runner(tiny_model()))
    driver.generate([random_prompt(16)], 1)
    source, target = driver.tables[0, 0][0], driver.free[0][0]
    step = driver.runner.launch(SchedulerOutput(copies=[PageCopy(0, source, target)]))
    assert step.done() and step.result().tokens == []
    assert torch.equal(driver.pages(0)[target], driver.pages(0)[source])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_last_write_to_a_page_table_wins_whatever_its_length(tiny_model, device):
    kv_groups, long = small_runner(tiny_model()).layout.kv_groups, MOST_SCATTERED_PAGES + 1
    state = RequestState(kv_groups, 3, (long + 3) * kv_groups[0].page_tokens, torch.device(device))
    writes = [(0, [7, 7, 7]), (2, [8] * long), (long + 1, [9])]
    state.update(SchedulerOutput(table_writes=[TableWrite(0, 1, *write) for write in writes]))
    before, table, *after = state.tables[0].tolist()
    assert table == [7, 7, *[8] * (long - 1), 9, 0]
    assert not any(map(any, [before, *after]))


def test_mixed_layers_declare_two_streams(tiny_model):
    kv_groups = small_runner(tiny_model("qwen2-mixed")).layout.kv_groups
    assert [(kv_group.layers, kv_group.keep_tokens) for kv_group in kv_groups] == [
        (1, None),
        (2, 19),
    ]


def test_the_warm_up_decodes_as_many_tokens_as_drafts_can_make(with_dspark):
    """Tiles follow the number of decodes, and without graphs nothing else compiles them."""
    runner = small_runner(with_dspark.folder, speculative_tokens=4, max_num_batched_tokens=64)
    with mock.patch.object(runner, "_forward", wraps=runner._forward) as forward:
        runner._warm_up(lambda stage: None)
    assert {call.args[0].decodes for call in forward.call_args_list} == {0, 1, 2, 4, 8, 16, 32, 40}
