import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from engine.layers.rotary import rope_frequencies
from engine.models.loader import load_model
from engine.models.registry import read_config
from hardware.platform import resolve
from protocol.config import EngineConfig
from protocol.errors import ConfigError
from tests.engine.driver import Driver, small_runner
from tests.support.oracle import oracle_logits, random_prompt
from tests.support.serving import ROOT
from tests.support.tiny_models import EOS, VOCAB_SIZE, save_tiny_model

UP = "model.layers.1.mlp.up_proj.weight"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, edit):
    """Also merges the shards into one file."""
    tensors = {}
    for shard in folder.glob("*.safetensors"):
        tensors |= {name: tensor.clone() for name, tensor in load_file(shard).items()}
    for path in list(folder.glob("model*")):
        path.unlink()
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.fixture
def folder(tiny_model, tmp_path):
    return Path(shutil.copytree(tiny_model(), tmp_path / "model"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel is not supported"),
        ({"architectures": None, "model_type": None}, "config.json lacks 'architectures'"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"num_key_value_heads": 3}, "does not divide"),
        ({"intermediate_size": 128}, r"gate_proj.weight .* \[96, 64\], .* \[128, 64\]"),
        ({"num_hidden_layers": 4}, "lacks the tensor model.layers.3"),
        ({"num_hidden_layers": 2}, "does not call for, such as model.layers.2"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "'dynamic' is not supported"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
    ],
)
def test_a_config_that_cannot_work_is_named(folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(ConfigError, match=message):
        small_runner(folder)


@pytest.mark.parametrize("pattern", ["config.json", "*-00002-*", "*.index.json"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"{ cut sho")])
def test_a_missing_or_broken_file_is_named(folder, pattern, damage):
    damage(next(folder.glob(pattern)))
    with pytest.raises(ConfigError, match=f"cannot read .*{folder}"):
        small_runner(folder)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"memory_bytes": 1000}, "too little memory.* for weights"),
        ({"memory_bytes": 1 << 26, "kv_cache_tokens": 1 << 20}, "KV cache of 1048576 tokens"),
        ({"max_model_len": 1025}, "the model has 1024 positions"),
        ({"max_model_len": 600, "kv_cache_tokens": 512}, "holds only 512 tokens"),
        ({"block_size": 0}, "block_size must be at least 1"),
    ],
)
def test_settings_that_cannot_work_are_named(tiny_model, settings, message):
    with pytest.raises(ConfigError, match=message):
        small_runner(tiny_model(), **settings)


def test_the_limit_is_what_both_the_model_and_the_pool_hold(tiny_model):
    assert small_runner(tiny_model(), kv_cache_tokens=512).info.max_model_len == 512
    assert small_runner(tiny_model(), kv_cache_tokens=4096).info.max_model_len == 1024
    assert small_runner(tiny_model("mistral"), kv_cache_tokens=128).info.max_model_len == 1024


@pytest.mark.parametrize(("budget", "least", "most"), [(64, 55, 63), (4096, 511, 512)])
def test_the_default_pool_fills_a_small_budget_but_not_a_large_one(tiny_model, budget, least, most):
    runner = small_runner(tiny_model(), kv_cache_tokens=None, memory_bytes=budget << 20)
    assert least << 20 < runner.pool.nbytes <= most << 20


def test_generation_defaults_reach_the_model_info(folder):
    assert small_runner(folder).info.eos_token_ids == (EOS,)
    settings = {"eos_token_id": [5, 9], "temperature": 0.6, "top_k": 20, "top_p": None}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    info = small_runner(folder).info
    assert info.eos_token_ids == (5, 9, EOS)  # The tokenizer names the last.
    assert info.sampling_defaults == {"temperature": 0.6, "top_k": 20}


def test_each_difference_changes_only_its_own_part_of_the_fingerprint(folder):
    prints = [small_runner(folder).fingerprint]

    def changed(**settings):
        prints.append(small_runner(folder, **settings).fingerprint)
        return [key for key in prints[-1] if prints[-1][key] != prints[-2][key]]

    edit_weights(folder, lambda tensors: None)
    assert changed() == []
    edit_weights(folder, lambda tensors: tensors[UP][40, 21].add_(1e-3))
    assert changed() == ["weights"]
    edit_config(folder, rope_parameters={"rope_theta": 5e5})
    assert changed() == ["rope"]
    (folder / "tokenizer.json").write_text("{}")
    assert changed() == ["tokenizer"]
    assert changed(kv_cache_dtype="fp8") == ["dtype"]
    assert changed(kv_cache_dtype="fp8", quantization="fp8") == ["dtype"]


