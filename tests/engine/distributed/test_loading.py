"""What each rank reads and holds, and which numbers of ranks are refused."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from engine.model_loader import WeightLoader
from engine.model_loader.sources import DummyWeights
from engine.models.registry import read_config
from engine.models.sizes import check_sizes
from hardware.distributed.parallel_state import ParallelState
from hardware.platform import resolve
from protocol.config import EngineConfig, ParallelConfig
from protocol.errors import ConfigError
from tests.engine.deepseek_v4.official import SMALL, save_official
from tests.engine.deepseek_v4.published import FLASH, FP4, FP8, HEAD, PRO
from tests.engine.distributed.test_tokens import prompt_logprobs
from tests.engine.models.test_loading import edit_weights
from tests.support.oracle import random_prompt
from tests.support.ranks import Group

PROMPT = random_prompt(12)
ROWS = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "wq_b", "wo_a", "w1", "w3")
COLUMNS = ("o_proj", "down_proj", "wo_b", "w2")
TABLES = ("model.embed_tokens.weight", "lm_head.weight", "embed.weight", "head.weight")


def spoil_the_other_half(tensors, rank, experts):
    for name, tensor in tensors.items():
        parts = name.split(".")
        if "experts" in parts:
            if int(parts[parts.index("experts") + 1]) * 2 // experts != rank:
                tensor.fill_(torch.nan)
        elif name in TABLES:
            tensor.tensor_split([144])[1 - rank].fill_(torch.nan)  # of 259, padded to 288
        elif name.endswith("attn_sink") or (set(parts) & set(ROWS) and "indexer" not in parts):
            tensor.chunk(2)[1 - rank].fill_(torch.nan)
        elif set(parts) & set(COLUMNS):
            tensor.chunk(2, dim=1)[1 - rank].fill_(torch.nan)


@pytest.mark.parametrize("model", ["qwen3-moe", "deepseek-v4"])
def test_a_rank_reads_only_its_shard(tiny_model, tmp_path, model):
    """Each has a checkpoint with NaN for the other's half. Even hashing that would show."""
    if model == "qwen3-moe":
        folder, experts, config = tiny_model(model), 6, None
    else:
        (tmp_path / "whole").mkdir()
        config = SMALL | {"num_hidden_layers": 2, "num_attention_heads": 4}
        folder, experts = save_official(tmp_path / "whole", config), 8
    for rank in range(2):
        own = Path(shutil.copytree(folder, tmp_path / str(rank)))
        edit_weights(own, lambda tensors, rank=rank: spoil_the_other_half(tensors, rank, experts))

    with (
        Group(folder) as one,
        Group(folder, tp=2, each=lambda rank: {"folder": str(tmp_path / str(rank))}) as two,
    ):
        expected, logprobs = (prompt_logprobs(each, PROMPT) for each in (one, two))
    torch.testing.assert_close(logprobs, expected, atol=1e-4, rtol=0)
    [whole] = one.runners
    for runner in two.runners:
        assert runner.fingerprint == whole.fingerprint
        assert runner._model.weight_bytes < 0.56 * whole._model.weight_bytes


def test_a_change_in_one_ranks_shard_changes_every_ranks_fingerprint(tiny_model, tmp_path):
    changed = Path(shutil.copytree(tiny_model(), tmp_path / "model"))
    edit_weights(changed, lambda tensors: tensors["lm_head.weight"][-1, -1:].add_(1))
    with Group(tiny_model(), tp=4) as before, Group(changed, tp=4) as after:
        assert before.runners[0].fingerprint != after.runners[0].fingerprint


def test_ranks_that_read_different_checkpoints_are_refused(tiny_model, tmp_path):
    changed = Path(shutil.copytree(tiny_model(), tmp_path / "model"))
    edit_weights(changed, lambda tensors: tensors["model.norm.weight"].add_(1))
    with pytest.raises(ConfigError, match=r"different checkpoints: model\.norm\.weight differs"):
        Group(tiny_model(), tp=2, each=lambda rank: {"folder": str(changed)} if rank else {})


