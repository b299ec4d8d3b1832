"""Refuses numbers of ranks that do not divide a model, from its config.json alone."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

from engine.models.deepseek_v4.spec import V4Spec, is_deepseek_v4, read_v4_spec
from engine.models.sharding import Share
from engine.models.spec import ModelSpec, read_spec
from protocol.errors import ConfigError


def check_sizes(folder: Path, tp: int, dp: int, role: str = "") -> None:
    """With a `role`, the refusal names its flags."""
    faults: Callable[[int, int], Iterator[str]]
    if is_deepseek_v4(folder):
        v4 = read_v4_spec(folder)
        faults, heads = partial(_v4_faults, v4), v4.num_attention_heads
        experts = v4.n_routed_experts
    else:
        spec = read_spec(folder)
        faults, heads = partial(_decoder_faults, spec), spec.num_attention_heads
        experts = spec.experts.count if spec.experts else 1
    if not (fault := next(faults(tp, dp), None)):
        return
    tp_name, dp_name = (f"--{role}-{name}" if role else name for name in ("tp", "dp"))
    tps = [size for size in range(1, heads + 1) if not any(faults(size, 1))]
    kept = tp if tp in tps else 1
    dps = [size for size in range(1, experts + 1) if not any(faults(kept, size))]
    raise ConfigError(
        f"{tp_name} {tp} with {dp_name} {dp} does not fit this model: {fault}. "
        f"{tp_name} can be {_either(tps)}; with {tp_name} {kept}, {dp_name} can be {_either(dps)}"
    )


def _decoder_faults(spec: ModelSpec, tp: int, dp: int) -> Iterator[str]:
    heads, experts, fp8 = spec.num_attention_heads, spec.experts, bool(spec.fp8_block)
    yield from _divides(tp, heads, "attention heads")
    yield from _divides_or_repeats(tp, spec.num_key_value_heads, "KV heads")
    yield from _splits(tp, heads * spec.head_dim, "attention", fp8)
    if not experts or len(experts.layers) < spec.num_hidden_layers:
        yield from _splits(tp, spec.intermediate_size, "MLP", fp8)
    if experts and experts.layers:
        yield from _divides(tp * dp, experts.count, "experts")
    elif dp > 1:
        yield "it has no experts to spread, so run more workers instead"


def _v4_faults(spec: V4Spec, tp: int, dp: int) -> Iterator[str]:
    heads, groups, fp8 = spec.num_attention_heads, spec.o_groups, bool(spec.fp8_block)
    yield from _divides(tp, heads, "attention heads")
    yield from _divides_or_repeats(tp, groups, "output groups")
    yield from _splits(max(1, tp // groups), heads * spec.head_dim // groups, "output group", fp8)
    yield from _splits(min(tp, groups), groups * spec.o_lora_rank, "attention output", fp8)
    yield from _splits(tp, spec.moe_intermediate_size, "shared expert", fp8)
    yield from _divides(tp * dp, spec.n_routed_experts, "experts")


def _divides(ranks: int, count: int, what: str) -> Iterator[str]:
    if count % ranks:
        yield f"{ranks} ranks do not divide its {count} {what}"


def _divides_or_repeats(ranks: int, count: int, what: str) -> Iterator[str]:
    if ranks % count:
        yield from _divides(ranks, count, what)


def _splits(ranks: int, width: int, what: str, fp8: bool) -> Iterator[str]:
    yield from _divides(ranks, width, f"{what} channels")
    each = width // ranks
    shares = (Share(rank * each, (rank + 1) * each, each) for rank in range(ranks))
    if fp8 and not all(share.fits_fp8_blocks for share in shares):
        yield f"{ranks} ranks would cut the FP8 blocks of its {width} {what} channels"


def _either(sizes: Iterable[int]) -> str:
    *others, last = map(str, sizes)
    return f"{', '.join(others)} or {last}" if others else f"only {last}"
