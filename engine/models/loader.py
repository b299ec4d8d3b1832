"""Builds the decoder from a model folder."""

from collections.abc import Callable
from pathlib import Path

import msgspec
import torch
import torch.nn.functional as F
from torch import Tensor

from engine.kernels import Kernels
from engine.kernels.experts import ExpertKernels
from engine.kernels.experts.operands import Experts
from engine.kernels.operands import FP8_GROUP, Linear, Norm
from engine.kernels.twins import quantize_groups
from engine.models import Model
from engine.models.checkpoint import Checkpoint, DummyWeights, Weights, digest, tokenizer_digest
from engine.models.decoder import Decoder, Layer, kv_streams
from engine.models.deepseek_v4.loader import load_deepseek_v4
from engine.models.deepseek_v4.spec import is_deepseek_v4
from engine.models.experts import expert_values, read_experts
from engine.models.rope import rope_frequencies
from engine.models.sharding import (
    Cut,
    Side,
    block_scales,
    head_share,
    held_experts,
    mlp_share,
    vocabulary_share,
)
from engine.models.spec import ModelSpec, read_generation, read_spec
from engine.runner.memory import context_limit, spare_memory
from hardware.platform import ResolvedConfig, require_fp8
from protocol.config import ParallelConfig
from protocol.errors import ConfigError


def load_model(setup: ResolvedConfig, progress: Callable[[str], None]) -> Model:
    load = load_deepseek_v4 if is_deepseek_v4(Path(setup.config.folder)) else _load_decoder
    return load(setup, progress)


def _load_decoder(setup: ResolvedConfig, progress: Callable[[str], None]) -> Decoder:
    config, folder = setup.config, Path(setup.config.folder)
    device, dtype = torch.device(setup.platform.device), getattr(torch, setup.dtype)
    spec, place = read_spec(folder), setup.ranks.place
    eos_token_ids, sampling_defaults = read_generation(folder)
    frequencies, amplitude = rope_frequencies(spec.rope, spec.head_dim)
    fp8 = getattr(torch, setup.platform.fp8)
    kv_dtype = fp8 if config.kv_cache_dtype == "fp8" else dtype
    matrix_dtype = dtype
    if config.quantization == "fp8" or spec.fp8_block:
        require_fp8(setup.platform)
        matrix_dtype = fp8

    # Refuse what cannot work before the slow part.
    context_limit(setup, spec.max_position_embeddings)
    ops = Kernels(setup)
    spare_memory(setup, _weight_bytes(spec, place, dtype, matrix_dtype, ops.packs))

    dummy = config.load_format == "dummy"
    weights = DummyWeights(device, dtype) if dummy else Checkpoint(folder, device)
    reader = _Reader(spec, place, weights, ops, dtype, matrix_dtype)
    embedding, head = reader.embedding_and_head()
    spec = msgspec.structs.replace(spec, tie_word_embeddings=head is embedding)
    layers = []
    for index in range(spec.num_hidden_layers):
        progress(f"loading weights {index + 1}/{spec.num_hidden_layers}")
        layers.append(reader.layer(index))
    final_norm = reader.norm("model.norm", spec.hidden_size)
    weights_digest = weights.finish(setup.ranks)
    fingerprint = {
        "weights": digest([weights_digest, spec.rms_norm_eps, spec.windows, repr(spec.experts)]),
        "tokenizer": tokenizer_digest(folder),
        "dtype": f"{dtype}, matrices {matrix_dtype}, KV {kv_dtype}".replace("torch.", ""),
        "rope": digest(msgspec.to_builtins(spec.rope)),
    }
    torch.cuda.empty_cache()  # of the unmerged matrices, so that the pool can have their room

    attention_width = (spec.num_attention_heads + spec.num_key_value_heads) * spec.head_dim
    live_values = (
        3 * spec.hidden_size + (3 * attention_width + 4 * spec.intermediate_size) // place.tp
    )
    if spec.experts:
        live_values += expert_values(
            place, spec.experts.per_token, spec.hidden_size, spec.experts.width
        )
    return Decoder(
        spec=spec,
        ops=ops,
        expert_ops=ExpertKernels(setup),
        group=setup.ranks.tensor,
        embedding=embedding,
        layers=layers,
        final_norm=final_norm,
        head=ops.prepare(Linear(head)),
        frequencies=frequencies.to(device),
        amplitude=amplitude,
        kv_dtype=kv_dtype,
        kv_groups=kv_streams(spec, config.block_size, kv_dtype, place.tp),
        vocab_size=spec.vocab_size,
        max_positions=spec.max_position_embeddings,
        eos_token_ids=eos_token_ids,
        sampling_defaults=sampling_defaults,
        fingerprint=fingerprint,
        weight_bytes=_weight_bytes(spec, place, dtype, matrix_dtype, ops.packs),
        activation_bytes_per_token=live_values * dtype.itemsize,
    )


