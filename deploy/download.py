"""Turns a model's name into a local folder, fetching no more than is needed."""

import contextlib
import json
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError
from huggingface_hub.utils import disable_progress_bars
from msgspec.structs import replace

from protocol.cluster import ClusterConfig
from protocol.errors import ConfigError

_SHARD_INDEX = "model.safetensors.index.json"
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "encoding/encoding_dsv4.py",  # read for its fixed texts, and never run
    _SHARD_INDEX,
]


def pin_model(config: ClusterConfig) -> tuple[ClusterConfig, Path]:
    """Fetches all but the weights, and names the model so that every node gets the same one."""
    config = replace(config, served_model_name=config.served_model_name or config.model)
    local = Path(config.model).expanduser()
    if local.is_dir():
        if config.revision:
            raise ConfigError(f"--revision is for models on the hub, and {local} is a folder")
        config = replace(config, model=str(local.resolve()))
    folder = fetch_small_files(config)
    if not (folder / "config.json").is_file():
        raise ConfigError(f"{config.model} is not a model: it has no config.json")
    return (config if local.is_dir() else replace(config, revision=folder.name)), folder


def fetch_small_files(config: ClusterConfig) -> Path:
    if Path(config.model).is_dir():
        return Path(config.model)
    if config.model.startswith(("/", ".", "~")) or Path(config.model).exists():
        raise ConfigError(f"the model {config.model} is not a folder")
    return _download(config, _SMALL_FILES)


def fetch_weights(config: ClusterConfig, folder: Path) -> None:
    if config.load_format == "dummy" or Path(config.model).is_dir():
        return
    index = folder / _SHARD_INDEX
    if index.exists():
        _download(config, sorted(set(json.loads(index.read_bytes())["weight_map"].values())))
    else:
        _download(config, ["model.safetensors"])


def downloaded_bytes(folder: Path) -> int:
    """Read from the hub's cache, so that it also counts what another worker is fetching."""
    total = 0
    for blob in (folder.parent.parent / "blobs").glob("*"):
        with contextlib.suppress(FileNotFoundError):  # a finished file is renamed
            total += blob.stat().st_blocks * 512
    return total


def _download(config: ClusterConfig, names: list[str]) -> Path:
    disable_progress_bars()
    name = f"{config.model} at {config.revision}" if config.revision else config.model
    try:
        return Path(snapshot_download(config.model, revision=config.revision, allow_patterns=names))
    except HFValidationError:
        raise ConfigError(f"{config.model} is neither a folder nor a model id") from None
    except GatedRepoError:
        raise ConfigError(
            f"{name} is gated: accept its terms on the hub, then run `hf auth login`"
        ) from None
    except Exception as error:  # the hub's client lets those of its HTTP libraries through
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ConfigError(
            f"the model {name} is not a folder, and could not be fetched from the hub: {reason}"
        ) from None
