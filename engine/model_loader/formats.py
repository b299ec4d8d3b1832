"""The quantized formats that checkpoints may have, and how each tool's config names them.

A config decides whether a checkpoint is accepted, and what dummy weights look like. For real
weights, each tensor's header tells its own format.
"""

import fnmatch
import functools
import itertools
import re
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from engine.kernels.operands import FP4_GROUP, FP8_GROUP
from engine.model_files import is_present, read_json
from protocol.errors import ConfigError

SUPPORTED = (
    "only fp8 (by tensor, by channel or in blocks of [128, 128]), quark (FP8 or MXFP4) and "
    "compressed-tensors (FP8, MXFP4 or symmetric INT4) are"
)
# Older exporters of these formats leave config.json as it was, and describe them in a file.
_QUANTIZATION_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
# A config may also name layers by their class.
_CLASS_PATTERNS = {"Linear": "*", "Embedding": "re:(.*embed_tokens|embed)$"}
# Activations are scaled as they come, and the config has the shapes, so these are not read.
_UNREAD = re.compile(r"\.((input|output|prob_output|q|k|v|kv)_scale|weight_shape)$")


class Format(Struct, frozen=True):
    """A matrix's codes, and how many of its rows and columns share a scale. None means all."""

    codes: Literal["FP8", "MXFP4", "INT4"]
    rows: int | None
    columns: int | None

    @property
    def bits(self) -> int:
        return 8 if self.codes == "FP8" else 4

    def scales_shape(self, rows: int, columns: int) -> tuple[int, int]:
        return -(-rows // (self.rows or rows)), -(-columns // (self.columns or columns))


FP8_BLOCKS, MXFP4 = Format("FP8", FP8_GROUP, FP8_GROUP), Format("MXFP4", 1, FP4_GROUP)
FP8_CHANNELS, FP8_TENSORS = Format("FP8", 1, None), Format("FP8", None, None)
FORMATS = (
    *(FP8_BLOCKS, FP8_CHANNELS, FP8_TENSORS, MXFP4),
    *(Format("INT4", 1, columns) for columns in (32, 64, 128, None)),
)


class Rule(Struct, frozen=True):
    """The layers that match a pattern have this format, or with None, are not quantized.

    A pattern has a shell's wildcards, or is a regular expression after `re:`.
    """

    patterns: tuple[str, ...]
    format: Format | None


class _Unsupported(Exception):
    """Its text describes the format."""


def read_rules(folder: Path, raw: dict[str, Any], own_method: str | None) -> list[Rule]:
    """Return a checkpoint's rules, of which the first that matches counts. Refuse other formats.

    The model's own code reads its `own_method`, which has no rules.
    """
    config, text = folder / "config.json", raw.get("text_config") or {}
    described = raw.get("quantization_config") or raw.get("compression_config")
    described = described or text.get("quantization_config") or {}
    # NVIDIA's ModelOpt names its format apart from `quant_method`, which may go on saying fp8.
    algorithms = {config: described.get("quant_algo")}
    if is_present(path := folder / "hf_quant_config.json"):
        modelopt = read_json(path)
        algorithms[path] = (modelopt.get("quantization") or modelopt).get("quant_algo")
    for path, algorithm in algorithms.items():
        if algorithm and not (described and algorithm == "FP8_BLOCK_SCALES"):
            parts = described.get("moe_quant_algo")
            raise _refusal(path, f"ModelOpt's {algorithm}{f' with {parts}' if parts else ''}")
    if described:
        method = described.get("quant_method") or "unnamed"
        if method == own_method:
            return []
        if method not in _READERS:
            raise _refusal(config, method)
        try:
            return _READERS[method](described)
        except _Unsupported as what:
            raise _refusal(config, f"{method} with {what}") from None
    if isinstance(raw.get("quantization"), dict):
        raise _refusal(config, "mlx")
    for name, method in _QUANTIZATION_FILES.items():
        if is_present(folder / name):
            raise _refusal(folder / name, method)
    return []


def _refusal(path: Path, what: str) -> ConfigError:
    return ConfigError(
        f"the quantization that {path} names ({what}) is not supported; {SUPPORTED}. "
        "Use such a checkpoint, or an unquantized one with --quantization fp8"
    )


def _fp8_rules(described: dict[str, Any]) -> list[Rule]:
    if (block := described.get("weight_block_size")) not in (None, [FP8_GROUP] * 2):
        raise _Unsupported(f"blocks of {block}")
    if "e4m3" not in (codes := described.get("fmt") or "e4m3"):
        raise _Unsupported(f"weights in {codes}")
    return [Rule(("*",), FP8_BLOCKS if block else FP8_TENSORS)]


def _quark_rules(described: dict[str, Any]) -> list[Rule]:
    export = described.get("export") or {}
    if (stored := export.get("weight_format", "real_quantized")) != "real_quantized":
        raise _Unsupported(f"{stored} weights")
    algorithms = described.get("algo_config") or []
    for algorithm in [algorithms] if isinstance(algorithms, dict) else algorithms:
        # The other algorithms only change the stored weights.
        online = any(map(algorithm.get, ("online_r1_rotation", "r3", "r4")))
        if online or algorithm.get("name") == "svdquant":
            raise _Unsupported(f"{algorithm.get('name')} at run time")
    by_type = described.get("layer_type_quant_config") or {}
    by_name = (described.get("layer_quant_config") or {}).items()
    schemes = [
        *sorted(by_name, key=lambda named: "*" in named[0]),  # An exact name beats a wildcard.
        *((_CLASS_PATTERNS[kind], by_type[kind]) for kind in by_type if kind in _CLASS_PATTERNS),
        ("*", described["global_quant_config"]),
    ]
    runs = itertools.groupby(schemes, lambda named: _quark_format(named[1]))
    rules = [Rule(tuple(pattern for pattern, _ in run), form) for form, run in runs]
    return _with_float_vocabulary([Rule(tuple(described.get("exclude") or ()), None), *rules])


def _quark_format(scheme: dict[str, Any]) -> Format | None:
    if scheme.get("bias"):
        raise _Unsupported("quantized biases")
    match scheme.get("weight"):
        case None:
            return None
        case {"dtype": "fp8_e4m3", "qscheme": "per_tensor"}:
            return FP8_TENSORS
        case {"dtype": "fp8_e4m3", "qscheme": "per_channel", "ch_axis": 0}:
            return FP8_CHANNELS
        case {"dtype": "fp8_e4m3", "qscheme": "per_block", "block_size": [128, 128]}:
            return FP8_BLOCKS
        case {"dtype": "fp4", "group_size": 32, "scale_format": "e8m0", "ch_axis": 1 | -1}:
            return MXFP4
        case dict(weight):
            raise _Unsupported(_listed(weight, "dtype qscheme group_size block_size scale_format"))
    raise _Unsupported("weights that are quantized in several stages, such as NVFP4")


def _compressed_tensors_rules(described: dict[str, Any]) -> list[Rule]:
    if (described.get("transform_config") or {}).get("config_groups"):
        raise _Unsupported("a transform_config")
    if (sparse := (described.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise _Unsupported(sparse)
    rules = [Rule(tuple(described.get("ignore") or ()), None)]
    for group in (described.get("config_groups") or {}).values():
        form = _compressed_tensors_format(group.get("weights"))
        packing = group.get("format") or described.get("format")
        if form and form.codes == "INT4" and packing != "pack-quantized":
            raise _Unsupported(f"INT4 stored as {packing}")
        rules.append(Rule(tuple(_CLASS_PATTERNS.get(t, t) for t in group["targets"]), form))
    return _with_float_vocabulary(rules)


def _compressed_tensors_format(weights: dict[str, Any] | None) -> Format | None:
    if weights is None:
        return None
    if weights.get("symmetric", True) and weights.get("actorder") not in ("group", "dynamic", True):
        match weights.get("type"), weights.get("num_bits"), weights.get("strategy"):
            case "float", 8, "tensor":
                return FP8_TENSORS
            case "float", 8, "channel":
                return FP8_CHANNELS
            case "float", 8, "block" if weights.get("block_structure") == [FP8_GROUP] * 2:
                return FP8_BLOCKS
            case "float", 4, "group" if weights.get("group_size") == FP4_GROUP:
                return MXFP4
            case "int", 4, "channel":
                return Format("INT4", 1, None)
            case "int", 4, "group" if (form := Format("INT4", 1, weights["group_size"])) in FORMATS:
                return form
    keys = "type num_bits strategy group_size block_structure symmetric actorder"
    raise _Unsupported(_listed(weights, keys))


def _with_float_vocabulary(rules: list[Rule]) -> list[Rule]:
    """Return the rules, unless they quantize the embedding or the LM head.

    The first rule lists what is left out, and may have either under any of its names.
    """
    # A wider pattern may be meant for linear layers alone.
    naming_embedding = tuple(
        Rule(tuple(pattern for pattern in rule.patterns if "embed" in pattern), rule.format)
        for rule in rules
    )
    for what, names, applying in (
        ("embedding", ("model.embed_tokens", "embed", "model.embed"), naming_embedding),
        ("LM head", ("lm_head", "head", "model.head"), tuple(rules)),
    ):
        spellings = _prefixed(*names, *(f"{name}.weight" for name in names))
        excluded = any(map(_compiled(rules[0].patterns).match, spellings))
        if not excluded and any(format_by_rules(applying, name) for name in names):
            raise _Unsupported(f"a quantized {what}")
    return rules


def _listed(weights: dict[str, Any], keys: str) -> str:
    given = (f"{key} {weights[key]}" for key in keys.split() if weights.get(key) is not None)
    return f"weights of {', '.join(given)}"


_READERS = {
    "fp8": _fp8_rules,
    "quark": _quark_rules,
    "compressed-tensors": _compressed_tensors_rules,
}


def format_by_rules(rules: tuple[Rule, ...], layer: str) -> Format | None:
    names = _prefixed(layer)
    matching = (rule for rule in rules if any(map(_compiled(rule.patterns).match, names)))
    return next((rule.format for rule in matching), None)


def _prefixed(*layers: str) -> list[str]:
    """In a model that also has a vision tower, the config may put a prefix before our names."""
    return [prefix + layer for layer in layers for prefix in ("", "language_model.")]


@functools.cache
def _compiled(patterns: tuple[str, ...]) -> re.Pattern[str]:
    parts = (p[3:] if p.startswith("re:") else fnmatch.translate(p) for p in patterns)
    try:
        return re.compile("|".join(parts) or "$")
    except re.error as error:
        raise ConfigError(f"a pattern in quantization_config is malformed: {error}") from None


def common_name(name: str, scale_suffix: str) -> str | None:
    """Give a quantized layer's tensors the same names, whichever tool wrote them."""
    if _UNREAD.search(name):
        return None
    layer, _, part = name.rpartition(".")
    renamed = {"weight_packed": "weight", "weight_scale": scale_suffix}.get(part)
    return f"{layer}.{renamed}" if renamed else name
