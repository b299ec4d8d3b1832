"""The operations that layers are made of, each bound to the kernel that was chosen for it.

Every Triton kernel has a reference in plain torch, with the same name and arguments. The GEMM
kernels are the exception: they share `reference.linear`. Activations are
contiguous, with tokens along their first dimension.

`hardware/platform.py` gives each platform's defaults. These are the choices of `--kernels`:

- `torch` is each kernel's reference in plain torch, and works everywhere. A CUDA graph cannot
  replay the references of `rope`, `decode_attention`, `sample`, `experts`, `mla`, `compressor`,
  `indexer` and `sparse_attention`, so choosing one turns graphs off, as `--enforce-eager` does.
- `linear=triton` takes batches of up to 32 tokens and all FP8, and leaves the rest to the vendor's
  library. `tma` also fuses the MLP's gate into its GEMM, from 1,024 tokens on. Both do the norm and
  the activation inside some GEMMs, so to use only the references of `norm` and `activation`, set
  `linear=torch` too.
- `cudnn` takes prompt chunks of 2,048 tokens or more, and leaves the rest to `triton`. It needs a
  head size of 64 or 128. It and `tma` need a 16-bit dtype.
- `experts` routes tokens and multiplies them with the experts' matrices, and with DeepSeek-V4's
  other matrices too, but for its LM head. FP8 and FP4 weights stay packed in memory.
- `native_gemm=on` keeps those weights in the order that the card's own conversions and matrix
  instructions take. With `off` they are unpacked by shifts and masks, which is fast only on NVIDIA.
- `fp8_activations=on` rounds the inputs of those GEMMs to FP8 as DeepSeek's reference does: in
  groups of 128, each with a power of two as its scale, and not for `wo_a`. Unlike the reference, it
  rounds only where that is faster: on AMD, above 128 tokens a step, or 16 for each expert, and for
  FP4 weights only on gfx950. So a token's logits depend more on the size of its step. On AMD it
  needs `native_gemm`. Hopper's kernels give a token one scale, and keep their sums in the matrix
  units, which hold fewer bits than float32. docs/models.md says when they round. With
  `mla=gluon` and an FP8 cache, it also rounds the latent queries that read the pool itself.
- `cublas_gemm=on` has cuBLAS do those GEMMs, except the routed experts', in steps of over 2,048
  tokens. It needs bfloat16, a Hopper GPU and a torch for CUDA 13. FP4 and INT4 stay in Triton.
- `sparse_prefill=on` lets up to 64 heads of a prompt's token share each row that they read. `off`
  tiles prompts like decodes, by 16 heads. Both give the same result, up to rounding.
- `unpack_kv=on` copies the FP8 rows that a step's prompts read into a 16-bit buffer of at most 256
  MiB, once for each layer. With `off`, each token unpacks its own rows, always by 16 heads.
- `split_kv=on` makes DeepSeek-V4's decodes attend in two GEMM kernels.
- `mla=gluon` gives loading, scoring and summing to separate warps, on Hopper in bfloat16. It takes
  DeepSeek's widths, and leaves others to `triton`. Its tiles are fixed, so `kvferry tune` skips it.
- `dependent_launch` lets a kernel start while the one before it ends.
- `aux_stream=on` lets a decode graph run a shared expert, and DeepSeek-V4's compressors and
  indexer, beside the rest of their layer. The results are the same.
"""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from engine.kernels import reference
from engine.kernels.experts import reference as experts_reference
from engine.kernels.experts.operands import MOST_TRITON_ROWS, GroupedWeight
from engine.kernels.operands import FP8_GROUP
from hardware.platform import ResolvedConfig


def _module(name: str) -> ModuleType:
    """Import a kernel module late, so that a CPU worker never loads Triton."""
    return importlib.import_module(f"engine.kernels.{name}")


def bind_kernel(
    setup: ResolvedConfig, reference: ModuleType, operation: str, module: str, name: str
) -> Callable[..., Any]:
    """Return the function `name` from `module`, or from `reference` if `--kernels` says torch."""
    if setup.kernels[operation] == "torch":
        return getattr(reference, name)
    dependent = setup.kernels["dependent_launch"] == "on"
    target = _module("launch").LaunchTarget(setup.platform, dependent, setup.tiles)
    return functools.partial(getattr(_module(module), name), target)


