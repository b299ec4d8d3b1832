"""Engines of several ranks against transformers."""

import llguidance
import pytest
import torch

from engine.core.sequence import Sequence
from protocol.requests import SamplingParams
from tests.engine.deepseek_v4.official import FORMATS, SMALL, save_official
from tests.engine.models.test_fp8 import BLOCKS, quantize_in_blocks
from tests.engine.models.test_loading import edit_config, edit_weights
from tests.engine.spec_decode.injection import had_room, watch_drafts
from tests.support.oracle import assert_greedy, oracle_logits, random_prompt
from tests.support.ranks import Group
from tests.support.tiny_models import save_tiny_model

GREEDY = SamplingParams(max_tokens=6)
PROMPTS = [random_prompt(length) for length in (70, 1, 33)]


def assert_answers(folder, group, batches):
    for prompts, answers in zip(batches, group.generate(batches, GREEDY), strict=True):
        for prompt, answer in zip(prompts, answers, strict=True):
            assert len(answer) == GREEDY.max_tokens
            assert_greedy(folder, prompt, answer)


def note_drafts(engine):
    """Fills with (tokens, the head's drafts after them), wherever the head had room for all."""
    noted = []

    def note(sequence, drafts, _):
        if had_room(sequence, drafts):
            noted.append((sequence.tokens.tolist(), drafts))

    watch_drafts(engine, note)
    return noted


def prompt_logprobs(group, prompt):
    """On the first scheduler, while any others are idle."""

    def job(engine):
        sequence = Sequence(prompt[:], len(prompt), None, top_prompt_logprobs=1)
        engine.scheduler.add(sequence)
        while not engine.step().prefilled:
            pass
        engine.scheduler.end(sequence)
        return torch.tensor([entry.logprob for entry in sequence.prompt_logprobs])

    return group.run(job, *[lambda engine: None] * (len(group.engines) - 1))[0]


@pytest.mark.parametrize(
    ("variant", "tp"),
    [
        ("llama", 2),
        ("llama", 4),
        ("mistral", 2),
        ("mixtral", 2),
        ("qwen2", 4),
        ("qwen3", 2),
        ("qwen3-moe", 2),
    ],
)
def test_tensor_parallel_ranks_equal_the_oracle(tiny_model, variant, tp):
    with Group(tiny_model(variant), tp, max_num_batched_tokens=48) as group:
        assert_answers(tiny_model(variant), group, [PROMPTS])


@pytest.mark.parametrize(("tp", "dp"), [(2, 1), (4, 1), (1, 2), (2, 2)])
@pytest.mark.parametrize("drafter", ["with_head", "with_dspark"])
def test_deepseek_v4_with_its_drafter_equals_the_oracle(request, drafter, tp, dp):
    model = request.getfixturevalue(drafter)
    batches = [[random_prompt(140), random_prompt(3)], [random_prompt(9)]][:dp]
    with Group(model.folder, tp, dp, speculative_tokens=2, max_num_batched_tokens=64) as group:
        proposals = [note_drafts(engine) for engine in group.engines]
        assert_answers(model.folder, group, batches)
    # Wrong drafts would only be rejected, so they are checked too.
    for noted in proposals:
        for tokens, drafts in noted[0], noted[-1]:
            assert drafts == model.draft_logits(tokens, drafts).argmax(dim=1).tolist()


@pytest.mark.parametrize("dp", [2, 3])
def test_data_parallel_ranks_equal_the_oracle_under_uneven_load(tiny_model, dp):
    folder, idle = tiny_model("qwen3-moe"), [[]] * (dp - 2)
    with Group(folder, dp=dp, max_num_batched_tokens=32) as group:
        assert_answers(folder, group, [PROMPTS, [random_prompt(2)], *idle])
        assert_answers(folder, group, [[], *idle, [random_prompt(40)]])


def test_biases_count_once_and_prompt_logprobs_span_the_whole_vocabulary(tmp_path):
    folder = save_tiny_model(tmp_path, attention_bias=True, mlp_bias=True)
    prompt = random_prompt(50)
    with Group(folder, tp=4, max_num_batched_tokens=20) as group:
        logprobs = prompt_logprobs(group, prompt)
    expected = oracle_logits(folder, prompt).log_softmax(dim=1)[range(49), prompt[1:]]
    torch.testing.assert_close(logprobs, expected, atol=1e-4, rtol=0)


def test_followers_go_on_from_the_tokens_that_the_leader_edited_and_drew(tiny_model):
    settings = [
        SamplingParams(max_tokens=12, temperature=1, seed=3, top_k=20),
        SamplingParams(max_tokens=12, frequency_penalty=2, logit_bias={250: 5}, logprobs=2),
        SamplingParams(max_tokens=12, grammar=llguidance.grammar_from("regex", "[a-f]{30}")),
    ]

    def answers(tp, dp):
        with Group(tiny_model("qwen3-moe"), tp, dp, speculative_tokens=2) as group:
            return [group.generate([PROMPTS, []][:dp], each)[0] for each in settings]

    assert answers(2, 1) == answers(1, 2) == answers(1, 1)


@pytest.mark.parametrize(("form", "tp", "dp"), [("fp8", 4, 1), ("fp4", 2, 2)])
def test_quantized_deepseek_v4_equals_one_rank(tmp_path, form, tp, dp):
    """One rank equals transformers' dequantized load in tests/engine/deepseek_v4."""
    folder = save_official(tmp_path, SMALL | FORMATS[form] | {"num_hidden_layers": 2})
    with Group(folder) as one, Group(folder, tp, dp) as several:
        expected, logprobs = (prompt_logprobs(each, random_prompt(20)) for each in (one, several))
    torch.testing.assert_close(logprobs, expected, atol=1e-4, rtol=0)


def test_block_scaled_fp8_is_cut_with_its_scales(tmp_path):
    wide = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 2}
    folder = save_tiny_model(tmp_path, "qwen3-moe", **wide)
    edit_weights(tmp_path, quantize_in_blocks)
    edit_config(tmp_path, quantization_config=BLOCKS)
    with Group(folder) as one, Group(folder, tp=2) as two:
        expected, logprobs = (prompt_logprobs(each, random_prompt(20)) for each in (one, two))
    # A different order of sums can tip an activation's rounding to FP8.
    assert (logprobs - expected).abs().median() < 1e-3


def test_weights_quantized_at_load_stay_near_the_oracle(tiny_model):
    folder, prompt = tiny_model(), random_prompt(40)
    with Group(folder, tp=2, quantization="fp8") as group:
        logprobs = prompt_logprobs(group, prompt)
    expected = oracle_logits(folder, prompt).log_softmax(dim=1)[range(39), prompt[1:]]
    assert 1e-3 < (logprobs - expected).abs().mean() < 0.15
