"""Finds where a text can be cut so that its parts encode to the same tokens as the whole.

A tokenizer splits a text at its added tokens, normalizes each stretch between them, splits those
into words, and encodes each word alone. A cut is safe where none of these steps looks across it.
Two kinds of cut can be proven safe from tokenizer.json, and no other is made: before an added token
(a marker), and between the end of a word and a separator such as a space.

The first kind works in any tokenizer, for tokens that overlap no other and strip no space on their
left. The second needs one with no normalizer but NFC: a byte-level one that splits words as
DeepSeek-V4, Llama 3, Qwen, GPT-2 or SmolLM2 do, or a Metaspace one in which no token spans two
words.

Text with no such place is encoded whole, as is a long plain document with Llama 2's tokenizer.
"""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import tokenizers
from tokenizers import AddedToken

from engine.tokenizer_files import KIMI_WORDS

# A search holds the GIL, so one call covers only this many characters.
_SEARCH_LENGTH = 1 << 14
_MAX_MARKER_LENGTH = 64

# Every version of Unicode counts these as letters or digits, and NFC normalization joins none of
# them to the character before it.
_WORD_END = (
    "[0-9A-Za-z\u03b1-\u03c9\u0430-\u044f\u05d0-\u05ea\u0621-\u063a\u0641-\u064a"
    "\u0915-\u0939\u0e01-\u0e2e\u3041-\u3096\u30a1-\u30fa\u4e00-\u9fa5\uac00-\ud7a3]"
)
# NFC joins these to neither neighbour. The apostrophe is absent, as it can continue a word.
_SEPARATORS = ' \n\t,.;()"/\u3001\u3002\uff0c'

# These are the regular expressions by which known pre-tokenizers split text into words.
_GPT_STYLE = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_DEEPSEEK = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+"
    "|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*"
    "|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
)
# In these pre-tokenizers, a word's end always ends a match if a separator follows. No pattern looks
# behind, and the only look ahead is from white space, which a word's end stops before the cut.
_WORD_SPLITTERS = {
    ("bytes in words",),  # GPT-2
    ("digits", "bytes in words"),  # SmolLM2
    (_GPT_STYLE.replace("DIGITS", r"\p{N}{1,3}"), "bytes"),  # Llama 3
    (_GPT_STYLE.replace("DIGITS", r"\p{N}"), "bytes"),  # Qwen 2 and 3
    (*_DEEPSEEK, "bytes"),
    (KIMI_WORDS, "bytes"),
}


