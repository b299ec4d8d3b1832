"""Divides a worker's memory budget between the model and the pool."""

import bisect

from engine.model_loader.limits import context_limit, gib, spare_memory
from engine.models import Model
from engine.runner.piecewise_graphs import MOST_TOKENS
from hardware.platform import ResolvedConfig
from protocol.errors import ConfigError
from protocol.layout import PoolLayout, layout_for_tokens

CPU_POOL_BYTES = 512 << 20
# Each logit needs the LM head's output, a float32 copy to edit, and the temporaries of editing it.
BYTES_PER_LOGIT = 14


def plan_pool(model: Model, setup: ResolvedConfig) -> tuple[PoolLayout, int]:
    """Return the pool's layout, and the longest sequence that the worker can take."""
    context = context_limit(setup.config.max_model_len, model.max_positions)
    # CUDA graphs keep their own activations. Those of prompts, and those of decodes with the tokens
    # of the DP peers, would outgrow the fixed allowance in GPU_RUNTIME_BYTES.
    in_graphs = setup.max_samples if setup.graphs and setup.ranks.data else 0
    in_graphs += min(MOST_TOKENS, setup.max_num_batched_tokens) if setup.graphs else 0
    drafted = setup.max_num_seqs * model.drafter.tokens_per_anchor if model.drafter else 0
    working_bytes = (  # A step needs activations, logits and page tables.
        (max(setup.max_num_batched_tokens, drafted) + in_graphs) * model.activation_bytes_per_token
        + setup.max_samples * model.vocab_size * BYTES_PER_LOGIT
        + setup.max_num_seqs * 4 * sum(kv_group.pages_for(context) for kv_group in model.kv_groups)
    )
    # Ranks must have the same pages, so the one with least room decides.
    spare = setup.ranks.least(spare_memory(setup, model.weight_bytes, working_bytes))

    def layout_for(tokens: int) -> PoolLayout:
        return layout_for_tokens(
            model.kv_groups, tokens, setup.max_num_seqs, setup.max_num_batched_tokens
        )

    tokens = setup.config.kv_cache_tokens
    if tokens is None:
        room = spare
        if setup.platform.gpu is None:
            room = min(spare, max(CPU_POOL_BYTES, layout_for(context).nbytes))
        fitting = bisect.bisect_right(range(1, 1 << 31), room, key=lambda n: layout_for(n).nbytes)
        tokens = max(1, fitting)
    layout = layout_for(tokens)
    if layout.nbytes > spare:
        raise ConfigError(
            f"too little memory on {setup.platform.name}: a KV cache of {tokens} tokens takes "
            f"{gib(layout.nbytes)}, but the model leaves {gib(spare)} of this worker's "
            f"{gib(setup.memory_bytes)}"
        )
    longest = min(context, layout.longest_sequence or context)
    if longest < (setup.config.max_model_len or 0):
        raise ConfigError(
            f"max_model_len is {context}, but the KV cache holds only {longest} tokens: "
            "lower it, or give the cache more room"
        )
    return layout, longest
