"""gpt-oss: attention with sinks, a window in every other layer, and experts with biases."""

from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor

from engine.kernels.experts.operands import ExpertWeights, GroupedWeight, Routing
from engine.kernels.operands import FP4_GROUP
from engine.layers.mlp import PROJ_NAMES
from engine.layers.moe import MoE, stack_experts
from engine.layers.quantization import GemmOptions, GroupedMethod
from engine.model_loader import WeightLoader, Writer, sources
from engine.model_loader.config import ModelConfig, Positive, RawConfig
from engine.model_loader.sharding import Shard, local_experts
from engine.models.decoder import Decoder, DecoderConfig, sliding_windows


class GptOssConfig(DecoderConfig, frozen=True, kw_only=True):
    """Adds the settings of the experts' SwiGLU, and their format."""

    sinks: ClassVar[bool] = True

    swiglu_alpha: Positive = 1.702
    swiglu_limit: Positive = 7.0
    quant_method: str | None  # Each tool stores the experts in another way.

    @property
    def mxfp4(self) -> bool:
        """Whether the experts are stored as published. All else is then floats."""
        return self.quant_method == "mxfp4"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mxfp4 and (self.hidden_size % FP4_GROUP or self.intermediate_size % FP4_GROUP):
            raise ValueError(f"mxfp4 needs widths that are multiples of {FP4_GROUP}")


class GptOss(Decoder):
    """Each token goes to its top experts, and a softmax over their logits gives their weights."""

    own_quant_method = "mxfp4"
    eos_tokens = ("<|return|>", "<|call|>")  # Its config.json names only the first.
    config_class = GptOssConfig
    config: GptOssConfig
    defaults: ClassVar = {
        "attention_bias": True,
        "head_dim": 64,
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32.0,
            "original_max_position_embeddings": 4096,
            "truncate": False,
        },
        "sliding_window": 128,
    }

    @staticmethod
    def features(raw: RawConfig) -> RawConfig:
        layers, bias = range(raw["num_hidden_layers"]), raw["attention_bias"]
        method = (raw.get("quantization_config") or {}).get("quant_method")
        if method == "fp8":
            raise ValueError(
                "gpt-oss is read as mxfp4, quark, compressed-tensors or floats, and not as fp8. "
                "Use --quantization fp8 on its floats"
            )
        alternating = [None if layer % 2 else raw["sliding_window"] for layer in layers]
        return {
            "windows": sliding_windows(raw) if raw.get("layer_types") else alternating,
            "qkv_bias": bias,
            "o_bias": bias,
            "quant_method": method,
            "moe": {
                "count": raw["num_local_experts"],
                "top_k": raw["num_experts_per_tok"],
                "width": raw["intermediate_size"],
                "renormalize": True,
                "layers": list(layers),
            },
        }

    @staticmethod
    def weight_name(stored_name: str, config: ModelConfig, with_drafter: bool) -> str | None:
        """Earlier versions of Quark put a linear layer inside the router."""
        name = stored_name.replace(".router.linear.", ".router.")
        return Decoder.weight_name(name, config, with_drafter)

    def build_mlp(self, loader: WeightLoader, prefix: str, index: int) -> MoE:
        config, moe, mlp = self.config, self.config.moe, f"{prefix}.mlp"
        assert moe is not None
        hidden, held = config.hidden_size, local_experts(loader.parallel, moe.count)
        if config.quant_method == "quark":  # Quark makes two linear layers of each expert.
            gate_up = stack_experts(loader, mlp, ["gate_up_proj"], 2 * moe.width, hidden, bias=True)
            down = stack_experts(loader, mlp, ["down_proj"], hidden, moe.width, bias=True)
            loader.after_load.append(lambda: _put_gates_first(gate_up))
        elif config.quantization_rules:  # llm-compressor makes three of each.
            gate_up = stack_experts(loader, mlp, PROJ_NAMES[:2], moe.width, hidden, bias=True)
            down = stack_experts(loader, mlp, PROJ_NAMES[2:], hidden, moe.width, bias=True)
        else:
            gate_up = self._stack(loader, f"{mlp}.experts.gate_up_proj", held, moe.width, hidden, 2)
            down = self._stack(loader, f"{mlp}.experts.down_proj", held, hidden, moe.width, 1)
        limit, alpha = config.swiglu_limit, config.swiglu_alpha
        experts = ExpertWeights(gate_up, down, limit, held, moe.count, alpha)
        routing = Routing(moe.top_k, "softmax", moe.renormalize)
        return MoE(
            loader, mlp, routing, moe.width, router="router", router_bias=True, experts=experts
        )

    def _stack(
        self, loader: WeightLoader, name: str, held: range, width: int, inputs: int, parts: int
    ) -> GroupedWeight:
        """Read tensors that hold all experts. In each, the rows of `parts` matrices alternate."""
        outputs, mxfp4 = parts * width, self.config.mxfp4
        bits = 4 if mxfp4 else 8 if loader.quantize else None
        weight = loader.kernels.grouped_weight((len(held), outputs, inputs), bits, loader.device)
        loader.weight_bytes += weight.nbytes
        bias = loader.zeros(len(held) * outputs)
        method = GroupedMethod(loader.kernels, GemmOptions(bias), weight)

        def by_expert(write: Callable[[int, Tensor], object]) -> Writer:
            def write_all(stack: Tensor) -> None:
                for group, rows in enumerate(stack):
                    rows = rows.to(loader.device)
                    write(group * outputs, torch.cat([rows[part::parts] for part in range(parts)]))

            return write_all

        experts = Shard(self.config.expert_count, held.start, held.stop, 1)
        write = by_expert(lambda first, values: bias[first : first + outputs].copy_(values))
        loader.expect(f"{name}_bias", sources.FLOATS, experts, outputs, write=write)
        if mxfp4:
            blocks = experts, outputs, inputs // FP4_GROUP
            write = by_expert(lambda first, codes: method.write(first, codes.flatten(1)))
            loader.expect(f"{name}_blocks", sources.FP4, *blocks, FP4_GROUP // 2, write=write)
            write = by_expert(method.write_scales)
            loader.expect(f"{name}_scales", sources.FP4_SCALES, *blocks, write=write)
        else:  # Floats are stored transposed.
            write = by_expert(method.write)
            loader.expect(
                name, sources.FLOATS, experts, inputs, outputs, write=lambda stack: write(stack.mT)
            )
        return weight


def _put_gates_first(weight: GroupedWeight) -> None:
    """Part each expert's gate and up rows, which were loaded in turns."""
    assert weight.bias is not None
    order = torch.arange(weight.outputs, device=weight.bias.device).view(-1, 2).T.flatten()
    stacks = [weight.bias.view(-1, weight.outputs)]
    if weight.scales is None:
        stacks.append(weight.values)
    else:
        stacks += [
            each.transpose(1, 2) for each in (weight.values.view(torch.uint8), weight.scales)
        ]
    for stack in stacks:
        for rows in stack:
            rows.copy_(rows[order])
    weight.suits_fp8_inputs = False  # That was worked out for the rows in their old order.
