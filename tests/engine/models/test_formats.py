"""Each quantized format gives transformers' logits on the weights that it stands for."""

import contextlib
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from transformers.integrations.finegrained_fp8 import Fp8Quantize

from engine.models.loader import check_model
from engine.models.registry import read_config
from engine.models.sizes import check_sizes
from protocol.config import EngineConfig
from protocol.errors import ConfigError
from tests.engine.deepseek_v3.tiny import FAMILIES, SHAPE, random_model, save_tiny
from tests.engine.deepseek_v4.official import SMALL, save_official
from tests.engine.deepseek_v4.test_checkpoints import load, our_logits
from tests.engine.distributed.test_tokens import assert_answers
from tests.engine.models.quantized import (
    QUARK_WEIGHTS,
    SCHEMES,
    described,
    quantize,
    read_tensors,
    save_copy,
)
from tests.engine.models.test_loading import edit_weights
from tests.support.oracle import oracle_logits, random_prompt
from tests.support.ranks import Group
from tests.support.shared_data import published
from tests.support.tiny_models import save_byte_tokenizer, save_tiny_model
from tests.worker.rig import Rig

PROMPT = random_prompt(40)
CT, PROJECTIONS = "compressed-tensors", ".*_proj"
V4, R1 = "deepseek-v4/flash.config.json", "model-configs/deepseek-ai--DeepSeek-R1_config.json"
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
MLA = WIDE | {"q_lora_rank": 64, "kv_lora_rank": 64, "v_head_dim": 32, "moe_intermediate_size": 64}
MLA |= {"n_routed_experts": 4, "n_group": 1, "topk_group": 1}


@pytest.fixture(autouse=True)
def exact_activations(monkeypatch):
    """A dense FP8 layer also rounds its inputs, which would hide small faults of its weights."""
    monkeypatch.setattr(
        "engine.kernels.reference.quantize_groups", lambda x, *_: (x, x.new_ones(len(x), 1))
    )


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    """It has biases, experts in one layer, and a plain MLP in the other."""
    sizes = WIDE | {"moe_intermediate_size": 128, "num_experts": 4, "attention_bias": True}
    return save_tiny_model(tmp_path_factory.mktemp("decoder"), "qwen3-moe", **sizes)


def assert_equal_logits(packed, floats, **settings):
    check_model(EngineConfig(folder=str(packed)))
    actual, expected = our_logits(packed, PROMPT, **settings), oracle_logits(floats, PROMPT)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("tool", "form"),
    [*((CT, f) for f in SCHEMES), *(("quark", f) for f in QUARK_WEIGHTS), ("fp8", "fp8-tensor")],
)
def test_a_format_on_one_rank_and_on_four(decoder, tmp_path, tool, form):
    packed, floats = quantize(decoder, tmp_path, tool, {PROJECTIONS: form})
    assert_equal_logits(packed, floats)
    whole = load(packed)
    assert whole.weight_bytes < 0.45 * load(floats).weight_bytes
    assert load(packed, load_format="dummy").weight_bytes == whole.weight_bytes
    with Group(packed, 2, 2) as group:
        assert_answers(floats, group, [[PROMPT[:9]], []])
    assert group.runners[3].fingerprint == whole.fingerprint


@pytest.mark.parametrize(
    ("tool", "forms"),
    [
        ("quark", {".*self_attn.*_proj": "fp8-channel", PROJECTIONS: "mxfp4"}),
        ("quark", {".*q_a_proj": "fp8-tensor", ".*kv_a": "fp8-block", PROJECTIONS: "mxfp4"}),
        (CT, {PROJECTIONS: "int4"}),
    ],
)
def test_latent_attention_with_mixed_formats_in_both_layouts(tmp_path, tool, forms):
    packed, floats = quantize(save_tiny(tmp_path / "v3", "v3", **MLA), tmp_path, tool, forms)
    for layout in ("off", "on"):
        assert_equal_logits(packed, floats, kernels={"native_gemm": layout})


