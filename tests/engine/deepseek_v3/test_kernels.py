"""The cases of MLA's kernels that their trial's usual shapes do not reach."""

from dataclasses import replace

import torch

from engine.batch import PADDING
from engine.selfcheck.deepseek_v4 import V4Trial, check_v4_kernel
from engine.selfcheck.kernels import compare_with_reference
from tests.engine.deepseek_v4.test_interpreted import EVEN, setup_for

NARROW = replace(EVEN, heads=2, head_dim=32, rotated=16, top_k=100, chunks=((0, 2),))


def check(cores, shape):
    return check_v4_kernel("mla", setup_for(cores=cores), shape)


def expand_in_passes(setup):
    trial = V4Trial(setup, replace(NARROW, decode_positions=(), chunks=((0, 70), (50, 100))))
    cache, batch = trial.cache(trial.latent_format, 16, lambda start, end: range(end)), trial.batch
    queries, kv_b, out = trial.random(170, 2, 36), trial.random(2, 32, 32), torch.empty(170, 2, 12)
    trial.mla.expanded_attention(queries, kv_b, 0.05, cache, batch, batch.spans, 45, out)
    yield out


def check_passes():
    return compare_with_reference("mla", setup_for(), expand_in_passes, False)


def test_tiles_of_queries_that_lie_across_passes(interpreted):
    result = interpreted(check_passes)
    assert result.passed, result


def test_decodes_of_uneven_lengths_are_split_unevenly(interpreted):
    result = interpreted(check, 24, replace(NARROW, decode_positions=(900, 0, 130, 300)))
    assert result.passed, result


def attend_with_padding():
    trial = V4Trial(setup_for(cores=24), replace(NARROW, decode_positions=(200, 5), chunks=()))
    cache = trial.cache(trial.latent_format, 16, lambda start, end: range(end))
    trial.batch.positions[1] = PADDING
    chosen = torch.stack([torch.arange(100), torch.full((100,), 1 << 30)]).int()
    queries = trial.random(2, 2, 32), trial.random(2, 2, 16)
    return [trial.mla.attention(*queries, 1.0, cache, top, trial.batch) for top in (None, chosen)]


def test_padding_beside_a_split_decode_gives_zeros(interpreted):
    for real, padding in interpreted(attend_with_padding):
        assert real.isfinite().all() and real.any() and not padding.any()