def test_dummy_weights_need_only_a_config_and_are_the_same_in_every_worker(folder, tmp_path):
    shutil.copy(folder / "config.json", tmp_path)
    first, second = (small_runner(tmp_path, load_format="dummy") for _ in range(2))
    assert first.fingerprint == second.fingerprint != small_runner(folder).fingerprint
    logits = [Driver(runner).prompt_logits(0, [1, 2, 3]) for runner in (first, second)]
    assert torch.equal(*logits) and logits[0].std() > 0.01


def assert_equals_transformers(folder):
    prompt = random_prompt(30)
    logits = Driver(small_runner(folder)).prompt_logits(0, prompt)
    torch.testing.assert_close(logits, oracle_logits(str(folder), prompt), atol=1e-4, rtol=0)


def test_llama_with_biases_equals_transformers(tmp_path):
    assert_equals_transformers(save_tiny_model(tmp_path, attention_bias=True, mlp_bias=True))


@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        ("mistral", {"layer_types": ["full_attention", *["sliding_attention"] * 2]}),
        ("mistral", {"sliding_window": None, "head_dim": None}),
        ("mistral", {"attention_bias": True, "mlp_bias": True}),
        ("qwen2", {"attention_bias": True, "sliding_window": 8, "use_sliding_window": False}),
        ("llama", {"tie_word_embeddings": True}),  # though its stored head differs
    ],
)
def test_a_config_means_what_it_means_to_transformers(tiny_model, tmp_path, variant, changes):
    folder = Path(shutil.copytree(tiny_model(variant), tmp_path / "model"))
    edit_config(folder, **changes)
    assert_equals_transformers(folder)


@pytest.mark.parametrize("stored", [[HEAD], [HEAD, EMBEDDING]])
def test_a_tied_table_is_held_once_under_whichever_names_it_has(folder, stored):
    def tie(tensors):
        table = tensors.pop(EMBEDDING)
        tensors |= {name: table.clone() for name in stored}
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)

    def weight_bytes():
        config = EngineConfig(folder=str(folder), device="cpu", kernels={"linear": "torch"})
        return load_model(resolve(config), lambda stage: None).weight_bytes

    edit_config(folder, tie_word_embeddings=True)
    with_two_tables = weight_bytes()
    edit_weights(folder, tie)
    assert with_two_tables - weight_bytes() == VOCAB_SIZE * 64 * 4
    assert_equals_transformers(folder)


def test_one_file_wins_over_the_index_of_an_earlier_save(folder):
    index = folder / "model.safetensors.index.json"
    stale = index.read_bytes()
    edit_weights(folder, lambda tensors: None)
    index.write_bytes(stale)
    assert_equals_transformers(folder)


@pytest.mark.parametrize("content", ["{}", '{"weight_map": []}', '{"weight_map": {"a": 1}}'])
def test_an_index_without_shards_is_named(folder, content):
    (folder / "model.safetensors.index.json").write_text(content)
    with pytest.raises(ConfigError, match=r"index\.json does not map"):
        small_runner(folder)


@pytest.mark.parametrize(
    "scaling",
    [
        {"type": "linear", "factor": 2.0},
        {"type": "yarn", "factor": 4.0, "truncate": False, "beta_fast": 16},
        {"rope_type": "yarn", "factor": 8.0, "mscale": 1.0, "mscale_all_dim": 0.7},
        {"rope_type": "yarn", "factor": 8.0, "attention_factor": 1.3},
    ],
)
def test_rope_scaling_in_the_older_format_equals_transformers(folder, scaling):
    edit_config(folder, rope_parameters=None, rope_scaling=scaling, rope_theta=5e5, head_dim=128)
    config = transformers.AutoConfig.from_pretrained(folder)
    expected = transformers.ROPE_INIT_FUNCTIONS[config.rope_parameters["rope_type"]](config)
    torch.testing.assert_close(rope_frequencies(read_config(folder)[1].rope, 128), expected)


def test_a_worker_on_a_cpu_imports_neither_transformers_nor_triton(tiny_model):
    script = (
        "import sys; from tests.engine.driver import Driver, small_runner\n"
        f"Driver(small_runner({tiny_model()!r})).generate([[1, 2]], 2)\n"
        "print(sorted({'transformers', 'triton'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == "[]\n"
