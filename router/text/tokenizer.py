"""Encodes text as token ids, and gives each token id's bytes (its piece).

Kimi's checkpoints have `tiktoken.model` in place of `tokenizer.json`. The router and the workers
convert it as they start, with the added tokens of `tokenizer_config.json`. None of the checkpoint's
code runs, so Kimi's pattern for words is built in, and a `tiktoken.model` is refused unless
`auto_map` names Kimi's tokenizer. If a folder has both files, `tokenizer.json` is used.

The tests compare tokens with the tiktoken library's, on a small vocabulary in the same files.
Kimi's own code cuts a text every 400,000 characters, and inside a run of over 25,000 that are all
white space or have none. kvferry does not, so tokens may differ at those places.
"""

import json
import re
import secrets
from collections.abc import Callable, Iterable
from pathlib import Path

import tokenizers
from tokenizers import pre_tokenizers

from engine.model_files import is_present
from engine.tokenizer_files import BYTE_SPELLINGS, read_tokenizer_text, tokenizer_file
from protocol.errors import ConfigError
from router.text.text_cuts import TextCuts

_TO_LATIN_1 = {spelling: byte for byte, spelling in BYTE_SPELLINGS.items()}
_CUT_TOKENS = 64  # Cutting a word in two adds fewer tokens than this.
CHARACTERS_PER_TOKEN = 8  # Few texts average more than this.
# This has no token, and none spans it. It is random so that no client's text holds it.
BREAK = secrets.token_hex(16)


def _byte_level_piece(token: str) -> bytes:
    try:
        return token.translate(_TO_LATIN_1).encode("latin-1")
    except UnicodeEncodeError:
        return token.encode()


def _sentencepiece_piece(token: str) -> bytes:
    if re.fullmatch(r"<0x[0-9A-F]{2}>", token):
        return bytes.fromhex(token[3:5])
    return token.replace("▁", " ").encode()


class TokenPieces(dict[int, bytes]):
    """The bytes of each token id, looked up when first needed."""

    def __init__(self, look_up: Callable[[int], bytes], hidden: Iterable[int] = ()) -> None:
        super().__init__(dict.fromkeys(hidden, b""))
        self._look_up = look_up

    def __missing__(self, token_id: int) -> bytes:
        piece = self[token_id] = self._look_up(token_id)
        return piece


class Tokenizer:
    """Wraps a model's tokenizer. It is safe to call from several threads."""

    def __init__(self, folder: str) -> None:
        path = tokenizer_file(Path(folder))
        if not is_present(path):
            raise ConfigError(
                f"{folder} has no tokenizer.json, which the router needs. Name a model that has "
                "one with --tokenizer, or have transformers convert an older tokenizer with "
                "AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER)"
            )
        text = read_tokenizer_text(path)
        try:
            self._backend = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # The library raises nothing narrower.
            raise ConfigError(f"{path} cannot be read: {error}") from error
        self._backend.no_truncation()
        self._backend.no_padding()
        self._spell = self._spelling(path)
        self._added = self._backend.get_added_tokens_decoder()
        self._views: dict[tuple[str, ...], TokenPieces] = {}
        self.added_tokens = list(self._added.values())
        self.size = self._backend.get_vocab_size()
        self.pieces = TokenPieces(self._piece)
        self.cuts = TextCuts(self._backend)
        self.affixes = self._affixes()
        # Added tokens are matched before this step, which TextCuts need not know of.
        steps = pre_tokenizers.Split(BREAK, "removed"), self._backend.pre_tokenizer
        self._backend.pre_tokenizer = pre_tokenizers.Sequence([s for s in steps if s is not None])

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Unlike encode(), the batch call releases the GIL.
        batch = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return batch[0].ids

    def surely_longer(self, text: str, tokens: int) -> bool:
        """Whether `text` certainly has over `tokens` tokens.

        It encodes ever longer prefixes, since encoding takes some 100 bytes of memory a character.
        """
        length = CHARACTERS_PER_TOKEN * tokens
        while length < len(text):
            if len(self.encode(text[:length], False)) > tokens + _CUT_TOKENS:
                return True
            length *= 2
        return False

    def decode(self, token_ids: list[int]) -> str:
        return self._backend.decode_batch([token_ids], skip_special_tokens=False)[0]

    def token_id(self, token: str) -> int | None:
        return self._backend.token_to_id(token)

    def token(self, token_id: int) -> str:
        """Return a token's name, which is empty for the ids that pad a model's vocabulary."""
        return self._backend.id_to_token(token_id) or ""

    def without_special_tokens(self, markers: tuple[str, ...] = ()) -> TokenPieces:
        """Return pieces that hide special tokens, except those in a parser's `markers`."""
        if markers not in self._views:
            special = {i: token.content for i, token in self._added.items() if token.special}
            hidden = [i for i, text in special.items() if not any(text in m for m in markers)]
            self._views[markers] = TokenPieces(self._piece, hidden)
        return self._views[markers]

    def _piece(self, token_id: int) -> bytes:
        token = self.token(token_id)
        return token.encode() if token_id in self._added else self._spell(token)

    def _affixes(self) -> tuple[list[int], list[int]] | None:
        """Return the special tokens that go before and after a text, or None if it also changes."""
        plain = self._backend.encode("a b", add_special_tokens=False)
        framed = self._backend.post_process(plain)
        own = [i for i, added in enumerate(framed.special_tokens_mask) if not added]
        if not own or framed.ids[own[0] : own[-1] + 1] != plain.ids:
            return None
        return framed.ids[: own[0]], framed.ids[own[-1] + 1 :]

    def _spelling(self, path: Path) -> Callable[[str], bytes]:
        decoder = self._backend.decoder
        described = json.loads(decoder.__getstate__()) if decoder else {"type": "none"}
        steps = {step["type"] for step in described.get("decoders", [described])}
        if "ByteLevel" in steps:
            return _byte_level_piece
        if steps & {"ByteFallback", "Metaspace"}:
            return _sentencepiece_piece
        raise ConfigError(
            f"{path} decodes with {', '.join(sorted(steps))}; "
            "only byte-level and SentencePiece tokenizers are supported"
        )