@pytest.mark.parametrize("family", ["qwen3-moe", "v3"])
@pytest.mark.parametrize("block", [(128, 128), None], ids=["blocks", "tensors"])
def test_fp8_that_transformers_writes_and_reads(tmp_path, family, block):
    sizes = WIDE | {"moe_intermediate_size": 128}
    if family == "v3":
        ranks = {"q_lora_rank": 128, "kv_lora_rank": 112, "qk_rope_head_dim": 16}
        folder = save_tiny(tmp_path / family, family, **MLA | sizes | ranks)
    else:
        folder = save_tiny_model(tmp_path / family, family, **sizes, num_experts=4, head_dim=64)
    config = transformers.FineGrainedFP8Config(weight_block_size=block)
    tensors = read_tensors(folder)
    matrices = {name: tensors[name] for name in tensors if "_proj" in name}
    tensors |= Fp8Quantize(SimpleNamespace(quantization_config=config)).convert(matrices)
    assert sum(name.endswith("weight_scale_inv") for name in tensors) >= 15
    packed = save_copy(folder, tmp_path / "fp8", tensors, quantization_config=config.to_dict())
    assert_equal_logits(packed, packed)


def test_quarks_deepseek_v4_whose_shared_expert_is_fp4_and_divided(tmp_path):
    (tmp_path / "v4").mkdir()
    folder = save_official(tmp_path / "v4", SMALL | {"num_hidden_layers": 2})
    forms = {r".*\.w[123]$": "mxfp4", r".*\.(wq_[ab]|wo_[ab]|attn.wkv)$": "fp8-block"}
    packed, floats = quantize(folder, tmp_path, "quark", forms)
    assert_equal_logits(packed, floats)
    with Group(packed, 2) as group:
        assert_answers(floats, group, [[PROMPT[:9]]])


def linear_experts(tool, stacked):
    """Yield each linear layer that a tool makes of gpt-oss's experts, with views of its tensors."""
    for name in [name for name in stacked if name.endswith("_proj")]:
        experts, whole = name.rsplit(".", 1)
        parts = ["gate_proj", "up_proj"] if (tool, whole) == (CT, "gate_up_proj") else [whole]
        for index, (weight, bias) in enumerate(
            zip(stacked[name], stacked[f"{name}_bias"], strict=True)
        ):
            for first, part in enumerate(parts):
                rows = slice(first, None, len(parts))  # The rows of gate and up alternate.
                yield f"{experts}.{index}.{part}", weight.T[rows], bias[rows]


@pytest.mark.parametrize(
    ("tool", "forms"),
    [
        ("quark", {".*self_attn": "fp8-tensor", PROJECTIONS: "mxfp4"}),
        ("quark", {PROJECTIONS: "fp8-channel"}),
        ("quark", {".*self_attn": "mxfp4"}),
        (CT, {".*self_attn": "fp8-channel", PROJECTIONS: "int4"}),
        (CT, {PROJECTIONS: "fp8-tensor"}),
    ],
)
def test_gpt_oss_with_linear_experts(tmp_path, tool, forms):
    sizes = {"hidden_size": 192, "intermediate_size": 160, "num_hidden_layers": 2}
    folder = save_tiny_model(tmp_path / "gpt-oss", "gpt-oss", **sizes, head_dim=32)
    stacked = read_tensors(folder)
    router = "0.mlp.router.linear." if tool == "quark" else "0.mlp.router."
    tensors = {
        name.replace("0.mlp.router.", router): tensor
        for name, tensor in stacked.items()
        if ".experts." not in name
    }
    for name, weight, bias in linear_experts(tool, stacked):
        tensors |= {f"{name}.weight": weight.contiguous(), f"{name}.bias": bias.clone()}
    linear = save_copy(folder, tmp_path / "linear", tensors)
    packed, floats = quantize(linear, tmp_path, tool, forms)
    rounded = read_tensors(floats)
    for name, weight, _ in linear_experts(tool, stacked):
        weight.copy_(rounded[f"{name}.weight"])
    stacked = {name: rounded.get(name, tensor) for name, tensor in stacked.items()}
    floats = save_copy(folder, tmp_path / "stacked", stacked)
    for layout in ("off", "on"):
        assert_equal_logits(packed, floats, kernels={"native_gemm": layout})
    assert load(packed, load_format="dummy").weight_bytes == load(packed).weight_bytes
    with Group(packed, 2) as group:
        assert_answers(floats, group, [[PROMPT[:9]]])


