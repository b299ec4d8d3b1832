"""Turns a model's name into a local folder, fetching no more than is needed."""

import contextlib
import json
import os
from pathlib import Path

import msgspec
from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError
from huggingface_hub.utils import disable_progress_bars
from msgspec.structs import replace

from protocol.cluster import ClusterConfig
from protocol.errors import ConfigError

_SINGLE_FILE = "model.safetensors"
_SHARD_INDEX = "model.safetensors.index.json"
_SETTINGS_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
]
_SMALL_FILES = [
    *_SETTINGS_FILES,
    "tokenizer.json",
    "chat_template.jinja",
    "encoding/encoding_dsv4.py",  # The router reads its fixed texts, and never runs it.
    _SHARD_INDEX,
]


class _ShardIndex(msgspec.Struct):
    """The part of a checkpoint's index that says which file holds each tensor."""

    weight_map: dict[str, str]


def pin_model(config: ClusterConfig) -> tuple[ClusterConfig, Path]:
    """Fetch all but the weights, and pin the path or revision so that all nodes get one model."""
    config = replace(config, served_model_name=config.served_model_name or config.model)
    if config.tuned_tiles:  # Workers do not start in this process's working folder.
        config = replace(
            config, tuned_tiles=os.path.abspath(os.path.expanduser(config.tuned_tiles))
        )
    local = Path(os.path.expanduser(config.model))
    # pathlib would raise if the name is too long or the folder is unreadable.
    is_local = os.path.isdir(local)
    if is_local:
        if config.revision:
            raise ConfigError(f"--revision is for models on the hub, and {local} is a folder")
        config = replace(config, model=str(local.resolve()))
    folder = fetch_small_files(config)
    if not (folder / "config.json").is_file():
        raise ConfigError(f"{config.model} is not a model: it has no config.json")
    for name in _SETTINGS_FILES:
        if (folder / name).exists():
            _check_json_object(folder / name)
    return (config if is_local else replace(config, revision=folder.name)), folder


def _check_json_object(path: Path) -> None:
    """Refuse a broken file now, or the router and the workers would race to report it."""
    try:
        if not isinstance(json.loads(path.read_bytes()), dict):
            raise ConfigError(f"{path} must hold a JSON object")
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from None


def fetch_small_files(config: ClusterConfig) -> Path:
    if os.path.isdir(config.model):
        return Path(config.model)
    if config.model.startswith(("/", ".", "~")) or os.path.exists(config.model):
        raise ConfigError(f"the model {config.model} is not a folder")
    return _download(config, _SMALL_FILES)


def fetch_weights(config: ClusterConfig, folder: Path) -> None:
    if config.load_format == "dummy" or os.path.isdir(config.model):
        return
    # The loader prefers this file, so an index beside it is stale.
    _download(config, [_SINGLE_FILE])
    index = folder / _SHARD_INDEX
    if (folder / _SINGLE_FILE).exists() or not index.exists():
        return
    try:
        shards = msgspec.json.decode(index.read_bytes(), type=_ShardIndex).weight_map.values()
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ConfigError(f"{index} does not map tensors to files: {error}") from None
    _download(config, sorted(set(shards)))


def downloaded_bytes(folder: Path) -> int:
    """Measure the hub's cache, so that what another worker is fetching counts too."""
    total = 0
    for blob in (folder.parent.parent / "blobs").glob("*"):
        with contextlib.suppress(FileNotFoundError):  # A file is renamed when it is complete.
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
    except Exception as error:  # The hub's client passes on its HTTP libraries' errors.
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ConfigError(
            f"the model {name} is not a folder, and could not be fetched from the hub: {reason}"
        ) from None
