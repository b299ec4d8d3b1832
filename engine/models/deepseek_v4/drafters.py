"""Tells which drafter a DeepSeek-V4 checkpoint has. DeepSeek stores either kind under `mtp.*`."""

from typing import NamedTuple

from engine.model_loader import WeightLoader
from engine.models.deepseek_v4.config import V4Config
from protocol.config import SpeculativeMethod
from protocol.errors import ConfigError


class DrafterShape(NamedTuple):
    """A drafter's kind, and its number of layers."""

    method: SpeculativeMethod
    layers: int


def find_drafter(loader: WeightLoader, config: V4Config) -> DrafterShape | None:
    """Return the drafter to build. `weight_name` hides its tensors unless one is wanted."""
    setup, names = loader.setup, loader.source.names
    if setup.config.load_format == "dummy":
        if not (setup.wants_drafter and config.num_nextn_predict_layers):
            return None
        is_dspark, layers = config.dspark_block_size > 0, config.drafter_layers
    else:
        stages = sorted({name.split(".")[1] for name in names if name.startswith("mtp.")})
        if not stages:
            return None
        is_dspark, layers = "mtp.0.main_proj.weight" in names, len(stages)
        if not (is_dspark or "mtp.0.e_proj.weight" in names):
            raise ConfigError(
                f"the drafter in {setup.config.folder} has neither DSpark's mtp.0.main_proj nor "
                "MTP's mtp.0.e_proj. Use --speculative-method ngram"
            )
    if not is_dspark:
        return DrafterShape("mtp", 1)
    _check_dspark(loader, config, layers)
    return DrafterShape("dspark", layers)


def _check_dspark(loader: WeightLoader, config: V4Config, layers: int) -> None:
    folder, targets = loader.setup.config.folder, list(config.dspark_target_layer_ids)
    usable = {
        "dspark_block_size": config.dspark_block_size > 0,
        "dspark_markov_rank": config.dspark_markov_rank > 0,
        "dspark_noise_token_id": 0 <= config.dspark_noise_token_id < config.vocab_size,
        "dspark_target_layer_ids": targets
        and targets == [index for index in range(config.num_hidden_layers) if index in targets],
        "compress_ratios": layers > 0,
    }
    for key, fits in usable.items():
        if not fits:
            raise ConfigError(
                f"the checkpoint in {folder} has a DSpark drafter, but {key} in its config.json "
                "is missing or does not fit the model"
            )
    if (asked := loader.setup.speculative_tokens) > config.dspark_block_size:
        raise ConfigError(
            f"--speculative-tokens {asked} is too many for the checkpoint in {folder}: its DSpark "
            f"drafter makes at most {config.dspark_block_size}"
        )