class _Reader:
    def __init__(
        self,
        spec: ModelSpec,
        place: ParallelConfig,
        weights: Weights,
        ops: Kernels,
        dtype: torch.dtype,
        matrix_dtype: torch.dtype,
    ) -> None:
        self._spec = spec
        self._place = place
        self._weights = weights
        self._ops = ops
        self._dtype = dtype
        self._matrix_dtype = matrix_dtype

    def embedding_and_head(self) -> tuple[Tensor, Tensor]:
        """A tied table may have either name. As in transformers, two that differ are both used."""
        spec, names = self._spec, ["model.embed_tokens.weight", "lm_head.weight"]
        if spec.tie_word_embeddings:
            names = [name for name in names if name in self._weights] or names[:1]
        rows, padded = vocabulary_share(self._place, spec.vocab_size, spec.num_attention_heads)
        tables = [
            self.plain(name, spec.vocab_size, spec.hidden_size, cut=(rows,)) for name in names
        ]
        if padded > rows.size:
            tables = [F.pad(table, (0, 0, 0, padded - rows.size)) for table in tables]
        embedding, head = tables[0], tables[-1]
        tied = spec.tie_word_embeddings and (head is embedding or torch.equal(head, embedding))
        return embedding, embedding if tied else head

    def layer(self, index: int) -> Layer:
        spec, prefix = self._spec, f"model.layers.{index}"
        hidden, dim = Side.whole(spec.hidden_size), spec.head_dim
        queries, keys = (
            Side(heads * dim, head_share(self._place, heads, dim))
            for heads in (spec.num_attention_heads, spec.num_key_value_heads)
        )
        attn = f"{prefix}.self_attn"
        head_norms = None
        if spec.qk_norm:
            head_norms = self.norm(f"{attn}.q_norm", dim), self.norm(f"{attn}.k_norm", dim)
        qkv = {f"{attn}.q_proj": queries, f"{attn}.k_proj": keys, f"{attn}.v_proj": keys}
        return Layer(
            attention_norm=self.norm(f"{prefix}.input_layernorm", hidden.size),
            qkv=self._linear(qkv, hidden, spec.qkv_bias),
            head_norms=head_norms,
            output=self._linear({f"{attn}.o_proj": hidden}, queries, spec.attention_bias),
            mlp_norm=self.norm(f"{prefix}.post_attention_layernorm", hidden.size),
            mlp=self._mlp(f"{prefix}.mlp", index, hidden),
        )

    def _mlp(self, prefix: str, index: int, hidden: Side) -> tuple[Linear, Linear] | Experts:
        spec, dtype = self._spec, self._dtype
        if (experts := spec.experts) and index in experts.layers:
            held, fp8 = held_experts(self._place, experts.count), self._matrix_dtype != dtype
            return read_experts(self._weights, prefix, experts, held, hidden.size, dtype, fp8)
        width = spec.intermediate_size
        inner = Side(width, mlp_share(self._place, width, spec.num_attention_heads))
        gate_up = {f"{prefix}.gate_proj": inner, f"{prefix}.up_proj": inner}
        return (
            self._linear(gate_up, hidden, spec.mlp_bias),
            self._linear({f"{prefix}.down_proj": hidden}, inner, spec.mlp_bias),
        )

    def norm(self, name: str, size: int) -> Norm:
        return Norm(self.plain(f"{name}.weight", size), self._spec.rms_norm_eps)

    def plain(self, name: str, *shape: int, cut: Cut = ()) -> Tensor:
        tensor = self._weights.read(name, *shape, cut=cut)
        if tensor.itemsize == 1:
            raise ConfigError(f"the tensor {name} is {tensor.dtype}, but comes with no scales")
        return tensor.to(self._dtype)

    def _linear(self, outputs: dict[str, Side], inputs: Side, has_bias: bool) -> Linear:
        """The named projections, stacked into one matrix."""
        bias = None
        if has_bias:
            named = outputs.items()
            bias = torch.cat(
                [self.plain(f"{n}.bias", size, cut=(held,)) for n, (size, held) in named]
            )
            if inputs.held.start:  # the ranks' results are added up, so one of them has the bias
                bias = None
        if self._matrix_dtype == self._dtype:
            parts = [self._plain_matrix(name, rows, inputs) for name, rows in outputs.items()]
            return self._ops.prepare(Linear(torch.cat(parts), bias))
        pairs = [self._fp8_matrix(name, rows, inputs) for name, rows in outputs.items()]
        weight = torch.cat([values.view(torch.uint8) for values, _ in pairs])
        scales = torch.cat([scales for _, scales in pairs])
        return Linear(weight.view(self._matrix_dtype), bias, scales.T.contiguous())

    def _plain_matrix(self, name: str, outputs: Side, inputs: Side) -> Tensor:
        cut = outputs.held, inputs.held
        return self.plain(f"{name}.weight", outputs.size, inputs.size, cut=cut)

    def _fp8_matrix(self, name: str, outputs: Side, inputs: Side) -> tuple[Tensor, Tensor]:
        if f"{name}.weight_scale_inv" not in self._weights:
            weight = self._plain_matrix(name, outputs, inputs)
            return quantize_groups(
                weight, self._matrix_dtype, FP8_GROUP if self._spec.fp8_block else inputs.held.size
            )
        blocks = -(-outputs.size // FP8_GROUP), -(-inputs.size // FP8_GROUP)
        cut = outputs.held, inputs.held
        scales = block_scales(self._weights.read(f"{name}.weight_scale_inv", *blocks), *cut)
        values = self._weights.read(f"{name}.weight", outputs.size, inputs.size, cut=cut).float()
        if self._matrix_dtype == torch.float8_e4m3fnuz:  # it holds exactly the halves of e4m3fn
            values, scales = values / 2, scales * 2
        return values.to(self._matrix_dtype), scales


def _weight_bytes(
    spec: ModelSpec,
    place: ParallelConfig,
    dtype: torch.dtype,
    matrix_dtype: torch.dtype,
    packed: bool,
) -> int:
    """Of one rank."""
    heads, inner = spec.num_attention_heads, spec.intermediate_size // place.tp
    held_heads = heads // place.tp + max(1, spec.num_key_value_heads // place.tp)
    attention = 2 * held_heads * spec.head_dim
    matrices = spec.num_hidden_layers * spec.hidden_size * (attention + 3 * inner)
    if experts := spec.experts:
        extra_width = experts.count // place.size * experts.width - inner
        matrices += len(experts.layers) * spec.hidden_size * (3 * extra_width + experts.count)
    scales = 0 if matrix_dtype == dtype else 4 * matrices // FP8_GROUP
    table = vocabulary_share(place, spec.vocab_size, heads)[1] * spec.hidden_size
    tables = table * (1 if spec.tie_word_embeddings and not packed else 2)
    return matrices * matrix_dtype.itemsize + scales + tables * dtype.itemsize
