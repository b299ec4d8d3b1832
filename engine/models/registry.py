"""Maps the architecture that config.json names to the class that implements it."""

from pathlib import Path

from engine.model_files import read_json
from engine.model_loader.config import ModelConfig
from engine.model_loader.formats import FP8_BLOCKS, Rule, read_rules
from engine.models import Model
from engine.models.deepseek_v3.model import DeepseekV3, DeepseekV32, GlmMoeDsa, KimiK25
from engine.models.deepseek_v4.model import DeepseekV4
from engine.models.gpt_oss import GptOss
from engine.models.llama import Llama, Mistral
from engine.models.mixtral import Mixtral
from engine.models.qwen import Qwen2, Qwen3, Qwen3Moe
from protocol.errors import ConfigError

MODELS: dict[str, type[Model]] = {
    "LlamaForCausalLM": Llama,
    "MistralForCausalLM": Mistral,
    "MixtralForCausalLM": Mixtral,
    "Qwen2ForCausalLM": Qwen2,
    "Qwen3ForCausalLM": Qwen3,
    "Qwen3MoeForCausalLM": Qwen3Moe,
    "DeepseekV3ForCausalLM": DeepseekV3,
    "DeepseekV32ForCausalLM": DeepseekV32,
    "KimiK25ForConditionalGeneration": KimiK25,
    "Kimi_K25ForConditionalGeneration": KimiK25,  # transformers saves it under this name.
    "DeepseekV4ForCausalLM": DeepseekV4,
    "GlmMoeDsaForCausalLM": GlmMoeDsa,
    "GptOssForCausalLM": GptOss,
}


def read_config(folder: Path) -> tuple[type[Model], ModelConfig]:
    """Return the class of the model in `folder`, and its validated config."""
    path = folder / "config.json"
    raw = read_json(path)
    try:
        if not (raw.get("architectures") or raw.get("model_type")):
            raise KeyError("architectures")
        kind = str(raw.get("model_type")).title().replace("_", "")
        name = (raw.get("architectures") or [f"{kind}ForCausalLM"])[0]
        if name not in MODELS:
            raise ConfigError(
                f"{path}: the architecture {name} is not supported; use {', '.join(MODELS)}"
            )
        rules = raw["quantization_rules"] = read_rules(folder, raw, MODELS[name].own_quant_method)
        in_blocks = rules == [Rule(("*",), FP8_BLOCKS)]
        raw["fp8_block"] = (FP8_BLOCKS.rows, FP8_BLOCKS.columns) if in_blocks else None
        return MODELS[name], MODELS[name].parse_config(raw)
    except KeyError as error:
        raise ConfigError(f"{path} lacks {error}") from error
    except (ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise ConfigError(f"{path} is not supported: {error}") from error