class TextCuts:
    """The places where one tokenizer's texts can be cut."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        added = list(backend.get_added_tokens_decoder().values())
        normalizers = _steps(backend.normalizer, "normalizers")
        rules = []
        if not getattr(backend.model, "dropout", None):  # BPE dropout makes the tokens random.
            if markers := _markers(added, bool(normalizers)):
                rules.append(f"(?={_any_of(markers)})")
            if separators := _separators(backend, added, normalizers):
                rules.append(f"(?<={_WORD_END})(?=[{re.escape(separators)}])")
        self._cut = re.compile("|".join(rules)) if rules else None

    def segments(self, text: str, length: int) -> Iterator[str]:
        """Cut `text` at the first safe place after each `length` characters.

        Cuts are chosen from the left, so texts that begin alike begin with the same segments.
        """
        start, position = 0, length
        while self._cut and position < len(text):
            if cut := self._cut.search(text, position, position + _SEARCH_LENGTH):
                yield text[start : cut.start()]
                start, position = cut.start(), cut.start() + length
            else:
                position += _SEARCH_LENGTH - _MAX_MARKER_LENGTH
        yield text[start:]


def _markers(added: list[AddedToken], normalizes: bool) -> list[str]:
    """Return the added tokens that match wherever they stand, and do not affect the text before.

    The tokenizer itself splits before these. The marker opens the next segment, so the text after
    it is never taken for a prompt's start, where Metaspace would prepend a space.
    """
    overlapping = _overlapping({token.content for token in added})
    # A single_word token would match at a segment's end, where a marker that starts with a letter
    # keeps it from matching in the whole text.
    needs_word_break = any(token.single_word for token in added)
    return [
        token.content
        for token in added
        if 0 < len(token.content) <= _MAX_MARKER_LENGTH
        and token.content not in overlapping
        and not (token.lstrip or token.single_word or (token.normalized and normalizes))
        and not _may_be_space(token.content[0])  # A neighbouring token may strip white space.
        and not _may_be_space(token.content[-1])
        and (not needs_word_break or token.content[0] in "<[")
    ]


def _may_be_space(character: str) -> bool:
    return character.isspace() or not character.isprintable()


def _overlapping(texts: set[str]) -> set[str]:
    """Return the texts that can overlap, contain or lie inside another, or overlap themselves."""
    prefixes = {text[:i] for text in texts for i in range(1, len(text))}
    suffixes = {text[i:] for text in texts for i in range(1, len(text))}
    lengths = {len(text) for text in texts}
    found = set()
    for text in texts:
        if any(text[:i] in suffixes or text[i:] in prefixes for i in range(1, len(text))):
            found.add(text)
        parts = {text[i : i + n] for n in lengths for i in range(len(text) - n + 1)}
        if inside := (parts & texts) - {text}:
            found |= {text, *inside}
    return found


def _any_of(texts: Iterable[str]) -> str:
    """Build a trie-shaped pattern, as a flat list would try a thousand texts at each place."""
    branches = [
        re.escape(first) + _any_of(text[1:] for text in group) if first else ""
        for first, group in itertools.groupby(sorted(texts), lambda text: text[:1])
    ]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"


def _separators(
    backend: tokenizers.Tokenizer, added: list[AddedToken], normalizers: list[dict[str, Any]]
) -> str:
    """Return the characters before which a text can be cut, if a word ends there."""
    if any(step["type"] != "NFC" for step in normalizers):
        return ""
    steps = _steps(backend.pre_tokenizer, "pretokenizers")
    if tuple(map(_step_name, steps)) in _WORD_SPLITTERS:
        separators = set(_SEPARATORS)
    elif [step["type"] for step in steps] == ["Metaspace"] and _parts_at_spaces(backend, steps[0]):
        separators = {" "}  # Metaspace prepends nothing to a segment that starts with a space.
    else:
        return ""
    for token in added:
        content = backend.normalizer.normalize_str(token.content) if normalizers else token.content
        for spelling in token.content, content:
            if token.single_word or (token.rstrip and re.fullmatch(_WORD_END, spelling[-1:])):
                return ""  # Matching this token would look across the cut.
            # A cut must not fall inside the token.
            separators -= set(re.findall(f"(?s)(?<={_WORD_END}).", spelling))
    return "".join(sorted(separators))


def _step_name(step: dict[str, Any]) -> str | None:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": in_words}:
            return "bytes in words" if in_words else "bytes"
        case {"type": "Digits"}:
            return "digits"
        case {"type": "Split", "behavior": "Isolated", "invert": False, "pattern": pattern}:
            return pattern.get("Regex")
    return None


def _parts_at_spaces(backend: tokenizers.Tokenizer, metaspace: dict[str, Any]) -> bool:
    """Whether a SentencePiece tokenizer always starts a token at the space after a word."""
    space, model = metaspace["replacement"], backend.model
    if space != "▁":
        return False
    if metaspace["split"]:
        return True
    # The model sees all words at once, but BPE cannot merge what no token of its vocabulary spans.
    if not isinstance(model, tokenizers.models.BPE):
        return False
    if model.ignore_merges or model.continuing_subword_prefix or model.end_of_word_suffix:
        return False
    vocabulary = backend.get_vocab(with_added_tokens=False)
    return (
        space in vocabulary
        and model.unk_token in vocabulary  # Otherwise an unknown word vanishes, and spaces merge.
        and not any(space in token.lstrip(space) for token in vocabulary)
    )


def _steps(stage: Any, members: str) -> list[dict[str, Any]]:
    """Return the steps of a normalizer or pre-tokenizer, as tokenizer.json describes them."""
    if stage is None:
        return []
    described = json.loads(stage.__getstate__())
    return described.get(members, [described])
