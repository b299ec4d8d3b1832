import pytest
import torch
import transformers

from engine.kernels import reference
from engine.runner.request_state import SETTINGS
from protocol.requests import SamplingParams
from tests.engine.driver import Driver, small_runner
from tests.support.oracle import random_prompt

DRAWS = 3000
LOGITS = 1.5 * torch.randn(1, 24, generator=torch.Generator().manual_seed(0))


def draw(logits, settings, keys, positions):
    packed = bytearray().join(SETTINGS.pack(*settings, key) for key in keys)
    table = torch.frombuffer(packed, dtype=torch.int32).view(len(keys), -1)
    rows = torch.arange(len(keys))
    return reference.sample(logits.expand(len(keys), -1), table, rows, torch.tensor(positions))


def transformers_distribution(temperature, top_p, min_p, top_k):
    logits = LOGITS / temperature
    for warper in (
        transformers.TopKLogitsWarper(top_k or LOGITS.shape[1]),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ):
        logits = warper(None, logits)
    return logits[0].softmax(dim=0)


@pytest.mark.parametrize(
    ("settings", "varied"),
    [
        ((1.0, 1.0, 0.0, 0), "key"),
        ((1.0, 1.0, 0.0, 0), "position"),
        ((0.6, 0.9, 0.0, 0), "key"),
        ((2.0, 0.7, 0.0, 8), "position"),
        ((1.5, 1.0, 0.2, 100), "key"),
    ],
)
def test_draws_follow_the_distribution_that_transformers_gives(settings, varied):
    fixed, counting = [3] * DRAWS, list(range(DRAWS))
    keys, positions = (counting, fixed) if varied == "key" else (fixed, counting)
    counts = draw(LOGITS, settings, keys, positions).bincount(minlength=LOGITS.shape[1])
    expected = DRAWS * transformers_distribution(*settings)
    kept = expected > 0
    assert counts[~kept].sum() == 0
    chi_squared = ((counts - expected)[kept] ** 2 / expected[kept]).sum()
    assert chi_squared < 50  # one chance in a thousand, at 23 degrees of freedom


@pytest.mark.parametrize("settings", [(0, 1, 0, 0), (1e-5, 0.5, 0.5, 3), (1e6, 1e-30, 0, 0)])
def test_logits_that_are_not_finite_still_give_a_token(settings):
    nan, inf = torch.nan, torch.inf
    logits = torch.tensor([[nan, 1, -inf], [0, nan, inf], [nan, nan, nan], [-inf, -inf, -inf]])
    assert draw(logits, settings, [1] * 4, [0] * 4).tolist() == [1, 2, 0, 0]


def test_a_draw_depends_on_neither_the_batch_nor_where_the_prompt_ends(tiny_model):
    sampling = SamplingParams(max_tokens=1, temperature=1.0, top_p=0.95, top_k=100)
    runner, prompt = small_runner(tiny_model()), random_prompt(20)

    def answers(prompts, count, chunk):
        return Driver(runner).generate(prompts, count, chunk, sampling)

    [alone] = answers({1: prompt}, 12, chunk=64)
    other_key, batched, _ = answers([prompt, prompt, random_prompt(7)], 12, chunk=6)
    assert batched == alone != other_key
    assert answers({1: prompt + alone[:5]}, 7, chunk=64) == [alone[5:]]
