"""Reads how a model's authors want it sampled, and which tokens end its answers."""

import logging
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from engine.model_files import is_present, read_json, read_tokenizer_settings, special_tokens
from protocol.cluster import problem_in
from protocol.errors import ConfigError
from protocol.requests import SamplingParams

_REQUEST_FIELDS = {field.name: field.type for field in msgspec.structs.fields(SamplingParams)}
# A default must be a value that a request may have. The router gives a meaning to a few more.
_SAMPLING_DEFAULTS = {
    **{name: _REQUEST_FIELDS[name] for name in ("temperature", "min_p", "repetition_penalty")},
    "top_p": Annotated[float, Meta(ge=0, le=1)],
    "top_k": Annotated[float, Meta(ge=-(1 << 31), lt=1 << 31)],
}

log = logging.getLogger(__name__)


def read_generation(folder: Path) -> tuple[list[int], dict[str, float]]:
    """Return the EOS ids that the model names, and its recommended sampling settings."""
    path = folder / "generation_config.json"
    generation = read_json(path) if is_present(path) else {}
    defaults = {
        name: _checked(path, name, generation[name], kind)
        for name, kind in _SAMPLING_DEFAULTS.items()
        if generation.get(name) is not None
    }
    fallback = folder / "config.json"
    return _eos_ids(path, generation) or _eos_ids(fallback, read_json(fallback)), defaults


def vocabulary_of(tokenizer: dict[str, Any]) -> dict[str, int]:
    """Return each token's id, from the contents of tokenizer.json."""
    vocabulary = tokenizer.get("model", {}).get("vocab", {})
    if isinstance(vocabulary, list):  # A Unigram model lists its tokens in order, with scores.
        vocabulary = {token: index for index, (token, _) in enumerate(vocabulary)}
    return vocabulary | {
        added["content"]: added["id"] for added in tokenizer.get("added_tokens", [])
    }


def with_tokenizer_eos(
    ids: list[int], tokenizer_folder: Path, vocabulary: dict[str, int], vocab_size: int
) -> tuple[int, ...]:
    """Add the tokenizer's EOS, as vLLM does. A fine-tune often names its end of turn only there."""
    token = special_tokens(read_tokenizer_settings(tokenizer_folder)).get("eos_token")
    ids = [*ids, vocabulary[token]] if token in vocabulary else ids
    if unreachable := [i for i in ids if i >= vocab_size]:
        log.warning("the EOS ids %s are beyond the model's %d tokens", unreachable, vocab_size)
    return tuple(i for i in dict.fromkeys(ids) if i < vocab_size)


def _eos_ids(path: Path, settings: dict[str, Any]) -> list[int]:
    """Some exporters write -1 where there is none."""
    named = _checked(path, "eos_token_id", settings.get("eos_token_id"), int | list[int] | None)
    return [i for i in ([named] if isinstance(named, int) else named or []) if i >= 0]


def _checked(path: Path, name: str, value: Any, kind: Any) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise ConfigError(f"{path} sets {name} to {value!r:.60}: {problem_in(error)}") from None