class Kernels:
    """The kernels that any model may use, and the dtypes in which this worker runs them."""

    def __init__(self, setup: ResolvedConfig) -> None:
        choices, bind = setup.kernels, functools.partial(bind_kernel, setup, reference)
        self.dtype, self.fp8 = getattr(torch, setup.dtype), getattr(torch, setup.platform.fp8)
        self.rms_norm = bind("norm", "rowwise", "rms_norm")
        self.silu_and_mul = bind("activation", "rowwise", "silu_and_mul")
        self.rotate_and_store = bind("rope", "rope", "rotate_and_store")
        self.sample = bind("sample", "sampling", "sample")

        cudnn = choices["prefill_attention"] == "cudnn"
        self.decode_attention = bind("decode_attention", "attention", "decode_attention")
        self.prefill_attention = bind(
            "prefill_attention", "cudnn" if cudnn else "attention", "prefill_attention"
        )
        # The warm-up must run chunks with these starts and lengths, so that none compiles later.
        self.planned_chunks: tuple[tuple[int, int], ...] = ()
        if choices["prefill_attention"] != "torch":
            self.planned_chunks += _module("attention").PLANNED_CHUNKS
        if cudnn:
            self.planned_chunks += _module("cudnn").PLANNED_CHUNKS

        self.uses_onednn = choices["linear"] == "onednn"
        self.uses_triton_gemm = choices["linear"] in ("tma", "triton")
        if self.uses_triton_gemm:
            self.few_tokens = _module("linear").FEW_TOKENS
            self.gemv, self.gemm = (bind("linear", "linear", name) for name in ("gemv", "gemm"))
        self.tma = _module("tma") if choices["linear"] == "tma" else None
        if self.tma:
            self.gated_gemm = bind("linear", "tma", "gated_gemm")
        # The vendor's library has already loaded its GEMM kernels for weights of these shapes.
        self.warm_shapes: set[torch.Size] = set()

        bind = functools.partial(bind_kernel, setup, experts_reference, "experts")
        long_steps = setup.max_num_batched_tokens > MOST_TRITON_ROWS
        self.uses_cublas = long_steps and choices["cublas_gemm"] == "on"
        self.uses_cublas &= choices["experts"] == "triton"
        self.grouped_gemm = bind(
            "experts.cublas" if self.uses_cublas else "experts.grouped_gemm", "grouped_gemm"
        )
        self.route = bind("experts.routing", "route")
        self.fused_experts = bind("experts.routing", "fused_experts")
        self._native_weights = choices["native_gemm"] == "on"
        self._fp8_activations = choices["fp8_activations"] == "on"
        self._scaled_mfma = setup.platform.scaled_mfma
        self.met_unsuited_scales = False  # The log names that once, and not for each layer.
        self._hopper = setup.platform.capability == 90

    def grouped_weight(
        self,
        shape: tuple[int, int, int],
        bits: int | None,
        device: torch.device,
        weight_only: bool = False,
        int4_scales: torch.dtype | None = None,
    ) -> GroupedWeight:
        """Allocate [groups, outputs, inputs] in the form that this card's grouped GEMM takes."""
        native_fp8 = self.fp8 if self._native_weights else None
        weight = GroupedWeight.empty(shape, bits, self.dtype, device, native_fp8, int4_scales)
        # Other cards widen FP4 to 16 bits, so FP8 inputs would gain nothing there.
        fp4_takes_fp8 = self._hopper if weight.interleaved else self._scaled_mfma
        takes_fp8 = bits == 8 or (bits == 4 and fp4_takes_fp8)
        takes_fp8 &= not (weight.interleaved and weight.inputs % FP8_GROUP)
        if self._fp8_activations and takes_fp8 and not (weight_only or int4_scales):
            weight.input_dtype = self.fp8
            if weight.interleaved and bits == 4:
                weight.least_exponents = weight.values.new_empty(
                    shape[0] * shape[1], dtype=torch.uint8
                )
        return weight

    def copied_bytes(self, weight: GroupedWeight) -> int:
        """Bound the memory that `grouped_gemm` takes for a copy of this weight."""
        return 2 * weight.values.nbytes if self.uses_cublas and weight.bits == 8 else 0
