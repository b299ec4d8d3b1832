"""Checkpoints whose tensors and configs the compressed-tensors library writes and reads back."""

import json
import re
import shutil
from pathlib import Path

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file

FP8, INT4 = {"type": "float", "num_bits": 8}, {"type": "int", "num_bits": 4}
GROUPS = {"strategy": "group", "group_size": 32}
# Each format has the library's name for its packing, and the settings of its weights.
SCHEMES = {
    "fp8-tensor": ("float-quantized", FP8 | {"strategy": "tensor"}),
    "fp8-channel": ("float-quantized", FP8 | {"strategy": "channel"}),
    "fp8-block": ("float-quantized", FP8 | {"strategy": "block", "block_structure": [128, 128]}),
    "mxfp4": (
        "mxfp4-pack-quantized",
        GROUPS | {"type": "float", "num_bits": 4, "scale_dtype": torch.uint8},
    ),
    "int4": ("pack-quantized", INT4 | GROUPS),
    "int4-128": ("pack-quantized", INT4 | GROUPS | {"group_size": 128}),
    "int4-channel": ("pack-quantized", INT4 | {"strategy": "channel"}),
}
# amd-quark 0.13 writes these settings, among others that say how the scales were found.
QUARK_WEIGHTS = {
    "fp8-tensor": {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "ch_axis": None},
    "fp8-channel": {"dtype": "fp8_e4m3", "qscheme": "per_channel", "ch_axis": 0},
    "fp8-block": {"dtype": "fp8_e4m3", "qscheme": "per_block", "block_size": [128, 128]},
    "mxfp4": {"dtype": "fp4", "qscheme": "per_group", "ch_axis": -1}
    | {"group_size": 32, "scale_format": "e8m0"},
}


def read_tensors(folder):
    files = Path(folder).glob("*.safetensors")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def save_copy(folder, target, tensors, **changes):
    shutil.copytree(folder, target, ignore=shutil.ignore_patterns("model*"))
    save_file(tensors, target / "model.safetensors")
    config = json.loads((target / "config.json").read_text())
    (target / "config.json").write_text(json.dumps(config | changes))
    return str(target)


def scheme_of(form, pattern=".*"):
    packing, weights = SCHEMES[form]
    weights = QuantizationArgs(**weights)
    return QuantizationScheme(targets=[f"re:{pattern}"], weights=weights, format=packing)


def compress(weight, form):
    """Gives a layer's stored tensors, and the floats that the library makes of them."""
    scheme = scheme_of(form)
    settings, (rows, columns) = scheme.weights, weight.shape
    block = settings.block_structure or (1, settings.group_size or columns)
    if settings.strategy == "tensor":
        largest = weight.abs().max()
    else:
        largest = torch.nn.functional.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0]
    scale, _ = calculate_qparams(-largest, largest, settings)
    scale = scale.bfloat16() if settings.type == "int" else scale
    compressor = BaseCompressor.get_value_from_registry(SCHEMES[form][0])
    stored = compressor.compress({"weight": weight, "weight_scale": scale}, scheme)
    wide = {"weight_scale": scale.float()} if settings.type == "int" else {}
    return stored, compressor.decompress(stored | wide, scheme)["weight"].float().view(
        rows, columns
    )


def as_quark(stored, form):
    """Quark packs alike, under other names. A scale for the inputs comes with `fp8-tensor`."""
    scale = stored["weight_scale"]
    tensors = {"weight": stored.get("weight", stored.get("weight_packed")), "weight_scale": scale}
    if form == "fp8-tensor":
        return tensors | {"weight_scale": scale.squeeze(), "input_scale": torch.tensor(0.01)}
    return tensors | {"weight_scale": scale[:, 0]} if form == "fp8-channel" else tensors


def described(tool, forms):
    if tool == "quark":
        schemes = {f"re:{pattern}": {"weight": QUARK_WEIGHTS[forms[pattern]]} for pattern in forms}
        rest = {"quant_method": "quark", "global_quant_config": {"weight": None}}
        return rest | {"layer_quant_config": schemes}
    if tool == "fp8":
        return {"quant_method": "fp8", "activation_scheme": "static"}
    groups = {pattern: scheme_of(form, pattern) for pattern, form in forms.items()}
    return QuantizationConfig(config_groups=groups).model_dump(mode="json")


def quantize(folder, parent, tool, forms):
    """Gives a quantized copy and its dequantized twin. `forms` has a format for each pattern."""
    packed, floats = {}, read_tensors(folder)
    for name, weight in list(floats.items()):
        layer = name.removesuffix(".weight")
        form = next((forms[pattern] for pattern in forms if re.match(pattern, layer)), None)
        if form is None or weight.dim() != 2 or layer == name:
            packed[name] = weight
            continue
        stored, floats[name] = compress(weight.float(), form)
        stored = stored if tool == "compressed-tensors" else as_quark(stored, form)
        packed |= {f"{layer}.{part}": tensor for part, tensor in stored.items()}
    config = described(tool, forms)
    return (
        save_copy(folder, parent / "packed", packed, quantization_config=config),
        save_copy(folder, parent / "floats", floats),
    )
