"""Writes the rows of MLA's cache, and of its indexer's."""

from torch import Tensor

from engine.batch import Batch
from engine.kernels.deepseek_v4.rows import cache_args, locate, rotated, store_row
from engine.kernels.launch import LaunchTarget, await_inputs, power_of_2, tl, triton
from engine.kernels.operands import KVCache, Norm, Rotation


@triton.jit
def _store_rows(
    rows,
    gain,
    eps,
    cos,
    sin,
    cache,
    req_indices,
    positions,
    STRIDE: tl.constexpr,
    NORMED: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    await_inputs(DEPENDENT)
    token, channels = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    position = tl.load(positions + token)
    if position < 0:
        return
    row = tl.load(rows + token * STRIDE + channels, channels < cache.WIDTH, other=0.0)
    row = row.to(tl.float32)
    if gain is not None:
        latent = channels < NORMED
        factor = tl.rsqrt(tl.sum(tl.where(latent, row * row, 0.0)) / NORMED + eps)
        row *= tl.where(latent, factor * tl.load(gain + channels, latent).to(tl.float32), 1.0)
    row = rotated(row[None, :], cos + token * PAIRS, sin + token * PAIRS, cache.WIDTH, PAIRS, False)
    slot = locate(cache, tl.load(req_indices + token), position)
    store_row(cache, slot, tl.reshape(row, (BLOCK,)))


def store_rows(
    target: LaunchTarget,
    rows: Tensor,
    norm: Norm | None,
    rotation: Rotation,
    cache: KVCache,
    batch: Batch,
) -> None:
    gain, eps = norm or (None, 0.0)
    _store_rows[(len(rows),)](
        *(rows, gain, eps, *rotation, cache_args(cache, batch), batch.req_indices, batch.positions),
        *(rows.stride(0), 0 if gain is None else len(gain), rotation.cos.shape[1]),
        power_of_2(rows.shape[1]),
        **target.options(warps=4),
    )
