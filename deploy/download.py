"""Turns a model's name into a local folder, fetching no more than is needed.

A worker that is stopped removes the files that it was downloading. Those of a worker that was
killed are removed by the next one that fetches that model, before it begins. Complete files are
kept. A file counts as abandoned if nobody holds its lock and it has not changed in 5 s, so workers
may share a cache.
"""

import contextlib
import fcntl
import logging
import os
import time
from collections.abc import Iterable
from pathlib import Path

import msgspec
import psutil
from huggingface_hub import constants, snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError
from huggingface_hub.utils import disable_progress_bars
from msgspec.structs import replace

from engine.model_files import instead_of_config, is_present, read_json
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
    "tiktoken.model",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    # Each of these names a quantization, which is then refused before the weights are fetched.
    *("hf_quant_config.json", "quantize_config.json", "quant_config.json"),
    # The router reads the fixed texts of these, and never runs them.
    *("encoding/encoding_dsv4.py", "encoding/encoding_dsv32.py"),
    _SHARD_INDEX,
]
# The hub's client gives each attempt at a file a new name, ETAG.RANDOM.incomplete, and never
# resumes one. It removes that file on an error, but not when its process is ended.
_PARTIAL_FILES = "blobs/*.*.incomplete"
_WATCH_S = 5.0

log = logging.getLogger(__name__)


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
    config, folder = _pin(_with_pinned_tokenizer(config), "--revision")
    if not is_present(folder / "config.json"):
        found = instead_of_config(folder)
        raise ConfigError(f"{config.model} is not a model: it has no config.json{found}")
    return config, folder


def _pin(config: ClusterConfig, revision_flag: str) -> tuple[ClusterConfig, Path]:
    local = Path(os.path.expanduser(config.model))
    # pathlib would raise if the name is too long or the folder is unreadable.
    is_local = os.path.isdir(local)
    if is_local:
        if config.revision:
            raise ConfigError(f"{revision_flag} is for models on the hub, and {local} is a folder")
        config = replace(config, model=str(local.resolve()))
    folder = fetch_small_files(config)
    # A broken file is refused now, or the router and the workers would race to report it.
    for name in _SETTINGS_FILES:
        if is_present(folder / name):
            read_json(folder / name)
    return (config if is_local else replace(config, revision=folder.name)), folder


def _with_pinned_tokenizer(config: ClusterConfig) -> ClusterConfig:
    if config.tokenizer in (None, config.model) and not config.tokenizer_revision:
        return replace(config, tokenizer=None)
    try:
        pinned, _ = _pin(_tokenizer_as_model(config), "--tokenizer-revision")
    except ConfigError as error:
        raise ConfigError(f"--tokenizer: {error}") from None
    return replace(config, tokenizer=pinned.model, tokenizer_revision=pinned.revision)


def _tokenizer_as_model(config: ClusterConfig) -> ClusterConfig:
    source = config.tokenizer or config.model
    return replace(config, model=source, revision=config.tokenizer_revision)


def fetch_tokenizer(config: ClusterConfig) -> Path | None:
    """Return the folder of `--tokenizer`, or None if the model's own is used."""
    return fetch_small_files(_tokenizer_as_model(config)) if config.tokenizer else None


def fetch_small_files(config: ClusterConfig) -> Path:
    if os.path.isdir(config.model):
        return Path(config.model)
    if config.model.startswith(("/", ".", "~")) or os.path.exists(config.model):
        raise ConfigError(f"the model {config.model} is not a folder")
    return _download(config, _SMALL_FILES)


def fetch_weights(config: ClusterConfig, folder: Path) -> None:
    if config.load_format == "dummy" or os.path.isdir(config.model):
        return
    _remove_abandoned_files(folder)
    _fetch_weights(config, folder)
    _remove_abandoned_files(folder)  # Another worker may have died in the same download.


def _fetch_weights(config: ClusterConfig, folder: Path) -> None:
    # The loader prefers this file, so an index beside it is stale.
    _download(config, [_SINGLE_FILE])
    index = folder / _SHARD_INDEX
    if (folder / _SINGLE_FILE).exists() or not index.exists():
        return
    try:
        shards = msgspec.convert(read_json(index), _ShardIndex).weight_map.values()
    except msgspec.ValidationError as error:
        raise ConfigError(f"{index} does not map tensors to files: {error}") from None
    _download(config, sorted(set(shards)))


def discard_own_partial_files() -> None:
    """Remove the files that this process is downloading. Call it just before an exit."""
    for file in psutil.Process().open_files():
        if (path := Path(file.path)).match(_PARTIAL_FILES):
            with contextlib.suppress(OSError):
                path.unlink()


def _remove_abandoned_files(folder: Path) -> None:
    """Remove the partial files that killed processes left in the hub's cache of this model."""
    partial = folder.parent.parent.glob(_PARTIAL_FILES)
    suspects = _stamps(p for p in partial if os.access(p.parent, os.W_OK) and not _is_locked(p))
    if not suspects:
        return
    # Some shared file systems keep a lock to one node, so a file must also be seen not to change.
    time.sleep(_WATCH_S)
    for path, _, size in suspects & _stamps(path for path, _, _ in suspects):
        with contextlib.suppress(OSError):  # Another rank may have removed it first.
            path.unlink()
            log.info("removed %s, %.0f MB of an interrupted download", path, size / 1e6)


def _is_locked(partial: Path) -> bool:
    """Return whether a process holds the lock that the hub's client takes to download this file."""
    repository, etag = partial.parents[1], partial.name.rsplit(".", 2)[0]
    try:
        with open(repository.parent / ".locks" / repository.name / f"{etag}.lock") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _stamps(paths: Iterable[Path]) -> set[tuple[Path, int, int]]:
    """Return the time of the last write and the size of each file that still exists."""
    stamps = set()
    for path in paths:
        # NFS answers from its cache unless the file is opened.
        with contextlib.suppress(OSError), path.open("rb") as file:
            status = os.fstat(file.fileno())
            stamps.add((path, status.st_mtime_ns, status.st_size))
    return stamps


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
            f"{name} is gated: accept its terms on the hub, and set HF_TOKEN or run `hf auth login`"
        ) from None
    except Exception as error:  # The hub's client passes on its HTTP libraries' errors.
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        if constants.HF_HUB_OFFLINE:
            raise ConfigError(
                f"the model {name} is not a folder, and HF_HUB_OFFLINE is set while the hub's "
                f"cache at {constants.HF_HUB_CACHE} lacks all or part of it"
            ) from None
        raise ConfigError(
            f"the model {name} is not a folder, and could not be fetched from the hub: {reason}"
        ) from None
