"""Every published config builds without weights and has its size, or is refused by name."""

import json
import re

import pytest
import torch
import transformers

from benchmarks.shapes import MLA_4_LAYERS, MODELS, gpt_oss_step_bytes, mla_step_bytes
from engine.models.loader import check_model
from engine.models.registry import read_config
from protocol.config import EngineConfig
from protocol.errors import ConfigError
from tests.engine.deepseek_v4.test_checkpoints import load
from tests.support.shared_data import published

# These are the bytes that a weight takes in memory, with its share of the scales.
BF16, FP8, INT4, MXFP4 = 2, 1 + 4 / 128, 1 / 2 + 2 / 32, 1 / 2 + 1 / 32
OTHERS = "is not supported; use LlamaForCausalLM, "
# A model that builds has the sizes of its routed experts' weights, and of its other projections'.
OUTCOMES = {
    "deepseek-ai--DeepSeek-R1": (FP8, FP8),
    "deepseek-ai--DeepSeek-V3.2": (FP8, FP8),
    "zai-org--GLM-5.2-FP8": (FP8, FP8),
    "zai-org--GLM-5.2": (BF16, BF16),
    "Qwen--Qwen3-235B-A22B-FP8": (FP8, FP8),
    "moonshotai--Kimi-K2.5": (INT4, BF16),
    "openai--gpt-oss-120b": (MXFP4 * 2944 / 2880, BF16),  # Its inputs are padded to whole blocks.
    "MiniMaxAI--MiniMax-M3": f"architecture MiniMaxM3ForCausalLM {OTHERS}",
    "Qwen--Qwen3.5-397B-A17B": f"architecture Qwen3_5MoeForConditionalGeneration {OTHERS}",
    "moonshotai--Kimi-K3": f"architecture KimiK3ForConditionalGeneration {OTHERS}",
    "nvidia--DeepSeek-V4-Flash-NVFP4": r"with NVFP4\) is not supported; only fp8 .* quark",
}


def bytes_by_transformers(raw, experts, projections):
    text = raw["text_config"] | {"model_type": "deepseek_v3"} if "text_config" in raw else raw
    config = transformers.AutoConfig.for_model(**text | {"quantization_config": None})
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    total = 0
    for name, weight in model.named_parameters():
        is_projection = re.search("_proj|indexer.w[qk]", name) and "kv_b_proj" not in name
        each = experts if ".experts." in name else projections if is_projection else BF16
        total += weight.numel() * (BF16 if name.endswith("bias") else each)
    return total


def test_no_config_is_left_out():
    files = published("model-configs").glob("*.json")
    assert {file.name.removesuffix("_config.json") for file in files} == set(OUTCOMES)


@pytest.mark.parametrize(("name", "outcome"), OUTCOMES.items(), ids=list(OUTCOMES))
def test_a_published_config_has_its_size_or_is_refused(tmp_path, name, outcome):
    text = published(f"model-configs/{name}_config.json").read_text()
    (tmp_path / "config.json").write_text(text)
    if isinstance(outcome, str):
        with pytest.raises(ConfigError, match=outcome):
            read_config(tmp_path)
        return
    check_model(EngineConfig(folder=str(tmp_path)))
    with pytest.raises(ConfigError, match="too little memory") as refusal:
        load(tmp_path, load_format="dummy", dtype="bfloat16", memory_bytes=1 << 30)
    needed = float(re.search(r"needs (\S+) GiB for weights", str(refusal.value))[1]) * 2**30
    assert needed == pytest.approx(bytes_by_transformers(json.loads(text), *outcome), rel=5e-4)

    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    with pytest.raises(ConfigError, match=r"hf_quant_config\.json names \(ModelOpt's NVFP4\)"):
        read_config(tmp_path)


@pytest.mark.parametrize(
    ("suite", "name"), [("v3", "deepseek-ai--DeepSeek-R1"), ("glm", "zai-org--GLM-5.2-FP8")]
)
def test_a_benchmarks_shape_has_the_published_widths_and_its_floor_their_bytes(suite, name):
    model, raw = (
        MODELS[suite],
        json.loads(published(f"model-configs/{name}_config.json").read_text()),
    )
    changed = {key for key in model if model[key] != raw.get(key)}
    assert changed <= {*MLA_4_LAYERS, "indexer_types", "index_skip_topk_offset"}
    # A huge batch without context reads every weight but the embedding's.
    embedding = BF16 * model["vocab_size"] * model["hidden_size"]
    expected = bytes_by_transformers(model, 1, 1) - embedding
    assert mla_step_bytes(model, 10**6, 0, False) == pytest.approx(expected, rel=2e-3)


def test_the_floor_of_gpt_oss_counts_its_weights_and_the_rows_that_each_layer_sees():
    model = MODELS["gpt-oss"]
    expected = bytes_by_transformers(model, MXFP4, BF16)
    embedding = BF16 * model["vocab_size"] * model["hidden_size"]
    weights = gpt_oss_step_bytes(model, 10**6, 0, False)
    assert weights == pytest.approx(expected - embedding, rel=2e-3)
    cached = gpt_oss_step_bytes(model, 1, 1000, False) - gpt_oss_step_bytes(model, 1, 0, False)
    assert cached == pytest.approx(6 * (1000 + 128) * 2 * 8 * 64 * BF16)
