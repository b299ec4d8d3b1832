import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine.models.loader import load_model
from hardware.platform import resolve
from protocol.config import EngineConfig
from tests.engine.driver import Driver, small_runner
from tests.support.oracle import oracle_logits, random_prompt
from tests.support.tiny_models import save_tiny_model


@pytest.mark.parametrize(
    "settings",
    [
        {"norm_topk_prob": False, "mlp_only_layers": []},
        {"decoder_sparse_step": 2, "num_hidden_layers": 4},
        {"use_sliding_window": True, "sliding_window": 9},
    ],
)
def test_logits_equal_transformers(tmp_path, settings):
    folder, prompt = save_tiny_model(tmp_path, "qwen3-moe", **settings), random_prompt(40)
    logits = Driver(small_runner(folder)).prompt_logits(0, prompt)
    torch.testing.assert_close(logits, oracle_logits(folder, prompt), atol=1e-4, rtol=0)


def test_block_scaled_experts_stay_fp8_and_keep_their_values(tmp_path):
    folder = save_tiny_model(tmp_path, "qwen3-moe", hidden_size=160, moe_intermediate_size=136)
    dequantized = {}
    for shard in Path(folder).glob("*.safetensors"):
        tensors = {name: tensor.clone() for name, tensor in load_file(shard).items()}
        for name in [name for name in tensors if ".experts." in name]:
            values, scales = (tensors[name] * 99).to(torch.float8_e4m3fn), torch.rand(2, 2)
            tensors |= {name: values, f"{name}_scale_inv": scales}
            spread = torch.kron(scales, torch.ones(128, 128))[: len(values), : values.shape[1]]
            dequantized[name] = values.float() * spread
        save_file(tensors, shard)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    config["num_experts"] = config.pop("num_local_experts", 6)  # as Qwen publishes it
    (tmp_path / "config.json").write_text(json.dumps(config))

    model = load_model(resolve(EngineConfig(folder=folder, device="cpu")), lambda stage: None)
    experts, prefix = model.layers[2].mlp.experts, "model.layers.2.mlp.experts.4"
    gate, up, down = (dequantized[f"{prefix}.{x}_proj.weight"] for x in ("gate", "up", "down"))
    assert experts.down.bits == 8
    assert torch.equal(experts.gate_up.read(4), torch.cat([gate, up]))
    assert torch.equal(experts.down.read(4), down)
