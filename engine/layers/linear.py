"""The linear layer, and the formats in which checkpoints store its weight."""

import math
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
from engine.model_loader import WeightLoader, Writer, sources
from engine.model_loader.formats import FP8_BLOCKS, Format
from engine.model_loader.sharding import Shard, as_shards
from engine.model_loader.sources import Quantized
from hardware.platform import require_fp8
from protocol.errors import ConfigError


class Linear:
    """One or more of a checkpoint's matrices, merged along their outputs into one GEMM.

    `outputs` maps each matrix's name to its outputs. Pass a `Shard` there for a column-parallel
    layer, or as `inputs` for a row-parallel one. The other arguments are:

    - `groups` cuts the merged outputs into equal matrices, each with inputs of its own.
    - `usual_bits` is the width of these weights in an FP8 checkpoint. With None, they are never
      quantized at load, nor as dummy weights.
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

        stored = {
            name: _quantized(loader, name, rows, columns, usual_bits)
            for name, rows in parts.items()
        }
        lead = next(filter(None, stored.values()), None)
        kernels, quantize = loader.kernels, loader.quantize and usual_bits is not None
        bits = lead.format.bits if lead else 8 if quantize else None
        self.method: QuantMethod
        if grouped_gemm or loader.config.grouped_gemm or bits == 4:
            shape = groups, total // groups, columns.size
            int4_scales = lead.int4_scales if lead else None
            weight = kernels.grouped_weight(shape, bits, loader.device, weight_only, int4_scales)
            self.method = GroupedMethod(kernels, options, weight)
            if weight.input_dtype:
                loader.reserve_activations("rounded inputs", 0, weight.rounded_row_bytes)
            if not grouped_gemm:  # Experts are never copied.
                copied = kernels.copied_bytes(weight) // loader.setup.max_num_batched_tokens
                loader.reserve_activations("copied weights", 0, copied)
        elif bits:
            require_fp8(loader.setup.platform)
            values = torch.empty(total, columns.size, dtype=kernels.fp8, device=loader.device)
            in_blocks = any(each and each.format == FP8_BLOCKS for each in stored.values())
            group = FP8_GROUP if loader.config.fp8_block or in_blocks else columns.size
            self.method = Fp8Method(kernels, options, values, group)
        else:
            values = torch.empty(total, columns.size, dtype=loader.dtype, device=loader.device)
            self.method = UnquantizedMethod(kernels, options, values)
        loader.weight_bytes += self.method.weight.nbytes
        loader.after_load.append(self.method.after_load)

        first = 0
        write: Writer | None
        for name, rows in parts.items():
            method, own = None if name in elsewhere else self.method, stored[name]
            # All parts must have the same kind of codes, except floats that become FP8.
            if lead is None or (own is None and loader.fp8_matrices and bits == 8):
                write = partial(method.write, first) if method else None
                loader.expect(f"{name}.weight", sources.FLOATS, rows, columns, write=write)
            else:
                if own is None or own.format.codes != lead.format.codes:
                    if isinstance(loader.source, sources.DummyWeights):
                        raise _mixed_codes(stored, name)
                    own = lead  # A checkpoint's tensor will be refused by its name and dtype.
                _expect_quantized(loader, name, own, rows, columns, method, first)
            if bias:
                place = slice(first, first + rows.size)
                write = biases[place].copy_ if method and biases is not None else None
                loader.expect(f"{name}.bias", sources.FLOATS, rows, write=write)
            first += rows.size if method else 0

    def __call__(self, x: Tensor, norm: Norm | None = None, add_to: Tensor | None = None) -> Tensor:
        """Return `linear(norm(x))`, or add it to `add_to` in place and return that."""
        return self.method.apply(x, norm, add_to)


def _quantized(
    loader: WeightLoader, name: str, rows: Shard, columns: Shard, usual_bits: int | None
) -> Quantized | None:
    config = loader.config
    if not (config.quantization_rules or config.grouped_gemm or loader.quantize):
        return None
    scales = f"{name}.{config.scale_suffix}"
    return loader.source.quantized(name, scales, (rows.total, columns.total), usual_bits)


def _mixed_codes(stored: Mapping[str, Quantized | None], name: str) -> ConfigError:
    codes = {part: each.format.codes for part, each in stored.items() if each}
    lead = next(iter(codes))
    return ConfigError(
        f"a checkpoint with {lead} in {codes[lead]} and {name} in {codes.get(name, 'floats')} is "
        "not supported, since they share a GEMM. Its matrices must be all FP8, all MXFP4, all INT4 "
        "or all floats"
    )


def _expect_quantized(
    loader: WeightLoader,
    name: str,
    stored: Quantized,
    rows: Shard,
    columns: Shard,
    method: QuantMethod | None,
    first: int,
) -> None:
    """Require a matrix's codes and scales, and send them to `method` from row `first` on."""
    form, (code_dtypes, scale_dtypes) = stored.format, sources.DTYPES[stored.format.codes]
    if not columns.fits(form):
        raise ConfigError(
            f"this tensor-parallel size would cut an {form.codes} block of {name}, "
            f"of whose inputs a rank holds {columns.start} to {columns.stop}"
        )
    packed = columns
    if form.bits == 4:
        each, piece = 8 if form.codes == "INT4" else 2, math.lcm(columns.piece, FP4_GROUP)
        packed = Shard(*(-(-inputs // each) for inputs in (*columns[:3], piece)))

    write = partial(method.write, first) if method else None
    loader.expect(f"{name}.weight", code_dtypes, rows, packed, write=write)
    write = partial(_write_scales, method, first, form, rows, columns) if method else None
    scales = f"{name}.{loader.config.scale_suffix}"
    loader.expect(scales, scale_dtypes, *stored.scales_shape, write=write)


def _write_scales(
    method: QuantMethod, first: int, form: Format, rows: Shard, columns: Shard, scales: Tensor
) -> None:
    """Turn a whole matrix's scales into a row of them for each row that this rank holds."""
    shape = form.scales_shape(rows.total, columns.total)
    scales = scales.to(method.weight.values.device).view(shape)
    if scales.itemsize == 1:  # A scale of one byte is an exponent (E8M0).
        scales = scales.view(torch.uint8)
        scales = scales if form.codes == "MXFP4" else torch.exp2(scales - 127.0)
    scales = scales.float() if form.codes == "FP8" else scales
    # In memory, 4-bit codes have a scale for each 32 inputs, even if the checkpoint has fewer.
    stored = form.columns or columns.total
    held = FP4_GROUP if form.bits == 4 else stored
    starts = torch.arange(columns.start // held * held, columns.stop, held, device=scales.device)
    outputs = torch.arange(rows.start, rows.stop, device=scales.device)
    method.write_scales(first, scales[outputs // (form.rows or rows.total)][:, starts // stored])
