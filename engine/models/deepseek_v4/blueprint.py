"""Allocates the parameters, and notes where in them each tensor of a source belongs."""

from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor

from engine.kernels.deepseek_v4.operands import Compressor, HyperConnection
from engine.kernels.experts.operands import BLOCK, FP4_GROUP, Experts, Gate, Matrices
from engine.kernels.operands import Linear, Norm
from engine.models.deepseek_v4 import sources
from engine.models.deepseek_v4.model import Attention, DraftingHead, Layer, Parameters
from engine.models.deepseek_v4.spec import CSA, HCA, V4Spec
from engine.models.experts import write_scales, write_weight
from protocol.errors import ConfigError


class Blueprint:
    """On the meta device it only checks the source's headers, and counts bytes."""

    def __init__(
        self,
        spec: V4Spec,
        source: sources.Source,
        dtype: torch.dtype,
        device: torch.device,
        quantize: bool,
    ) -> None:
        self.nbytes = 0
        self._spec, self._source = spec, source
        self._dtype, self._device = dtype, device
        self._quantize = quantize
        self._writers: dict[str, Callable[[Tensor], object]] = {}
        table = spec.vocab_size, spec.hidden_size
        self.parameters = Parameters(
            embedding=self._plain("embed.weight", table, dtype),
            layers=[
                self._layer(f"layers.{index}", ratio, hashed)
                for index, (ratio, hashed) in enumerate(
                    zip(spec.compress_ratios, spec.hashed, strict=True)
                )
            ],
            final_connection=self._connection("hc_head", spec.hc_mult, kinds=1),
            final_norm=self._norm("norm", spec.hidden_size),
            head=Linear(self._plain("head.weight", table, dtype)),
            drafting_head=self._drafting_head(sources.DRAFTER) if source.drafts else None,
        )
        source.check_complete()

    def fill(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        for name, tensor in tensors:
            self._writers[name](tensor.to(self._device))

    def _drafting_head(self, prefix: str) -> DraftingHead:
        hidden = self._spec.hidden_size
        return DraftingHead(
            token_norm=self._norm(f"{prefix}.enorm", hidden),
            token_projection=self._matrices({f"{prefix}.e_proj": hidden}, hidden),
            stream_norm=self._norm(f"{prefix}.hnorm", hidden),
            stream_projection=self._matrices({f"{prefix}.h_proj": hidden}, hidden),
            layer=self._layer(prefix, ratio=0, hashed=False),
            final_connection=self._connection(f"{prefix}.hc_head", self._spec.hc_mult, kinds=1),
            final_norm=self._norm(f"{prefix}.norm", hidden),
        )

    def _layer(self, prefix: str, ratio: int, hashed: bool) -> Layer:
        spec = self._spec
        shares = (2 + spec.hc_mult) * spec.hc_mult
        shared_gate_up, shared_down = self._mlps([f"{prefix}.ffn.shared_experts"], usual=8)
        return Layer(
            attention_connection=self._connection(f"{prefix}.hc_attn", shares, kinds=3),
            attention_norm=self._norm(f"{prefix}.attn_norm", spec.hidden_size),
            attention=self._attention(f"{prefix}.attn", ratio),
            experts_connection=self._connection(f"{prefix}.hc_ffn", shares, kinds=3),
            experts_norm=self._norm(f"{prefix}.ffn_norm", spec.hidden_size),
            experts=self._experts(f"{prefix}.ffn", hashed),
            shared_gate_up=shared_gate_up,
            shared_down=shared_down,
        )

    def _attention(self, prefix: str, ratio: int) -> Attention:
        spec = self._spec
        hidden, dim, rank = spec.hidden_size, spec.head_dim, spec.q_lora_rank
        queries, grouped = spec.num_attention_heads * dim, spec.o_groups * spec.o_lora_rank
        compressors, raw_rows, index_queries = {}, {}, None

        def add_compressor(stream: str, name: str, width: int, gates: int) -> None:
            bias = self._plain(f"{name}.ape", (ratio, gates))
            compressors[stream] = Compressor(bias, self._norm(f"{name}.norm", width))
            raw_rows.update({f"{name}.wkv": gates, f"{name}.wgate": gates})

        if ratio == HCA:
            add_compressor("hca", f"{prefix}.compressor", dim, dim)
        elif ratio == CSA:
            heads, width = spec.index_n_heads, spec.index_head_dim
            add_compressor("csa", f"{prefix}.compressor", dim, 2 * dim)
            add_compressor("indexer", f"{prefix}.indexer.compressor", width, 2 * width)
            raw_rows[f"{prefix}.indexer.weights_proj"] = heads
            index_queries = self._matrices({f"{prefix}.indexer.wq_b": heads * width}, rank)
        return Attention(
            query_and_kv=self._matrices({f"{prefix}.wq_a": rank, f"{prefix}.wkv": dim}, hidden),
            query_norm=self._norm(f"{prefix}.q_norm", rank),
            kv_norm=self._norm(f"{prefix}.kv_norm", dim),
            queries=self._matrices({f"{prefix}.wq_b": queries}, rank),
            sinks=self._plain(f"{prefix}.attn_sink", (spec.num_attention_heads,)),
            group_outputs=self._matrices(
                {f"{prefix}.wo_a": grouped}, queries // spec.o_groups, spec.o_groups
            ),
            output=self._matrices({f"{prefix}.wo_b": hidden}, grouped),
            compressors=compressors,
            raw_rows=self._matrices(raw_rows, hidden, usual=None) if raw_rows else None,
            index_queries=index_queries,
        )

    def _experts(self, prefix: str, hashed: bool) -> Experts:
        spec, count = self._spec, self._spec.n_routed_experts
        gate = Gate(
            self._matrices({f"{prefix}.gate": count}, spec.hidden_size, usual=None),
            spec.num_experts_per_tok,
            softmax=False,
            normalize=True,
            factor=spec.routed_scaling_factor,
            bias=None if hashed else self._plain(f"{prefix}.gate.bias", (count,)),
            by_token_id=self._fixed_choice(f"{prefix}.gate.tid2eid") if hashed else None,
        )
        names = [f"{prefix}.experts.{expert}" for expert in range(count)]
        gate_up, down = self._mlps(names, usual=4 if spec.expert_dtype == "fp4" else 8)
        return Experts(gate, gate_up, down, spec.swiglu_limit)

    def _mlps(self, names: list[str], usual: int) -> tuple[Matrices, Matrices]:
        hidden, inner = self._spec.hidden_size, self._spec.moe_intermediate_size
        gate_up = {f"{name}.{part}": inner for name in names for part in ("w1", "w3")}
        down = {f"{name}.w2": hidden for name in names}
        return (
            self._matrices(gate_up, hidden, len(names), usual),
            self._matrices(down, inner, len(names), usual),
        )

    def _connection(self, prefix: str, rows: int, kinds: int) -> HyperConnection:
        spec = self._spec
        return HyperConnection(
            self._plain(f"{prefix}_fn", (rows, spec.hc_mult * spec.hidden_size)),
            self._plain(f"{prefix}_base", (rows,)),
            self._plain(f"{prefix}_scale", (kinds,)),
            spec.hc_sinkhorn_iters,
            spec.hc_eps,
        )

    def _norm(self, name: str, size: int) -> Norm:
        return Norm(self._plain(f"{name}.weight", (size,), self._dtype), self._spec.rms_norm_eps)

    def _fixed_choice(self, name: str) -> Tensor:
        spec = self._spec
        table = self._plain(name, (spec.vocab_size, spec.num_experts_per_tok), torch.int32)

        def write(tensor: Tensor) -> None:
            if tensor.min() < 0 or tensor.max() >= spec.n_routed_experts:
                raise ConfigError(f"the tensor {name} names an expert that does not exist")
            table.copy_(tensor)

        self._writers[name] = write
        return table

    def _plain(
        self, name: str, shape: tuple[int, ...], dtype: torch.dtype = torch.float32
    ) -> Tensor:
        kind = sources.FLOATS if dtype.is_floating_point else sources.INTEGERS
        self._source.expect(name, kind, shape)
        tensor = torch.empty(shape, dtype=dtype, device=self._device)
        self._writers[name] = tensor.copy_
        self.nbytes += tensor.nbytes
        return tensor

    def _matrices(
        self, outputs: dict[str, int], inputs: int, groups: int = 1, usual: int | None = 8
    ) -> Matrices:
        """The named projections, stacked and then cut into equal groups.

        `usual` are their bits in a quantized checkpoint. They must all be stored like the first.
        """
        expect = self._source.expect
        bits = self._source.bits(
            f"{next(iter(outputs))}.weight", usual if self._spec.fp8_block else None
        )
        held_bits = 8 if self._quantize and usual and not bits else bits
        shape = groups, sum(outputs.values()) // groups, inputs
        matrices = Matrices.empty(shape, held_bits, self._dtype, self._device)
        self.nbytes += matrices.nbytes
        first = 0
        for name, size in outputs.items():
            weight, scale = f"{name}.weight", f"{name}.scale"
            if bits is None:
                expect(weight, sources.FLOATS, (size, inputs))
            elif bits == 8:
                expect(weight, sources.FP8, (size, inputs))
                expect(scale, sources.FP8_SCALES, (-(-size // BLOCK), -(-inputs // BLOCK)))
            else:
                expect(weight, sources.FP4, (size, inputs // 2))
                expect(scale, sources.FP4_SCALES, (size, -(-inputs // FP4_GROUP)))
            self._writers[weight] = partial(write_weight, matrices, first)
            if bits is not None:
                self._writers[scale] = partial(write_scales, matrices, first, size)
            first += size
        return matrices
