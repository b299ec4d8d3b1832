"""The gate and up GEMM of a long prompt on Hopper, fed by the tensor memory accelerator (TMA).

It keeps pace with the library's GEMM, and fuses SwiGLU, so gate and up are never written out.
"""

import importlib

from torch import Tensor

from engine.kernels.launch import LaunchTarget, await_inputs, cdiv, tl, triton
from engine.kernels.operands import LinearWeight
from engine.kernels.rowwise import swiglu

MANY_TOKENS = 1024
BLOCK, BLOCK_K = 128, 64


@triton.jit(do_not_specialize=["count"])
def _gated_gemm(
    x,
    weight,
    out,
    count,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_K: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    await_inputs(DEPENDENT)
    down, across = tl.cdiv(count, BLOCK), tl.cdiv(OUTPUTS, BLOCK)
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        tile_m, tile_n = tl.swizzle2d(tile // across, tile % across, down, across, 16)
        token, output = tile_m * BLOCK, tile_n * BLOCK
        # Gate and up share one wide dot, which is a quarter faster than two narrow ones.
        acc = tl.zeros((BLOCK, 2 * BLOCK), tl.float32)
        for step in range(tl.cdiv(INPUTS, BLOCK_K)):
            values = x.load([token, step * BLOCK_K])
            weights = weight.load([0, output, step * BLOCK_K]).reshape(2 * BLOCK, BLOCK_K)
            acc = tl.dot(values, weights.T, acc)
        gate, up = tl.split(acc.reshape(BLOCK, 2, BLOCK).permute(0, 2, 1))
        out.store([token, output], swiglu(gate, up).to(out.dtype))


def suits(x: Tensor, linear: LinearWeight) -> bool:
    """Say whether this kernel applies. TMA only moves rows that are aligned to 16 bytes."""
    aligned = x.shape[1] % 8 == 0 and len(linear.values) % 16 == 0
    return len(x) >= MANY_TOKENS and aligned and linear.bias is None


def gated_gemm(target: LaunchTarget, x: Tensor, linear: LinearWeight) -> Tensor:
    descriptors = importlib.import_module("triton.tools.tensor_descriptor")
    describe = descriptors.TensorDescriptor.from_tensor
    (tokens, inputs), outputs = x.shape, len(linear.values) // 2
    out = x.new_empty(tokens, outputs)
    tiles = cdiv(tokens, BLOCK) * cdiv(outputs, BLOCK)
    _gated_gemm[(min(tiles, target.platform.cores),)](
        describe(x, [BLOCK, BLOCK_K]),
        describe(linear.values.view(2, outputs, inputs), [2, BLOCK, BLOCK_K]),
        describe(out, [BLOCK, BLOCK]),
        *(tokens, outputs, inputs, BLOCK, BLOCK_K),
        **target.options(warps=8, stages=4),
    )
    return out
