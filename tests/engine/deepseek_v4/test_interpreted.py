"""The Triton kernels against their references, in Triton's interpreter, which has no bfloat16."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from engine.batch import PADDING
from engine.kernels.deepseek_v4.operands import AttentionKV, Compressor
from engine.kernels.operands import RowFormat
from engine.selfcheck.deepseek_v4 import V4_TRIALS, V4Shape, V4Trial, check_v4_kernel
from engine.selfcheck.kernels import relative_error
from hardware.platform import Platform, resolve
from protocol.config import EngineConfig
from tests.engine.deepseek_v4.spread_scales import SPREADS, read_back
from tests.engine.deepseek_v4.tiny import VARIANTS, save_tiny_v4
from tests.engine.driver import Driver, small_runner
from tests.engine.kernels.test_interpreted import round_to_fp8_like_hardware
from tests.support.oracle import oracle_logits, random_prompt

TRITON = dict.fromkeys(V4_TRIALS, "triton") | {"unpack_kv": "on"}
EVEN = V4Shape(
    hidden=128,
    inner=128,
    heads=16,
    head_dim=128,
    window=40,
    index_heads=16,
    index_dim=64,
    top_k=32,
    experts=4,
    per_token=2,
    token_counts=(3,),
    decode_positions=(0, 3, 255),
    chunks=((126, 3),),
)
RAGGED = replace(
    EVEN,
    biases=True,
    hidden=200,
    inner=42,
    heads=18,
    head_dim=88,
    rotated=12,
    index_heads=6,
    index_dim=24,
    top_k=37,
    streams=2,
    experts=5,
    per_token=3,
    token_counts=(1, 30),
    decode_positions=(2, 127, 4203),
    chunks=((0, 4), (150, 3)),
)
SHAPES = {
    "even": ("float16", EVEN),
    "ragged": ("float32", RAGGED),
    "even-packed": ("float32", replace(EVEN, fp8=True)),
    "ragged-packed": ("float32", replace(RAGGED, fp8=True)),
}
WITHOUT_CACHE = ("experts", "hyper_connections")


def setup_for(dtype="float32", cores=2, **kernels):
    round_to_fp8_like_hardware()
    config = EngineConfig(folder="", dtype=dtype, kernels=TRITON | kernels)
    return resolve(config, Platform("cpu", cores=cores))


def check(operation, dtype, shape):
    return check_v4_kernel(operation, setup_for(dtype), shape)


@pytest.mark.parametrize(
    ("operation", "shape"),
    [(o, s) for o in V4_TRIALS for s in SHAPES if not (o in WITHOUT_CACHE and "packed" in s)],
)
def test_kernel_matches_its_reference(interpreted, operation, shape):
    result = interpreted(check, operation, *SHAPES[shape])
    assert result.passed, result


def test_the_tiles_of_long_prompts(interpreted):
    shape = replace(EVEN, hidden=32, inner=32, experts=2, per_token=1, token_counts=(131,))
    result = interpreted(check, "experts", "float32", replace(shape, weight_bits=(4,)))
    assert result.passed, result


def check_indexer_in_turns():
    with mock.patch("engine.kernels.deepseek_v4.indexer.SCORES_BYTES", 4 * 4 * 64):
        return check("indexer", "float32", EVEN)


def test_queries_take_turns_in_a_bounded_buffer_of_scores(interpreted):
    result = interpreted(check_indexer_in_turns)
    assert result.passed, result


def choose_among_ties():
    trial = V4Trial(setup_for(), replace(EVEN, decode_positions=(4500,), chunks=()))
    keys = trial.entries(trial.key_format, 4)
    queries = trial.random(1, 16, 64)
    return trial.v4.indexer_topk(queries, torch.zeros(1, 16), keys, 4, 200, trial.batch)[0].tolist()


def test_equal_scores_still_give_exactly_top_k_entries(interpreted):
    chosen = interpreted(choose_among_ties)
    assert len(set(chosen)) == 200
    assert set(chosen) <= set(range(4501 // 4))


def attention_with_both_settings(switch):
    trials = [V4Trial(setup_for(cores=10, **{switch: each}), EVEN) for each in ("on", "off")]
    return max(map(relative_error, *map(V4_TRIALS["sparse_attention"], trials)))


@pytest.mark.parametrize("switch", ["sparse_prefill", "split_kv"])
def test_a_switch_of_tiling_changes_only_the_rounding(interpreted, switch):
    assert interpreted(attention_with_both_settings, switch) < 1e-5


def outputs_with_and_without_unpacking(operation, most_bytes):
    chunks = (126, 3), (0, 2), (700, 2), (300, 1)
    shape = replace(EVEN, fp8=True, decode_positions=(255,), chunks=chunks)
    trials = [V4Trial(setup_for(unpack_kv=setting), shape) for setting in ("on", "off")]
    module = "attention" if operation == "sparse_attention" else operation
    with mock.patch(f"engine.kernels.deepseek_v4.{module}.SCORES_BYTES", most_bytes):
        return max(map(relative_error, *map(V4_TRIALS[operation], trials)))


@pytest.mark.parametrize("operation", ["indexer", "sparse_attention"])
def test_prompts_that_are_unpacked_a_few_at_a_time_give_the_same_result(interpreted, operation):
    assert interpreted(outputs_with_and_without_unpacking, operation, 1 << 16) < 1e-5


def step_of_padding(split):
    trial = V4Trial(setup_for(cores=10, split_kv=split), replace(EVEN, chunks=()))
    kernels, batch, form, norm = trial.v4, trial.batch, trial.kv_format, trial.norm(128)
    window, entries = trial.window(form, 1), trial.entries(form, 4)
    raw = trial.window(RowFormat(512, torch.float32), 1)
    pools = [cache.pages.view(torch.uint8) for cache in (window, entries, raw)]
    before = [pool.clone() for pool in pools]
    batch.positions.fill_(PADDING)
    queries = trial.random(3, 16, 128)
    kernels.rotate_and_store(queries, trial.random(3, 128), norm, trial.rotation(), window, batch)
    compressor = Compressor(trial.random(4, 256), norm)
    kernels.compress(trial.random(3, 512), compressor, trial.rotation(), raw, entries, batch)
    chosen = kernels.indexer_topk(queries, trial.random(3, 16), entries, 4, 32, batch)
    kv = AttentionKV(window._replace(window=40), entries, 4, chosen)
    out = kernels.sparse_attention(queries, trial.random(16), trial.rotation(), kv, batch)
    return out, all(map(torch.equal, before, pools))


@pytest.mark.parametrize("split", ["on", "off"])
def test_padding_touches_no_page(interpreted, split):
    attended, unchanged = interpreted(step_of_padding, split)
    assert unchanged
    assert not attended.any()


def attention_of_runs(most_drafts, at_once):
    """Also gives the launches' keys. The step ends in two tokens of padding."""
    setup = setup_for(cores=10, split_kv="on")
    trial = V4Trial(setup, EVEN).drafted((37, 6), (0, 1), (253, 5), (9, 2), heads=6)
    kv = AttentionKV(trial.window(trial.kv_format, 40), trial.entries(trial.kv_format, 128), 128)
    batch = replace(trial.batch, most_drafts=most_drafts)
    batch.positions[-2:] = PADDING
    inputs = trial.random(trial.tokens, 6, 128), trial.random(6), trial.rotation(), kv, batch
    scores_bytes = 2 * at_once * 4 * 6 * 256
    with mock.patch("engine.kernels.deepseek_v4.split_attention.SCORES_BYTES", scores_bytes):
        return trial.v4.sparse_attention(*inputs), list(setup.tiles._launched)


