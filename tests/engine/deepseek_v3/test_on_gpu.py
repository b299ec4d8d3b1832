"""Hopper's own MLA kernels at the published widths, which no interpreter can run."""

import json
from dataclasses import replace

import pytest
import torch

from engine.batch import PADDING
from engine.models.loader import load_model
from engine.runner.model_runner import ModelRunner
from engine.selfcheck.deepseek_v4 import V4Shape, V4Trial, check_v4_kernel
from engine.selfcheck.kernels import relative_error
from tests.engine.deepseek_v3.published import R1
from tests.engine.deepseek_v4.test_on_gpu import changing_decodes, setup_for

pytestmark = pytest.mark.gpu
either_cache = pytest.mark.parametrize("fp8", [False, True])
# Each has its own tiles in shared memory.
every_form = pytest.mark.parametrize(
    ("fp8", "rounds"), [(False, "on"), (True, "on"), (True, "off")]
)


def both_ways(compute, shape, **kernels):
    """The default kernel's result and the reference's. Rows that are not live hold NaN."""
    setups = setup_for(kernels=kernels), setup_for(kernels=kernels | {"mla": "torch"})
    return [compute(V4Trial(setup, shape)) for setup in setups]


def latent_cache(trial, page_rows=64):
    return trial.cache(trial.latent_format, page_rows, lambda start, end: range(end))


def absorbed_inputs(trial):
    latent, rope = trial.latent_queries(), trial.random(trial.tokens, trial.shape.heads, 64)
    return latent, rope, 0.1, latent_cache(trial)


def absorbed(trial):
    return trial.mla.attention(*absorbed_inputs(trial), None, trial.batch)


def expanded(trial, cache, most_rows):
    heads, batch = trial.shape.heads, trial.batch
    queries, kv_b = trial.random(trial.tokens, heads, 192), trial.random(heads, 256, 512) / 23
    out = queries.new_full((trial.tokens, heads, 128), torch.nan)
    trial.mla.expanded_attention(queries, kv_b, 0.2, cache, batch, batch.spans, most_rows, out)
    return out


def assert_each_token_matches(actual, expected):
    errors = [relative_error(*pair) for pair in zip(actual, expected, strict=True)]
    assert all(error < 2e-2 for error in errors), max(errors)


@either_cache
def test_the_portable_kernels_match_their_reference(fp8):
    result = check_v4_kernel("mla", setup_for(kernels={"mla": "triton"}), V4Shape(fp8=fp8))
    assert result.passed, result


def test_drafts_and_chosen_rows_match_their_reference_with_exact_queries():
    result = check_v4_kernel(
        "mla", setup_for(kernels={"fp8_activations": "off"}), V4Shape(fp8=True)
    )
    assert result.passed, result


@every_form
@pytest.mark.parametrize("heads", [6, 100])
def test_decodes_at_the_edges_of_tiles_and_splits(fp8, rounds, heads):
    positions = (0, 1, 62, 63, 64, 127, 128, 129, 191, 192, 1000, 33_000)
    shape = V4Shape(heads=heads, fp8=fp8, decode_positions=positions, chunks=())
    assert_each_token_matches(*both_ways(absorbed, shape, fp8_activations=rounds))


@pytest.mark.parametrize(("mla", "rounds"), [("gluon", "on"), ("gluon", "off"), ("triton", "off")])
@pytest.mark.parametrize("drafts", [0, 2])
def test_one_long_context_among_more_decodes_than_cores(mla, rounds, drafts):
    def attend(trial):
        lengths = [*range(140), 9000, *range(62, 2000, 256)]
        return absorbed(trial.drafted(*((length, 1 + drafts) for length in lengths), heads=20))

    results = both_ways(attend, V4Shape(fp8=True), mla=mla, fp8_activations=rounds)
    assert_each_token_matches(*results)


@pytest.mark.parametrize("page_rows", [1, 16, 17, 128, 192])
def test_packed_pages_of_any_size(page_rows):
    def attend(trial):
        inputs = *absorbed_inputs(trial)[:3], latent_cache(trial, page_rows)
        return trial.mla.attention(*inputs, None, trial.batch)

    shape = V4Shape(fp8=True, decode_positions=(70, 500), chunks=())
    assert_each_token_matches(*both_ways(attend, shape))


@every_form
def test_padding_beside_a_split_decode_gives_zeros(fp8, rounds):
    setup = setup_for(kernels={"fp8_activations": rounds})
    trial = V4Trial(setup, V4Shape(fp8=fp8, decode_positions=(2000, 5), chunks=()))
    inputs = absorbed_inputs(trial)
    trial.batch.positions[1] = PADDING
    chosen = torch.stack([torch.arange(512), torch.full((512,), 1 << 30)]).int().cuda()
    for top in (None, chosen):
        real, padding = trial.mla.attention(*inputs, top, trial.batch)
        assert real.isfinite().all() and real.any() and not padding.any()


