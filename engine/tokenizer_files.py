"""Reads a model's tokenizer in the form of tokenizer.json, whichever file it was published as.

Kimi's is a list of tiktoken's ranks, with Python code that says how to use them. That code is never
run: what it says is restated here.
"""

import base64
import functools
import json
from pathlib import Path
from typing import Any

import msgspec

from engine.model_files import is_present, read_json, read_text, read_tokenizer_settings
from protocol.errors import ConfigError

TOKENIZER_JSON, TIKTOKEN_MODEL = "tokenizer.json", "tiktoken.model"

# Byte-level vocabularies spell printable bytes as themselves, and the rest as U+0100 onwards.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = sorted(set(range(256)) - set(_PRINTABLE))
BYTE_SPELLINGS = {byte: 0x100 + i for i, byte in enumerate(_UNPRINTABLE)}

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
KIMI_WORDS = (
    rf"\p{{Han}}+|{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_KIMI_CLASS = "tokenization_kimi.TikTokenTokenizer"
_RESERVED_TOKENS = 256  # So many ids follow the ranks. tokenizer_config.json names some of them.
_MAX_TOKEN_BYTES = 1024  # The work on a token grows with the square of its length.


class _AddedToken(msgspec.Struct, frozen=True):
    """An entry of `added_tokens_decoder` in tokenizer_config.json."""

    content: str
    special: bool = False


def tokenizer_file(folder: Path) -> Path:
    """Return the file that holds the folder's tokenizer. If there is none, it does not exist."""
    usual, ranks = folder / TOKENIZER_JSON, folder / TIKTOKEN_MODEL
    return ranks if is_present(ranks) and not is_present(usual) else usual


def read_tokenizer(path: Path) -> dict[str, Any]:
    return json.loads(read_tokenizer_text(path)) if path.name == TIKTOKEN_MODEL else read_json(path)


def read_tokenizer_text(path: Path) -> str:
    if path.name != TIKTOKEN_MODEL:
        return read_text(path)
    settings = read_tokenizer_settings(path.parent)
    if _KIMI_CLASS not in str(settings.get("auto_map")):
        raise ConfigError(
            f"cannot read {path}: it does not say how text is split into words, and only Kimi's "
            f"way is known. tokenizer_config.json must name {_KIMI_CLASS} in auto_map"
        )
    try:
        added = msgspec.convert(
            settings.get("added_tokens_decoder"), dict[int, _AddedToken], str_keys=True
        )
    except msgspec.ValidationError as error:
        where = f"added_tokens_decoder in {path.with_name('tokenizer_config.json')}"
        raise ConfigError(f"cannot read {where}: {error}") from None
    try:
        return _from_ranks(read_text(path), tuple(added.items()))
    except ValueError as error:
        raise ConfigError(f"cannot read {path}: {error}") from None


# A worker converts it for the fingerprint, and its first grammar must not stall streams for that.
@functools.lru_cache(maxsize=1)
def _from_ranks(text: str, named: tuple[tuple[int, _AddedToken], ...]) -> str:
    vocabulary = _vocabulary(text)
    # tiktoken joins any two parts that make a token, the lowest rank first.
    merges = [
        (token[:cut], token[cut:])
        for token in vocabulary
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    as_bytes: dict[str, Any] = {"type": "ByteLevel"}
    as_bytes |= dict.fromkeys(("add_prefix_space", "trim_offsets", "use_regex"), False)
    words = {"type": "Split", "pattern": {"Regex": KIMI_WORDS}, "behavior": "Isolated"}
    steps = [words | {"invert": False}, as_bytes]
    described = {
        "version": "1.0",
        "added_tokens": _added_tokens(vocabulary, dict(named)),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": as_bytes,
        # tiktoken also takes a word whole if it is a token, even if no merges lead to it.
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, "ignore_merges": True},
    }
    return msgspec.json.encode(described).decode()


def _vocabulary(text: str) -> dict[str, int]:
    """Return the ranks in their order, by each token's byte-level spelling."""
    ranks = {}
    for number, line in enumerate(text.splitlines(), 1):
        if not line.strip():
            continue
        try:
            encoded, digits = line.split()
            token, rank = base64.b64decode(encoded, validate=True), int(digits)
        except ValueError:
            raise ValueError(f"line {number} is not a token in base64 and its rank") from None
        if len(token) > _MAX_TOKEN_BYTES:
            raise ValueError(f"the token on line {number} is over {_MAX_TOKEN_BYTES} bytes")
        ranks[token.decode("latin-1").translate(BYTE_SPELLINGS)] = rank
    if sorted(ranks.values()) != list(range(len(ranks))):
        raise ValueError("its ranks must count up from 0, with one token each")
    if sum(len(token) == 1 for token in ranks) < 256:
        raise ValueError("it must have a token for each byte")
    return dict(sorted(ranks.items(), key=lambda entry: entry[1]))


def _added_tokens(vocabulary: dict[str, int], named: dict[int, _AddedToken]) -> list[object]:
    ids = range(len(vocabulary), len(vocabulary) + _RESERVED_TOKENS)
    if strays := named.keys() - ids:
        raise ValueError(
            f"it has {len(vocabulary):,} tokens, so tokenizer_config.json can add the ids "
            f"{ids[0]} to {ids[-1]}, but not {min(strays)}"
        )
    tokens = {i: named.get(i, _AddedToken(f"<|reserved_token_{i}|>", True)) for i in ids}
    # The tokenizers library would give a repeated token no id, and shift those after it.
    if len({token.content for token in tokens.values()} - vocabulary.keys() - {""}) < len(tokens):
        raise ValueError("tokenizer_config.json adds a token that is empty, or exists already")
    options = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return [{"id": i, **msgspec.structs.asdict(token), **options} for i, token in tokens.items()]