@pytest.mark.parametrize("at_once", [4, 99])
def test_drafts_that_share_a_pass_attend_as_they_would_alone(interpreted, at_once):
    (alone, _), (shared, keys) = (interpreted(attention_of_runs, n, at_once) for n in (0, 5))
    assert keys and all(key.endswith("in runs of 6") for key in keys)
    torch.testing.assert_close(shared, alone, atol=1e-5, rtol=0)


def logits_in_chunks(folder, prompt):
    driver = Driver(small_runner(folder, kernels=TRITON))
    return torch.cat([driver.prompt_logits(0, part) for part in (prompt[:-4], prompt[-4:])])


def test_a_model_on_triton_kernels_equals_transformers(interpreted, tmp_path):
    layers = {"num_hidden_layers": 2, "compress_ratios": [128, 4], "index_topk": 2}
    folder, prompt = save_tiny_v4(tmp_path, VARIANTS["pro"] | layers), random_prompt(14)
    logits = interpreted(logits_in_chunks, folder, prompt)
    torch.testing.assert_close(logits, oracle_logits(folder, prompt), atol=1e-4, rtol=0)


def hopper_setup():
    setup = setup_for()
    hopper = replace(setup.platform, capability=90)
    return replace(setup, platform=hopper, kernels=setup.kernels | {"fp8_activations": "on"})


def error_of_hoppers_product(bits):
    """Also gives the forms that ran. The scales of FP8 down matrices do not suit FP8 inputs."""
    setup = hopper_setup()
    shape = replace(EVEN, hidden=256, experts=3, weight_bits=(bits,), token_counts=(40, 110))
    check = check_v4_kernel("experts", setup, shape)
    return check, {key.partition(", 3 x")[0] for key in setup.tiles._launched}


@pytest.mark.parametrize(("bits", "down"), [(8, "W8A32"), (4, "W4A8")])
def test_fp8_inputs_multiply_interleaved_weights(interpreted, bits, down):
    check, forms = interpreted(error_of_hoppers_product, bits)
    assert check.passed, check
    assert {
        f"routed gated gemm, interleaved W{bits}A8",
        f"routed gemm, interleaved {down}",
    } <= forms


def weights_read_back(bits, spread):
    return read_back(V4Trial(hopper_setup(), EVEN), bits, spread)


@pytest.mark.parametrize(("bits", "spread", "rounds"), SPREADS)
def test_hoppers_products_keep_every_weight(interpreted, bits, spread, rounds):
    actual, expected, rounded = interpreted(weights_read_back, bits, spread)
    assert rounded == rounds
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=0)