def test_every_fp8_code_is_widened_exactly():
    """A token that sees one row returns that row."""

    def attend(trial):
        *inputs, cache = absorbed_inputs(trial)
        codes = torch.arange(512) % 256
        codes[codes % 128 == 127] = 0  # These are NaN.
        rows = cache.pages.view(torch.uint8)
        rows[..., :512] = codes.byte().cuda()
        return trial.mla.attention(0 * inputs[0], 0 * inputs[1], 0.1, cache, None, trial.batch)

    assert torch.equal(*both_ways(attend, V4Shape(fp8=True, decode_positions=(0,), chunks=())))


@pytest.mark.parametrize(("rounds", "most_error"), [("on", 0.06), ("off", 0.005)])
@pytest.mark.parametrize("size", [1e-4, 1, 1e4])
def test_queries_of_any_size_are_rounded_only_with_fp8_activations(rounds, most_error, size):
    def attend(trial):
        _, rope, scale, cache = absorbed_inputs(trial)
        latent = size * trial.random(trial.tokens, 100, 512)
        latent[:, ::3] /= 50  # Each head must have a scale of its own.
        return trial.mla.attention(latent, size * rope, scale / size, cache, None, trial.batch)

    shape = V4Shape(heads=100, fp8=True, decode_positions=(3, 200, 5000), chunks=())
    actual, expected = (each.float() for each in both_ways(attend, shape, fp8_activations=rounds))
    assert most_error / 10 < (actual - expected).norm() / expected.norm() < most_error


@either_cache
@pytest.mark.parametrize("rise", [-60, -12, 12, 60])
def test_scores_that_rise_or_fall_through_a_long_context(fp8, rise):
    """The tokens just fill the card, so each is one split, whose sums rescale or grow stale."""

    def attend(trial):
        latent, rope, scale, cache = absorbed_inputs(trial)
        rotated_keys = cache.pages[:, 0, cache.layer, 0].view(torch.bfloat16)[..., -64:]
        pages = trial.batch.tables[0].long()
        ramp = torch.linspace(0, rise, pages.shape[1]).cuda().bfloat16()
        rotated_keys[pages, :, 0], rope[..., 0] = ramp[:, None], 1 / scale
        return trial.mla.attention(latent / 8, rope, scale, cache, None, trial.batch)

    tokens = setup_for().platform.cores // 2
    shape = V4Shape(heads=128, fp8=fp8, decode_positions=(3000,) * tokens, chunks=())
    assert_each_token_matches(*both_ways(attend, shape))


@pytest.mark.parametrize("most_rows", [100, 384, 100_000])
def test_prompts_whose_tiles_lie_across_passes(most_rows):
    chunks = ((0, 200), (50, 333), (1000, 129), (128, 256), (700, 193), (0, 1))
    shape = V4Shape(heads=6, fp8=True, decode_positions=(), chunks=chunks)
    results = both_ways(lambda trial: expanded(trial, latent_cache(trial), most_rows), shape)
    assert_each_token_matches(*results)


def test_a_prompt_is_untouched_by_the_next_requests_nan():
    trial = V4Trial(setup_for(), V4Shape(heads=6, decode_positions=(), chunks=((0, 200),) * 2))
    cache = latent_cache(trial)
    cache.pages[trial.batch.tables[0][1].long()] = torch.nan
    first, second = expanded(trial, cache, 4096).split(200)
    assert first.isfinite().all() and second.isnan().all()


@every_form
def test_warps_never_race_on_a_full_card(fp8, rounds):
    shape = V4Shape(heads=128, fp8=fp8, decode_positions=tuple(range(5, 9000, 97)), chunks=())
    trial = V4Trial(setup_for(kernels={"fp8_activations": rounds}), shape)
    inputs = *absorbed_inputs(trial), None, trial.batch
    first = trial.mla.attention(*inputs)
    assert all(torch.equal(trial.mla.attention(*inputs), first) for _ in range(300))
    shape = replace(shape, decode_positions=(), chunks=((5000, 700),))
    trials = (V4Trial(setup_for(), shape) for _ in range(20))
    first, *others = (expanded(each, latent_cache(each), 2048) for each in trials)
    assert all(torch.equal(other, first) for other in others)


def test_at_real_widths_graphs_equal_eager_steps(tmp_path):
    small = {"num_hidden_layers": 2, "first_k_dense_replace": 0, "n_routed_experts": 16}
    (tmp_path / "config.json").write_text(json.dumps(R1 | small | {"vocab_size": 1000}))
    sizes = {"kv_cache_tokens": 8192, "max_num_seqs": 8, "max_num_batched_tokens": 2048}
    settings = {"load_format": "dummy", "kv_cache_dtype": "fp8", "memory_bytes": 10 << 30}
    setup = setup_for(tmp_path, **settings, **sizes)
    model = load_model(setup, lambda stage: None)
    runners = [ModelRunner(model, replace(setup, graphs=on)) for on in (True, False)]
    replayed, eager = map(changing_decodes, runners)
    assert relative_error(replayed, eager) < 1e-3
