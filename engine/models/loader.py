"""Builds the model in a folder, and refuses what cannot work before any weight is read."""

from collections.abc import Callable
from pathlib import Path

import torch
from msgspec import UNSET, structs

from engine.model_loader import WeightLoader
from engine.model_loader.formats import common_name
from engine.model_loader.generation import read_generation, vocabulary_of
from engine.model_loader.limits import context_limit, spare_memory
from engine.model_loader.sources import Checkpoint, ConfigOnly, DummyWeights, WeightSource
from engine.models import Model
from engine.models.registry import read_config
from engine.tokenizer_files import read_tokenizer, tokenizer_file
from hardware.platform import Platform, ResolvedConfig, setup_without_device
from protocol.config import EngineConfig
from protocol.errors import ConfigError

# A worker's loop spends microseconds on each page of a prompt that comes or goes, while its other
# streams wait. With more pages than this, that wait would be over 100 ms.
MAX_PAGES_IN_CONTEXT = 1 << 14


def check_model(settings: EngineConfig) -> None:
    """Refuse what the small files show to be unusable, so that no weights are fetched in vain."""
    folder, tokenizer_folder = Path(settings.folder), Path(settings.tokenizer_folder)
    model_class, config = read_config(folder)
    context_limit(settings.max_model_len, config.max_position_embeddings)
    read_generation(folder)
    # Quark and compressed-tensors have several rules, which may mix formats within a GEMM. Only
    # the layers know which matrices share one.
    if len(config.quantization_rules) > 1:
        dummy = structs.replace(settings, load_format="dummy")  # The config then names the drafter.
        setup = setup_without_device(dummy, Platform("cpu", on_meta=True), "float32")
        model_class(WeightLoader(setup, config, ConfigOnly(config), torch.device("meta")))
    if tokenizer_folder != folder:
        path = tokenizer_file(tokenizer_folder)
        if (tokens := len(vocabulary_of(read_tokenizer(path)))) > config.vocab_size:
            raise ConfigError(
                f"--tokenizer does not fit the model: {path} has {tokens:,} tokens, "
                f"and the model {config.vocab_size:,}"
            )


def default_block_size(folder: Path) -> int:
    """Return a page's tokens. They depend on the model alone, so that all its workers agree."""
    _, config = read_config(folder)
    usual = EngineConfig(folder=str(folder)).block_size
    too_many_pages = config.max_position_embeddings > usual * MAX_PAGES_IN_CONTEXT
    return 4 * usual if too_many_pages or config.prefers_large_pages else usual


def _check_method(setup: ResolvedConfig, model: Model) -> None:
    asked, found = setup.config.speculative_method, model.drafter and model.drafter.method
    if setup.wants_drafter and asked not in (UNSET, found):
        has = f"its drafter is {found}" if found else "it has no drafter"
        raise ConfigError(
            f"--speculative-method {asked} cannot use the checkpoint in {setup.config.folder}: "
            f"{has}. Use {found + ' or ' if found else ''}ngram"
        )


def load_model(setup: ResolvedConfig, progress: Callable[[str], None]) -> Model:
    folder, device = Path(setup.config.folder), torch.device(setup.platform.device)
    model_class, config = read_config(folder)
    context_limit(setup.config.max_model_len, config.max_position_embeddings)

    progress("checking the weights")
    source: WeightSource
    if setup.config.load_format == "dummy":
        source = DummyWeights(config, getattr(torch, setup.dtype), device)
    else:

        def rename(stored_name: str) -> str | None:
            name = model_class.weight_name(stored_name, config, setup.wants_drafter)
            return name and common_name(name, config.scale_suffix)

        source = Checkpoint(folder, rename)
    # A dry run on the meta device checks the checkpoint and the memory before any is taken.
    loader = WeightLoader(setup, config, source, torch.device("meta"))
    model = model_class(loader)
    _check_method(setup, model)
    source.check_complete()
    activation_bytes = loader.activation_bytes_per_token * setup.max_num_batched_tokens
    spare_memory(setup, loader.weight_bytes, activation_bytes)

    if not setup.platform.on_meta:
        loader = WeightLoader(setup, config, source, device)
        model = model_class(loader)
    model.load_weights(loader, progress)
    return model