def test_ranks_that_would_compute_differently_are_refused(tiny_model):
    with pytest.raises(ConfigError, match="dtype is float32 on rank 0 and bfloat16 on rank 1"):
        settings = {"kernels": {"linear": "torch"}, "timeout_s": 10}
        Group(tiny_model(), 2, each=lambda rank: {"dtype": "bfloat16"} if rank else {}, **settings)


@pytest.mark.parametrize("model", ["qwen3-moe", "deepseek-v4"])
def test_dummy_weights_are_one_model_however_they_are_divided(tiny_model, tiny_v4, model):
    folder, seen = tiny_v4("sparse-only") if model == "deepseek-v4" else tiny_model(model), []
    for tp, dp in (1, 1), (2, 1), (1, 2):
        with Group(folder, tp, dp, load_format="dummy") as group:
            seen.append((group.runners[-1].fingerprint, prompt_logprobs(group, PROMPT)))
    for fingerprint, logprobs in seen[1:]:
        assert fingerprint == seen[0][0]
        torch.testing.assert_close(logprobs, seen[0][1], atol=1e-4, rtol=0)


def test_the_rank_with_least_memory_sizes_every_pool(tiny_model):
    def pools(*budgets):
        each = {"each": lambda rank: {"memory_bytes": budgets[rank]}, "kv_cache_tokens": None}
        with Group(tiny_model("qwen3-moe"), dp=2, **each) as group:
            return [runner.layout.pages for runner in group.runners]

    assert pools(64 << 20, 16 << 20) == pools(16 << 20, 16 << 20) < pools(32 << 20, 32 << 20)


def test_the_fault_of_one_rank_ends_the_start_of_all(tiny_model):
    with pytest.raises(ConfigError, match="too little memory"):
        Group(tiny_model(), tp=2, each=lambda rank: {"memory_bytes": 1000 if rank else None})


def with_config(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("config", [FLASH | FP8, FLASH | FP4, PRO | FP8, PRO | FP4])
@pytest.mark.parametrize(("tp", "dp"), [(8, 1), (1, 8), (2, 4), (8, 2)])
def test_flash_and_pro_fit_eight_and_sixteen_ranks(tmp_path, config, tp, dp):
    assert check_sizes(with_config(tmp_path, config), tp, dp) is None


@pytest.mark.parametrize(("tp", "dp", "gib"), [(8, 1, 19), (1, 8, 26)])
def test_one_of_eight_ranks_holds_its_share_of_flashs_145_gib(tmp_path, tp, dp, gib):
    model_class, config = read_config(with_config(tmp_path, FLASH | FP4 | HEAD))
    setup = resolve(EngineConfig(folder=str(tmp_path), device="cpu", dtype="bfloat16"))
    setup = replace(setup, ranks=ParallelState(ParallelConfig(tp=tp, dp=dp, rank=7)))
    source = DummyWeights(config, torch.bfloat16, torch.device("cpu"))
    model_class(loader := WeightLoader(setup, config, source, torch.device("meta")))
    assert round(loader.weight_bytes / 2**30) == gib


LLAMA = {
    "model_type": "llama",
    "vocab_size": 1000,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 2,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
}


@pytest.mark.parametrize(
    ("config", "tp", "dp", "message"),
    [
        (LLAMA, 5, 1, "its 24 attention heads. --decode-tp can be 1, 2, 4 or 8; "),
        (LLAMA, 3, 1, "3 ranks do not divide its 8 KV heads"),
        (LLAMA, 24, 1, "24 ranks do not divide its 8192 MLP channels"),
        (LLAMA, 2, 2, "no experts .* with --decode-tp 2, --decode-dp can be only 1$"),
        (LLAMA | FP8 | {"intermediate_size": 768}, 4, 1, "FP8 blocks .* can be 1, 2 or 24;"),
        (FLASH | FP4, 1, 6, "6 ranks do not divide its 256 experts.* 1, 2, 4, 8, .* or 256$"),
        (PRO | FP4, 16, 1, "FP8 blocks of its 3072 shared expert .* can be 1, 2, 4 or 8;"),
    ],
)
def test_sizes_that_do_not_divide_the_model_are_refused_with_those_that_do(
    tmp_path, config, tp, dp, message
):
    with pytest.raises(ConfigError, match=message):
        check_sizes(with_config(tmp_path, config), tp, dp, "decode")
