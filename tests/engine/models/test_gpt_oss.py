"""What the tests of every variant in tests/support/tiny_models.py leave out for gpt-oss."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from benchmarks.shapes import MODELS
from engine.models.registry import read_config
from hardware.platform import GRAPH_KERNELS
from protocol.errors import ConfigError
from tests.engine.deepseek_v3.test_models import (
    assert_an_fp8_cache_crosses_sizes,
    assert_handed_off_cached_and_fetched,
    logits_on_triton,
)
from tests.engine.deepseek_v4.test_checkpoints import load, our_logits
from tests.engine.distributed.recorded_graphs import recorded_graphs
from tests.engine.distributed.test_graphs import load_with_graphs
from tests.engine.distributed.test_tokens import GREEDY, assert_answers
from tests.engine.models.test_loading import edit_config
from tests.engine.models.test_mixtral import assert_pair_equals_transformers
from tests.support.oracle import assert_greedy, oracle_logits, random_prompt
from tests.support.ranks import Group
from tests.support.shared_data import published
from tests.support.tiny_models import EOS, VOCAB_SIZE, save_tiny_model
from tests.worker.rig import Rig

MXFP4 = {"quantization_config": {"quant_method": "mxfp4"}}
SHAPES = {
    # As 2880 does, these widths end in part of a block of 128.
    "ragged": {"hidden_size": 192, "intermediate_size": 160},
    "odd": {"num_attention_heads": 15, "num_key_value_heads": 3, "head_dim": 12}
    | {"num_local_experts": 5, "num_experts_per_tok": 4, "swiglu_alpha": 1.2}
    | {"layer_types": ["full_attention", "sliding_attention", "sliding_attention"]}
    | {"attention_bias": False, "sliding_window": 7},
}


def save_mxfp4(folder, **overrides):
    """Gives the experts random codes and scales, under the published names."""
    save_tiny_model(folder, "gpt-oss", **overrides)
    tensors, draws = {}, torch.Generator().manual_seed(0)
    for path in sorted(folder.glob("model*.safetensors*")):
        if path.suffix == ".safetensors":
            tensors |= {name: tensor.clone() for name, tensor in load_file(path).items()}
        path.unlink()
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = experts, outputs, inputs // 32
        tensors[f"{name}_blocks"] = torch.randint(256, (*blocks, 16), generator=draws).byte()
        tensors[f"{name}_scales"] = torch.randint(120, 124, blocks, generator=draws).byte()
    for name in [name for name in tensors if name.endswith("sinks")]:
        tensors[name] = 10 * tensors[name] + 2  # These outweigh many keys.
    save_file(tensors, folder / "model.safetensors")
    edit_config(folder, **MXFP4)
    return str(folder)


@pytest.fixture(scope="module")
def mxfp4(tmp_path_factory):
    return {
        name: save_mxfp4(tmp_path_factory.mktemp(name), **shape) for name, shape in SHAPES.items()
    }


def assert_logits(folder, **settings):
    expected = oracle_logits(str(folder), prompt := random_prompt(90))
    torch.testing.assert_close(our_logits(folder, prompt, **settings), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("native", ["off", "on"])
@pytest.mark.parametrize("shape", SHAPES)
def test_mxfp4_equals_transformers_dequantized_load(mxfp4, shape, native):
    assert_logits(mxfp4[shape], kernels={"native_gemm": native})


@pytest.mark.parametrize("shape", SHAPES)
def test_a_conversation_is_handed_off_cached_and_fetched(mxfp4, shape):
    assert_handed_off_cached_and_fetched(mxfp4[shape])


def test_workers_of_different_sizes_pair_and_equal_transformers(mxfp4):
    assert_pair_equals_transformers(mxfp4["ragged"], (2, 1), (1, 2))


@pytest.mark.parametrize(("tp", "dp"), [(6, 1), (2, 3)])
def test_several_ranks_equal_transformers(mxfp4, tp, dp):
    batches = [[random_prompt(40), random_prompt(3)], [], [random_prompt(25)]][:dp]
    with Group(mxfp4["ragged"], tp, dp, max_num_batched_tokens=32) as group:
        assert_answers(mxfp4["ragged"], group, batches)


@pytest.mark.parametrize("setting", ["kv_cache_dtype", "quantization"])
def test_fp8_moves_the_logits_a_little(tiny_model, mxfp4, setting):
    for folder in tiny_model("gpt-oss"), mxfp4["ragged"]:
        exact = oracle_logits(folder, prompt := random_prompt(60))
        rounded = our_logits(folder, prompt, **{setting: "fp8"})
        assert 1e-3 < ((rounded - exact).norm(dim=1) / exact.norm(dim=1)).median() < 0.2


def test_an_fp8_cache_crosses_between_workers_of_different_sizes(tiny_model):
    assert_an_fp8_cache_crosses_sizes(tiny_model("gpt-oss"))


def test_triton_kernels_equal_transformers(interpreted, tmp_path):
    folder, prompt = save_mxfp4(tmp_path, num_hidden_layers=2, sliding_window=4), random_prompt(8)
    logits = interpreted(logits_on_triton, folder, prompt)
    torch.testing.assert_close(logits, oracle_logits(folder, prompt), atol=2e-4, rtol=0)


def answer_in_recorded_graphs(folder, prompt):
    settings = {"kernels": dict.fromkeys(GRAPH_KERNELS, "triton"), "max_model_len": 64}
    settings |= {"load": load_with_graphs, "max_num_seqs": 1}
    with recorded_graphs(), Group(folder, dp=2, **settings) as group:
        return group.generate([[prompt], []], GREEDY)[0][0]


@pytest.mark.slow
def test_recorded_graphs_equal_transformers(interpreted, tmp_path):
    folder = save_mxfp4(tmp_path, num_hidden_layers=2, sliding_window=4)
    prompt = random_prompt(5)
    assert_greedy(folder, prompt, interpreted(answer_in_recorded_graphs, folder, prompt))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", SHAPES)
def test_mxfp4_in_cuda_graphs_equals_transformers(mxfp4, shape):
    with Rig(mxfp4[shape], device="cuda", dtype="float32", max_num_seqs=4) as rig:
        assert rig.decode.status.kernels["graphs"] == "on"
        assert_greedy(mxfp4[shape], random_prompt(70), rig.ask(random_prompt(70), 20).tokens)


def test_a_silent_config_means_what_it_means_to_transformers(tmp_path):
    usual = {"head_dim": 64, "num_experts_per_tok": 4, "num_attention_heads": 8}
    save_tiny_model(tmp_path, "gpt-oss", num_key_value_heads=8, **usual)
    path = tmp_path / "config.json"
    silent = ("rope", "rms", "head", "num_key", "num_exp", "layer", "sli", "swi", "att", "max_pos")
    config = json.loads(path.read_text())
    path.write_text(json.dumps({key: config[key] for key in config if not key.startswith(silent)}))
    expected = oracle_logits(str(tmp_path), prompt := random_prompt(150))
    torch.testing.assert_close(our_logits(tmp_path, prompt), expected, atol=2e-4, rtol=0)


def test_a_call_ends_the_answer_even_if_no_config_says_so(tmp_path):
    save_tiny_model(tmp_path, "gpt-oss", vocab_size=VOCAB_SIZE + 3)
    tokenizer = Tokenizer.from_file(path := str(tmp_path / "tokenizer.json"))
    tokenizer.add_special_tokens(["<|return|>", "<|end|>", "<|call|>"])
    tokenizer.save(path)
    assert set(load(tmp_path).eos_token_ids) == {EOS, VOCAB_SIZE, VOCAB_SIZE + 2}


def test_dummy_weights_have_the_published_format(mxfp4):
    assert our_logits(mxfp4["ragged"], random_prompt(40), load_format="dummy").std() > 0.01
    model = load(mxfp4["ragged"], load_format="dummy")
    assert model.weight_bytes == load(mxfp4["ragged"]).weight_bytes


# These are the sizes of the checkpoints in GiB, from the model card.
@pytest.mark.parametrize(("layers", "experts", "gib"), [(36, 128, 60.8), (24, 32, 12.8)])
def test_the_published_config_has_its_size(tmp_path, layers, experts, gib):
    raw = json.loads(published("model-configs/openai--gpt-oss-120b_config.json").read_text())
    raw |= {"num_hidden_layers": layers, "layer_types": raw["layer_types"][:layers]}
    (tmp_path / "config.json").write_text(json.dumps(raw | {"num_local_experts": experts}))
    settings = {"load_format": "dummy", "dtype": "bfloat16", "kernels": {"linear": "torch"}}
    with pytest.raises(ConfigError, match="too little memory") as refusal:
        load(tmp_path, memory_bytes=1 << 30, **settings)
    needed = float(re.search(r"needs (\S+) GiB for weights", str(refusal.value))[1])
    assert gib < needed < gib * 2944 / 2880  # The experts' rows are padded to whole blocks.


def test_the_benchmarks_shape_is_the_published_one_with_fewer_layers(tmp_path):
    raw = json.loads(published("model-configs/openai--gpt-oss-120b_config.json").read_text())
    layers = MODELS["gpt-oss"]["num_hidden_layers"]
    raw |= {"num_hidden_layers": layers, "layer_types": raw["layer_types"][:layers]}
    configs = []
    for each in raw, MODELS["gpt-oss"]:
        Path(tmp_path, "config.json").write_text(json.dumps(each))
        configs.append(read_config(tmp_path))
    assert configs[0] == configs[1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (MXFP4 | {"hidden_size": 72}, "multiples of 32"),
        (MXFP4 | {"architectures": ["LlamaForCausalLM"]}, "mxfp4.* is not supported"),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}, "fp8"),
        ({"swiglu_limit": -1}, "swiglu_limit"),
    ],
)
def test_a_config_that_cannot_be_read_is_refused(tiny_model, tmp_path, change, message):
    raw = json.loads(Path(tiny_model("gpt-oss"), "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(raw | change))
    with pytest.raises(ConfigError, match=message):
        read_config(tmp_path)
