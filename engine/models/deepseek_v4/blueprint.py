"""Allocates a rank's parameters, and notes where in them each tensor of a source belongs."""

from collections.abc import Callable, Container
from functools import partial

import torch
from torch import Tensor

from engine.kernels.deepseek_v4.operands import Compressor, HyperConnection
from engine.kernels.experts.operands import BLOCK, FP4_GROUP, Experts, Gate, Matrices
from engine.kernels.operands import Linear, Norm
from engine.models.deepseek_v4 import sources
from engine.models.deepseek_v4.model import Attention, DraftingHead, Layer, Parameters
from engine.models.deepseek_v4.spec import CSA, HCA, V4Spec
from engine.models.experts import write_weight
from engine.models.sharding import (
    Cut,
    Share,
    Side,
    block_scales,
    head_share,
    held_experts,
    mlp_share,
    vocabulary_share,
)
from protocol.config import ParallelConfig
from protocol.errors import ConfigError


class Blueprint:
    """On the meta device it only checks the source's headers, and counts bytes."""

    def __init__(
        self,
        spec: V4Spec,
        place: ParallelConfig,
        source: sources.Source,
        dtype: torch.dtype,
        device: torch.device,
        quantize: bool,
    ) -> None:
        self.nbytes = 0
        self._spec, self._place, self._source = spec, place, source
        self._dtype, self._device = dtype, device
        self._quantize = quantize
        self._writers: dict[str, Callable[[Tensor], object]] = {}
        self._cuts: dict[str, Cut] = {}
        self._hidden = Side.whole(spec.hidden_size)
        self.parameters = Parameters(
            embedding=self._token_table("embed.weight"),
            layers=[
                self._layer(f"layers.{index}", ratio, hashed)
                for index, (ratio, hashed) in enumerate(
                    zip(spec.compress_ratios, spec.hashed, strict=True)
                )
            ],
            final_connection=self._connection("hc_head", spec.hc_mult, kinds=1),
            final_norm=self._norm("norm", spec.hidden_size),
            head=Linear(self._token_table("head.weight")),
            drafting_head=self._drafting_head(sources.DRAFTER) if source.drafts else None,
        )
        source.check_complete()

    def fill(self, progress: Callable[[str], None]) -> None:
        for name, tensor in self._source.tensors(self._cuts, progress):
            self._writers[name](tensor.to(self._device))

    def _drafting_head(self, prefix: str) -> DraftingHead:
        hidden = self._hidden
        return DraftingHead(
            token_norm=self._norm(f"{prefix}.enorm", hidden.size),
            token_projection=self._matrices({f"{prefix}.e_proj": hidden}, hidden),
            stream_norm=self._norm(f"{prefix}.hnorm", hidden.size),
            stream_projection=self._matrices({f"{prefix}.h_proj": hidden}, hidden),
            layer=self._layer(prefix, ratio=0, hashed=False),
            final_connection=self._connection(f"{prefix}.hc_head", self._spec.hc_mult, kinds=1),
            final_norm=self._norm(f"{prefix}.norm", hidden.size),
        )

    def _layer(self, prefix: str, ratio: int, hashed: bool) -> Layer:
        spec = self._spec
        shares = (2 + spec.hc_mult) * spec.hc_mult
        width = spec.moe_intermediate_size
        inner = Side(width, mlp_share(self._place, width, spec.num_attention_heads))
        shared_gate_up, shared_down = self._mlps([f"{prefix}.ffn.shared_experts"], inner, usual=8)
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
        hidden, dim, rank = self._hidden, spec.head_dim, Side.whole(spec.q_lora_rank)
        all_heads, groups = spec.num_attention_heads, spec.o_groups
        queries = Side(all_heads * dim, head_share(self._place, all_heads, dim))
        grouped = Side(groups * spec.o_lora_rank, head_share(self._place, groups, spec.o_lora_rank))
        # Ranks that share a group each have some of its inputs, and their results add up.
        group_width = queries.size // groups
        first = queries.held.start % group_width
        in_group = Share(first, min(first + queries.held.size, group_width), dim)
        compressors, index_queries = {}, None
        raw_rows: dict[str, Side] = {}

        def add_compressor(stream: str, name: str, width: int, gates: int) -> None:
            bias = self._plain(f"{name}.ape", (ratio, gates))
            compressors[stream] = Compressor(bias, self._norm(f"{name}.norm", width))
            raw_rows.update(dict.fromkeys([f"{name}.wkv", f"{name}.wgate"], Side.whole(gates)))

        if ratio == HCA:
            add_compressor("hca", f"{prefix}.compressor", dim, dim)
        elif ratio == CSA:
            heads, width = spec.index_n_heads, spec.index_head_dim
            add_compressor("csa", f"{prefix}.compressor", dim, 2 * dim)
            add_compressor("indexer", f"{prefix}.indexer.compressor", width, 2 * width)
            raw_rows[f"{prefix}.indexer.weights_proj"] = Side.whole(heads)
            index_queries = self._matrices(
                {f"{prefix}.indexer.wq_b": Side.whole(heads * width)}, rank
            )
        return Attention(
            query_and_kv=self._matrices(
                {f"{prefix}.wq_a": rank, f"{prefix}.wkv": Side.whole(dim)}, hidden
            ),
            query_norm=self._norm(f"{prefix}.q_norm", rank.size),
            kv_norm=self._norm(f"{prefix}.kv_norm", dim),
            queries=self._matrices({f"{prefix}.wq_b": queries}, rank),
            sinks=self._plain(
                f"{prefix}.attn_sink", (all_heads,), cut=(head_share(self._place, all_heads, 1),)
            ),
            group_outputs=self._matrices(
                {f"{prefix}.wo_a": grouped},
                Side(group_width, in_group),
                grouped.held.size // spec.o_lora_rank,
            ),
            output=self._matrices({f"{prefix}.wo_b": hidden}, grouped),
            compressors=compressors,
            raw_rows=self._matrices(raw_rows, hidden, usual=None) if raw_rows else None,
            index_queries=index_queries,
        )

    def _experts(self, prefix: str, hashed: bool) -> Experts:
        spec, count = self._spec, self._spec.n_routed_experts
        gate = Gate(
            self._matrices({f"{prefix}.gate": Side.whole(count)}, self._hidden, usual=None),
            spec.num_experts_per_tok,
            softmax=False,
            normalize=True,
            factor=spec.routed_scaling_factor,
            bias=None if hashed else self._plain(f"{prefix}.gate.bias", (count,)),
            by_token_id=self._fixed_choice(f"{prefix}.gate.tid2eid") if hashed else None,
        )
        names = [f"{prefix}.experts.{expert}" for expert in range(count)]
        held, inner = held_experts(self._place, count), Side.whole(spec.moe_intermediate_size)
        usual = 4 if spec.expert_dtype == "fp4" else 8
        gate_up, down = self._mlps(names, inner, usual, slice(held.start, held.stop))
        return Experts(gate, gate_up, down, spec.swiglu_limit, held.start)

    def _mlps(
        self, names: list[str], inner: Side, usual: int, held: slice = slice(None)
    ) -> tuple[Matrices, Matrices]:
        def stack(parts: tuple[str, ...], outputs: Side, inputs: Side) -> Matrices:
            every = {f"{name}.{part}": outputs for name in names for part in parts}
            elsewhere = every.keys() - {f"{name}.{part}" for name in names[held] for part in parts}
            return self._matrices(every, inputs, len(names[held]), usual, elsewhere)

        return stack(("w1", "w3"), inner, self._hidden), stack(("w2",), self._hidden, inner)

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

    def _token_table(self, name: str) -> Tensor:
        spec = self._spec
        rows, padded = vocabulary_share(self._place, spec.vocab_size, spec.num_attention_heads)
        self._source.expect(name, sources.FLOATS, (spec.vocab_size, spec.hidden_size))
        table = torch.zeros(padded, spec.hidden_size, dtype=self._dtype, device=self._device)
        self._writers[name], self._cuts[name] = table[: rows.size].copy_, (rows,)
        self.nbytes += table.nbytes
        return table

    def _plain(
        self, name: str, shape: tuple[int, ...], dtype: torch.dtype = torch.float32, cut: Cut = ()
    ) -> Tensor:
        kind = sources.FLOATS if dtype.is_floating_point else sources.INTEGERS
        self._source.expect(name, kind, shape)
        held = [share.size for share in cut] + list(shape[len(cut) :])
        tensor = torch.empty(held, dtype=dtype, device=self._device)
        self._writers[name], self._cuts[name] = tensor.copy_, cut
        self.nbytes += tensor.nbytes
        return tensor

    def _matrices(
        self,
        outputs: dict[str, Side],
        inputs: Side,
        groups: int = 1,
        usual: int | None = 8,
        elsewhere: Container[str] = (),
    ) -> Matrices:
        """The named projections, stacked and then cut into equal groups.

        `usual` are their bits in a quantized checkpoint. They must all be stored like the first.
        Those `elsewhere` are on other ranks, and are only checked.
        """
        bits = self._source.bits(
            f"{next(iter(outputs))}.weight", usual if self._spec.fp8_block else None
        )
        held_bits = 8 if self._quantize and usual and not bits else bits
        for name, rows in outputs.items():
            self._expect_matrix(name, bits, rows.size, inputs.size)
        own = {name: rows.held for name, rows in outputs.items() if name not in elsewhere}
        shape = groups, sum(rows.size for rows in own.values()) // groups, inputs.held.size
        matrices = Matrices.empty(shape, held_bits, self._dtype, self._device)
        self.nbytes += matrices.nbytes
        first = 0
        for name, held in own.items():
            weight, scale = f"{name}.weight", f"{name}.scale"
            self._writers[weight] = partial(write_weight, matrices, first)
            self._cuts[weight] = held, inputs.held
            if bits == 8:
                self._writers[scale] = partial(_write_blocks, matrices, first, held, inputs.held)
                self._cuts[scale] = ()
            elif bits == 4:
                if inputs.held.size < inputs.size:
                    raise ConfigError(f"tensor parallelism cannot divide the FP4 tensor {weight}")
                self._writers[scale] = partial(matrices.write_scales, first)
                self._cuts[weight] = self._cuts[scale] = (held,)
            first += held.size
        return matrices

    def _expect_matrix(self, name: str, bits: int | None, outputs: int, inputs: int) -> None:
        expect, weight, scale = self._source.expect, f"{name}.weight", f"{name}.scale"
        if bits is None:
            expect(weight, sources.FLOATS, (outputs, inputs))
        elif bits == 8:
            expect(weight, sources.FP8, (outputs, inputs))
            expect(scale, sources.FP8_SCALES, (-(-outputs // BLOCK), -(-inputs // BLOCK)))
        else:
            expect(weight, sources.FP4, (outputs, inputs // 2))
            expect(scale, sources.FP4_SCALES, (outputs, -(-inputs // FP4_GROUP)))


def _write_blocks(
    matrices: Matrices, first: int, rows: Share, columns: Share, scales: Tensor
) -> None:
    matrices.write_scales(first, block_scales(scales, rows, columns))