def test_the_text_model_of_kimi_k25_with_int4_experts_across_the_pair(tmp_path):
    text = random_model("kimi", **MLA)
    vision = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16}
    config = transformers.Kimi_K25Config(
        text_config=SHAPE | FAMILIES["kimi"][1] | MLA,
        vision_config=vision | {"num_attention_heads": 2},
        projection_hidden_size=16,
        tie_word_embeddings=False,
    )
    model = transformers.Kimi_K25ForConditionalGeneration(config)
    model.model.language_model, model.lm_head = text.model, text.lm_head
    model.save_pretrained(tmp_path / "kimi")
    save_byte_tokenizer(tmp_path / "kimi")
    packed, floats = quantize(tmp_path / "kimi", tmp_path, CT, {r".*\.experts\.": "int4"})
    raw = json.loads(Path(packed, "config.json").read_text())
    tensors = read_tensors(packed)
    packed = save_copy(  # Unlike transformers, its makers use these names and this config.
        packed,
        tmp_path / "published",
        {name.replace("model.blocks.", "model.layers."): tensors[name] for name in tensors},
        architectures=["KimiK25ForConditionalGeneration"],
        text_config=raw["text_config"] | {"quantization_config": raw["quantization_config"]},
        quantization_config=None,
    )
    oracle = transformers.Kimi_K25ForConditionalGeneration.from_pretrained(floats)
    with Rig(packed) as rig, torch.inference_mode():
        answer = rig.ask(PROMPT, 4).tokens
        assert rig.decode.status.kv_bytes_received > 0
        expected = oracle(torch.tensor([PROMPT + answer]), use_cache=False).logits[0]
    assert answer == expected[len(PROMPT) - 1 : -1].argmax(dim=1).tolist()
    for folder in (packed, floats):
        torch.testing.assert_close(our_logits(folder, PROMPT), expected[:40], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("form", "part", "tensor", "message"),
    [
        ("fp8-channel", "weight_scale", torch.ones(1, 256), r"is F32 \[1, 256\], but must"),
        ("int4", "weight_scale", torch.ones(256, 16), r"is F32 \[256, 16\], but must"),
        ("int4", "weight_zero_point", torch.ones(256, 8), "does not call for"),
        ("int4", "weight_packed", torch.ones(256, 128, dtype=torch.uint8), "is U8 .* must be I32"),
    ],
)
def test_a_tensor_of_another_format_is_named(decoder, tmp_path, form, part, tensor, message):
    packed, _ = quantize(decoder, tmp_path, CT, {PROJECTIONS: form})
    name = f"model.layers.1.mlp.up_proj.{part}"
    edit_weights(Path(packed), lambda tensors: tensors.update({name: tensor}))
    with pytest.raises(ConfigError, match=message) as refusal:
        load(packed)
    assert name in str(refusal.value)


FP4, FP8 = ({"weight": QUARK_WEIGHTS[form]} for form in ("mxfp4", "fp8-channel"))


def quark(weight=QUARK_WEIGHTS["mxfp4"], **changes):
    config = {"quant_method": "quark", "global_quant_config": {"weight": weight}}
    return config | {"exclude": ["lm_head"]} | changes


def targeting(*targets, ignore=()):
    config = described(CT, {".*": "int4"}) | {"ignore": list(ignore)}
    config["config_groups"][".*"]["targets"] = list(targets)
    return config


def int4(**changes):
    config = targeting("Linear", ignore=["lm_head"])
    config["config_groups"][".*"]["weights"] |= changes
    return config


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "fp8", "weight_block_size": [32, 32]}, r"blocks of \[32, 32\]"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        (quark({"dtype": "int4", "qscheme": "per_group"}), "dtype int4, qscheme per_group"),
        (quark([{"dtype": "fp4"}, {"dtype": "fp8_e4m3"}]), "several stages"),
        (quark(layer_quant_config={"*attn*": {"weight": {"dtype": "fp6_e2m3"}}}), "fp6_e2m3"),
        (quark(export={"weight_format": "fake_quantized"}), "fake_quantized"),
        (quark(algo_config=[{"name": "rotation", "r4": True}]), "rotation at run time"),
        (int4(symmetric=False), "symmetric False"),
        (int4(actorder="group"), "actorder group"),
        (int4(group_size=16), "group_size 16"),
        (int4(num_bits=8), "num_bits 8"),
        (int4() | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (targeting("Linear"), "a quantized LM head"),
        (targeting("Linear", "Embedding", ignore=["lm_head"]), "a quantized embedding"),
        (targeting("lm_head"), "a quantized LM head"),
        (targeting("re:.*embed_tokens"), "a quantized embedding"),
        (quark(exclude=[]), "a quantized LM head"),
        (quark(None, exclude=[], layer_quant_config={"*lm_head": FP4}), "a quantized LM head"),
        (quark(layer_type_quant_config={"Embedding": FP4}), "a quantized embedding"),
        (quark(layer_quant_config={"*embed_tokens": FP4}), "a quantized embedding"),
    ],
)
def test_another_format_is_refused_from_the_config(decoder, tmp_path, config, named):
    folder = save_copy(decoder, tmp_path / "model", {}, quantization_config=config)
    with pytest.raises(ConfigError, match=f"{named}.* is not supported; only fp8 .* quark"):
        read_config(Path(folder))


