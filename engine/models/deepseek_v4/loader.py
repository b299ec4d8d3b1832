"""Builds DeepSeek-V4 from a model folder, refusing what cannot work before any weight is read."""

from collections.abc import Callable
from pathlib import Path

import msgspec
import torch

from engine.kernels import Kernels
from engine.kernels.deepseek_v4 import V4Kernels
from engine.kernels.deepseek_v4.operands import SCORES_BYTES
from engine.kernels.experts import ExpertKernels
from engine.models.checkpoint import digest, tokenizer_digest
from engine.models.deepseek_v4.blueprint import Blueprint
from engine.models.deepseek_v4.drafter import V4Drafter
from engine.models.deepseek_v4.model import DeepseekV4
from engine.models.deepseek_v4.sources import RandomTensors, Shards, Source
from engine.models.deepseek_v4.spec import V4Spec, read_v4_spec
from engine.models.deepseek_v4.state import State
from engine.models.experts import expert_values
from engine.models.rope import rope_frequencies
from engine.models.spec import read_generation
from engine.runner.memory import context_limit, spare_memory
from hardware.platform import ResolvedConfig


def load_deepseek_v4(setup: ResolvedConfig, progress: Callable[[str], None]) -> DeepseekV4:
    config, folder = setup.config, Path(setup.config.folder)
    device, dtype = torch.device(setup.platform.device), getattr(torch, setup.dtype)
    kv_dtype = getattr(torch, setup.platform.fp8) if config.kv_cache_dtype == "fp8" else dtype
    spec, place = read_v4_spec(folder), setup.ranks.place
    eos_token_ids, sampling_defaults = read_generation(folder)
    ropes = spec.window_rope, spec.compress_rope
    window, compress = (rope_frequencies(rope, spec.qk_rope_head_dim)[0] for rope in ropes)
    context_limit(setup, spec.max_position_embeddings)

    progress("checking the weights")
    dummy, quantize = config.load_format == "dummy", config.quantization == "fp8"
    speculates = setup.speculative_tokens > 0
    source: Source
    if dummy:
        drafts = speculates and spec.num_nextn_predict_layers > 0
        source = RandomTensors(device, spec.n_routed_experts, drafts)
    else:
        source = Shards(folder, speculates)
    activation_bytes = _activation_bytes_per_token(spec, dtype, setup)
    weight_bytes = Blueprint(spec, place, source, dtype, torch.device("meta"), quantize).nbytes
    spare_memory(setup, weight_bytes, activation_bytes * setup.max_num_batched_tokens)

    blueprint = Blueprint(spec, place, source, dtype, device, quantize)
    blueprint.fill(progress)
    torch.cuda.empty_cache()  # of the tensors in passing, so that the pool can have their room
    state = State(spec, kv_dtype, source.drafts)
    settings = msgspec.to_builtins(spec)
    rope_digest = digest([settings.pop("window_rope"), settings.pop("compress_rope")])
    model = DeepseekV4(
        spec=spec,
        parameters=blueprint.parameters,
        state=state,
        common_ops=Kernels(setup),
        expert_ops=ExpertKernels(setup),
        ops=V4Kernels(setup),
        group=setup.ranks.tensor,
        window_frequencies=window.to(device),
        compress_frequencies=compress.to(device),
        kv_groups=state.kv_groups,
        vocab_size=spec.vocab_size,
        max_positions=spec.max_position_embeddings,
        eos_token_ids=eos_token_ids,
        sampling_defaults=sampling_defaults,
        fingerprint={
            "weights": digest([source.pieces.digest(setup.ranks), settings]),
            "tokenizer": tokenizer_digest(folder),
            "dtype": f"{dtype}, quantization {config.quantization}, KV {kv_dtype}",
            "rope": rope_digest,
        },
        weight_bytes=weight_bytes,
        activation_bytes_per_token=activation_bytes,
    )
    if head := blueprint.parameters.drafting_head:
        model.drafter = V4Drafter(model, head)
    return model


def _activation_bytes_per_token(spec: V4Spec, dtype: torch.dtype, setup: ResolvedConfig) -> int:
    """A layer's tensors, as if none were freed before its end."""
    place, hidden, width = setup.ranks.place, spec.hidden_size, spec.moe_intermediate_size
    attention = (
        2 * spec.num_attention_heads // place.tp * spec.head_dim + spec.o_groups * spec.o_lora_rank
    )
    indexer = spec.index_n_heads * spec.index_head_dim
    experts = hidden + width + expert_values(place, spec.num_experts_per_tok, hidden, width)
    residual = (spec.hc_mult + 2) * hidden
    words = 4 * (spec.head_dim + spec.index_head_dim) + spec.index_topk + spec.n_routed_experts
    scores = SCORES_BYTES // setup.max_num_batched_tokens
    return (attention + indexer + experts + residual) * dtype.itemsize + 4 * words + scores
