"""Refuses parallel sizes that do not divide a model, from its config.json alone.

TP divides the embedding and the LM head by token, attention by head, and plain MLPs and the shared
expert by channel. With more ranks than KV heads, neighbours hold the same one. Routed experts are
spread whole over all TP x DP ranks. Every rank holds the norms and gates, and V4's low-rank query,
KV, compressors, indexer and hyper-connections.

A rank reads only its part of each tensor. DeepSeek-V4 has one KV head, so each TP rank holds the
whole cache: DP multiplies its room for tokens, and TP does not.

- TP must divide the attention heads and the MLP's channels.
- TP must divide the KV heads, or be a multiple of them; for DeepSeek-V4, the same with `o_groups`.
- With FP8 blocks, TP must leave each rank's inputs starting on a block of 128, or inside one block.
- With MXFP4 or INT4, TP must leave each rank a multiple of 32 inputs.
- TP x DP must divide the routed experts.
- DP must be 1 for a model without experts.

Other sizes are refused at start-up, with those that work. Weights quantized at load take their
scales from a rank's own part, so they round a little differently at each TP size.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path

from engine.model_loader.config import ModelConfig
from engine.model_loader.sharding import Shard
from engine.models.registry import read_config
from protocol.errors import ConfigError


def check_sizes(folder: Path, tp: int, dp: int, role: str = "") -> None:
    """Raise ConfigError with the sizes that would work. With a `role`, it names its flags."""
    _, config = read_config(folder)
    if not (fault := next(_faults(config, tp, dp), None)):
        return
    tp_name, dp_name = (f"--{role}-{name}" if role else name for name in ("tp", "dp"))
    tps = [n for n in range(1, config.num_attention_heads + 1) if not any(_faults(config, n, 1))]
    kept = tp if tp in tps else 1
    dps = [n for n in range(1, config.expert_count + 2) if not any(_faults(config, kept, n))]
    raise ConfigError(
        f"{tp_name} {tp} with {dp_name} {dp} does not fit this model: {fault}. "
        f"{tp_name} can be {_either(tps)}; with {tp_name} {kept}, {dp_name} can be {_either(dps)}"
    )


def _faults(config: ModelConfig, tp: int, dp: int) -> Iterator[str]:
    yield from _divides(tp, config.num_attention_heads, "attention heads")
    if tp % config.head_groups[0]:
        yield from _divides(tp, *config.head_groups)
    for ranks, width, what in config.split_channels(tp):
        yield from _divides(ranks, width, f"{what} channels")
        each = width // ranks
        shards = [Shard(width, rank * each, (rank + 1) * each, each) for rank in range(ranks)]
        for form in config.formats:
            if not all(shard.fits(form) for shard in shards):
                cut = f"the {form.codes} blocks of its {width} {what} channels"
                yield f"{ranks} ranks would cut {cut}"
    if config.expert_count:
        yield from _divides(tp * dp, config.expert_count, "experts")
    elif dp > 1:
        yield "it has no experts to spread, so run more workers instead"


def _divides(ranks: int, count: int, what: str) -> Iterator[str]:
    if count % ranks:
        yield f"{ranks} ranks do not divide its {count} {what}"


def _either(sizes: Iterable[int]) -> str:
    *others, last = map(str, sizes)
    return f"{', '.join(others)} or {last}" if others else f"only {last}"
