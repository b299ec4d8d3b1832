"""The linear layer, and the formats in which checkpoints store its weight."""

from collections.abc import Container, Mapping
from functools import partial

import torch
from torch import Tensor

from engine.kernels.operands import FP4_GROUP, FP8_GROUP, Norm
from engine.layers.quantization import (
    Fp8Method,
    GemmOptions,
    GroupedMethod,
    QuantMethod,
    UnquantizedMethod,
)
from engine.model_loader import WeightLoader, sources
from engine.model_loader.sharding import Shard, as_shards
from hardware.platform import require_fp8
from protocol.errors import ConfigError


class Linear:
    """One or more of a checkpoint's matrices, merged along their outputs into one GEMM.

    `outputs` maps each matrix's name to its outputs. Pass a `Shard` there for a column-parallel
    layer, or as `inputs` for a row-parallel one. The other arguments are:

    - `groups` cuts the merged outputs into equal matrices, each with inputs of its own.
    - `usual_bits` is the width of these weights in a quantized checkpoint. With None, they are
      never quantized at load.
    - `grouped_gemm` selects that kernel even if the model's other layers do not use it.
    - `weight_only` stops the grouped GEMM from ever rounding activations to FP8.
    - `elsewhere` names the matrices that other ranks hold.
    - `swiglu_limit` and `out_dtype` are described in `GemmOptions`.
    """

    def __init__(
        self,
        loader: WeightLoader,
        outputs: Mapping[str, int | Shard],
        inputs: int | Shard,
        *,
        bias: bool = False,
        swiglu_limit: float | None = None,
        out_dtype: torch.dtype | None = None,
        groups: int = 1,
        usual_bits: int | None = 8,
        grouped_gemm: bool = False,
        weight_only: bool = False,
        elsewhere: Container[str] = (),
    ) -> None:
        columns, *all_rows = as_shards(inputs, *outputs.values())
        parts = dict(zip(outputs, all_rows, strict=True))
        total = sum(rows.size for name, rows in parts.items() if name not in elsewhere)
        # The ranks' partial sums are added up, so only the first of them has the bias.
        biases = loader.zeros(total) if bias and columns.start == 0 else None
        options = GemmOptions(biases, swiglu_limit, out_dtype)

        stored = [loader.source.bits(f"{name}.weight", usual_bits) for name in parts]
        kernels, quantize = loader.kernels, loader.quantize and usual_bits is not None
        bits = 8 if quantize else None
        self.method: QuantMethod
        if grouped_gemm or loader.config.grouped_gemm:
            bits, shape = stored[0] or bits, (groups, total // groups, columns.size)
            weight = kernels.grouped_weight(shape, bits, loader.device, weight_only)
            self.method = GroupedMethod(kernels, options, weight)
            if weight.input_dtype:
                loader.reserve_activations("rounded inputs", 0, weight.rounded_row_bytes)
        elif quantize:
            require_fp8(loader.setup.platform)
            values = torch.empty(total, columns.size, dtype=kernels.fp8, device=loader.device)
            group = FP8_GROUP if loader.config.fp8_block or any(stored) else columns.size
            self.method = Fp8Method(kernels, options, values, group)
        else:
            values = torch.empty(total, columns.size, dtype=loader.dtype, device=loader.device)
            self.method = UnquantizedMethod(kernels, options, values)
        held = self.method.weight.values, self.method.weight.scales
        loader.weight_bytes += sum(tensor.nbytes for tensor in held if tensor is not None)
        loader.after_load.append(self.method.after_load)

        first = 0
        for (name, rows), own_bits in zip(parts.items(), stored, strict=True):
            method = None if name in elsewhere else self.method
            # All parts must be stored as they are held, except floats that become FP8.
            expected = None if quantize and bits == 8 and not own_bits else bits
            _expect_matrix(loader, name, expected, rows, columns, method, first)
            if bias:
                write = None if biases is None else biases[first : first + rows.size].copy_
                loader.expect(f"{name}.bias", sources.FLOATS, rows, write=write)
            first += rows.size if method else 0

    def __call__(self, x: Tensor, norm: Norm | None = None, add_to: Tensor | None = None) -> Tensor:
        """Return `linear(norm(x))`, or add it to `add_to` in place and return that."""
        return self.method.apply(x, norm, add_to)


def _expect_matrix(
    loader: WeightLoader,
    name: str,
    bits: int | None,
    rows: Shard,
    columns: Shard,
    method: QuantMethod | None,
    first: int,
) -> None:
    """Require the tensors of one stored matrix, and send them to `method` from row `first` on."""
    weight, scale = f"{name}.weight", f"{name}.{loader.config.scale_suffix}"
    write = partial(method.write, first) if method else None
    if bits is None:
        loader.expect(weight, sources.FLOATS, rows, columns, write=write)
    elif bits == 8:
        loader.expect(weight, sources.FP8, rows, columns, write=write)
        blocks = (-(-shard.total // FP8_GROUP) for shard in (rows, columns))
        write = partial(_write_block_scales, method, first, rows, columns) if method else None
        loader.expect(scale, sources.FP8_SCALES, *blocks, write=write)
    else:
        if columns.size < columns.total:
            raise ConfigError(f"tensor parallelism cannot divide the FP4 tensor {weight}")
        loader.expect(weight, sources.FP4, rows, columns.total // 2, write=write)
        write = partial(method.write_scales, first) if method else None
        loader.expect(scale, sources.FP4_SCALES, rows, -(-columns.total // FP4_GROUP), write=write)


def _write_block_scales(
    method: QuantMethod, first: int, rows: Shard, columns: Shard, scales: Tensor
) -> None:
    """Turn the scales of an FP8 matrix's blocks into a row of scales for each row that is held."""
    if not columns.fits_fp8_blocks:
        raise ConfigError(
            f"this tensor-parallel size would cut an FP8 block at input {columns.start}"
        )
    scales = scales.to(method.weight.values.device)
    if scales.itemsize == 1:  # A scale of one byte is an exponent (E8M0).
        scales = torch.exp2(scales.view(torch.uint8) - 127.0)
    blocks = scales[:, columns.start // FP8_GROUP : -(-columns.stop // FP8_GROUP)].float()
    method.write_scales(first, blocks.repeat_interleave(FP8_GROUP, dim=0)[rows.start : rows.stop])