@pytest.mark.parametrize(
    "config",
    [
        quark(layer_quant_config={"model.*": FP8}),
        quark(
            layer_quant_config={"*k_proj": FP8}
            | {f"model.layers.{layer}.self_attn.k_proj": FP4 for layer in range(2)}
        ),
        quark(exclude=["language_model.lm_head"]),
        quark(layer_type_quant_config={"Conv2d": {"weight": {"dtype": "int8"}}}),
        quark(layer_quant_config={"*self_attn*": FP8, "*down_proj": FP8}),
        targeting("re:.*_proj"),
    ],
)
def test_a_usable_config_is_not_refused(decoder, tmp_path, config):
    folder = save_copy(decoder, tmp_path / "model", {}, quantization_config=config)
    check_model(EngineConfig(folder=folder))
    assert load(folder, load_format="dummy").weight_bytes < 0.5 * load(decoder).weight_bytes


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (quark(layer_quant_config={"*k_proj": FP8}), "q_proj in MXFP4 and .*k_proj in FP8"),
        (quark(exclude=["lm_head", "*experts.2.*"]), r"and .*experts\.2\.gate_proj in floats"),
        (targeting("re:.*up_proj"), "up_proj in INT4 and .*gate_proj in floats"),
    ],
)
def test_mixed_codes_in_a_gemm_are_refused_without_weights(decoder, tmp_path, config, named):
    folder = save_copy(decoder, tmp_path / "model", {}, quantization_config=config)
    with pytest.raises(ConfigError, match=f"{named} is not supported, since they share a GEMM"):
        check_model(EngineConfig(folder=folder))


@pytest.mark.parametrize(
    ("name", "exclude", "drafts", "named"),
    [
        (V4, ["*attn*", "embed", "head", "*ffn.gate*", "hc_*", "mtp.*"], 1, None),
        (V4, ["model.head.weight"], 1, None),
        (V4, ["head", "*weights_proj"], None, "weights_proj in floats"),
        (V4, ["head", "mtp.0.attn.wkv"], 1, r"mtp\.0\.attn\.wkv in floats"),
        (R1, ["lm_head", "*.61.self_attn.q_a_proj"], None, None),
        (R1, ["lm_head", "*.61.self_attn.q_a_proj"], 1, "q_a_proj in floats"),
    ],
)
def test_compressors_and_drafters_are_checked_without_weights(
    tmp_path, name, exclude, drafts, named
):
    raw = json.loads(published(name).read_text()) | {"quantization_config": quark(exclude=exclude)}
    (tmp_path / "config.json").write_text(json.dumps(raw))
    with pytest.raises(ConfigError, match=named) if named else contextlib.nullcontext():
        check_model(EngineConfig(folder=str(tmp_path), speculative_tokens=drafts))


def test_floats_beside_fp8_are_accepted_if_they_will_be_quantized(decoder, tmp_path):
    packed, _ = quantize(decoder, tmp_path, "quark", {".*q_proj": "fp8-channel"})
    with pytest.raises(ConfigError, match="k_proj in floats"):
        check_model(EngineConfig(folder=packed))
    check_model(EngineConfig(folder=packed, quantization="fp8"))


def test_ranks_that_would_cut_a_run_of_32_codes_are_refused(decoder, tmp_path):
    changes = {"quantization_config": quark(), "intermediate_size": 96}
    folder = save_copy(decoder, tmp_path / "model", {}, **changes)
    with pytest.raises(ConfigError, match="cut the MXFP4 blocks of its 96 MLP channels"):
        check_sizes(Path(folder), 2, 1)
