"""Keeps the tokens of recent prompts, so that a turn encodes only the text that is new.

- Each router keeps at most 256 MiB, at about 4.5 bytes a token: some 400 conversations of 135,000
  tokens. The least recently used segments go first. It keeps hashes and tokens, and no text.
- A segment is reused only under the same `cache_salt`. `/tokenize` without a `cache_salt` reads the
  unsalted segments and adds none, since its caller may salt its other requests.
"""

import threading
from array import array
from collections import OrderedDict
from hashlib import sha256

from router.text.tokenizer import CHARACTERS_PER_TOKEN, Tokenizer

CACHE_BYTES = 256 << 20
# A segment has at least this many characters. A turn encodes its predecessor's last segment again,
# and only hashes the others.
SEGMENT_LENGTH = 2048
_TOKEN_BYTES = array("I").itemsize
_ENTRY_BYTES = 256  # This covers a key, two objects' headers, and their slot in the dictionary.


class TokenCache:
    """An LRU cache of the tokens of text segments, by salt. It is thread-safe.

    A segment's tokens do not depend on its neighbours, so the cache knows nothing of conversations:
    a new turn, a rewind and a shared system prompt all just repeat segments.
    """

    def __init__(
        self, tokenizer: Tokenizer, capacity: int = CACHE_BYTES, length: int = SEGMENT_LENGTH
    ) -> None:
        self._tokenizer = tokenizer
        self._capacity = self._free_bytes = capacity
        self._length = length
        self._packed: OrderedDict[bytes, bytes] = OrderedDict()  # The oldest use comes first.
        self._lock = threading.Lock()

    def encode(
        self, text: str, add_special_tokens: bool, salt: str, keep: bool = True
    ) -> "array[int]":
        """Return the tokens of the whole text. Without `keep`, it adds nothing to the cache."""
        affixes = self._tokenizer.affixes
        if affixes is None or len(text) <= self._length:
            return array("I", self._tokenizer.encode(text, add_special_tokens))
        before, after = affixes if add_special_tokens else ([], [])
        *earlier, last = self._tokenizer.cuts.segments(text, self._length)
        parts = [self._tokens(segment, salt, keep) for segment in earlier]
        # The last segment is not kept, since the next turn will lengthen it.
        ending = self._tokenizer.encode(last, False) + after
        return array("I", b"".join([_pack(before), *parts, _pack(ending)]))

    def surely_longer(self, text: str, tokens: int, salt: str) -> bool:
        """Whether `text` certainly has over `tokens` tokens, found without encoding all of it."""
        if len(text) <= CHARACTERS_PER_TOKEN * tokens:
            return False
        count, unread = 0, len(text)
        for segment in self._tokenizer.cuts.segments(text, self._length):
            if count > tokens or self._tokenizer.surely_longer(segment, tokens):
                return True
            if unread := unread - len(segment):  # The last segment is left to encode().
                count += len(self._tokens(segment, salt, keep=True)) // _TOKEN_BYTES
        return False

    def _tokens(self, segment: str, salt: str, keep: bool) -> bytes:
        # The hash is cryptographic because a forged collision would change another user's prompt.
        key = sha256(f"{len(salt)} {salt}{segment}".encode()).digest()
        with self._lock:
            if (packed := self._packed.get(key)) is not None:
                self._packed.move_to_end(key)
                return packed
        packed = _pack(self._tokenizer.encode(segment, False))
        with self._lock:
            # Another thread may have encoded the same segment meanwhile.
            if keep and key not in self._packed and _cost(packed) <= self._capacity:
                self._packed[key] = packed
                self._free_bytes -= _cost(packed)
            while self._free_bytes < 0:
                self._free_bytes += _cost(self._packed.popitem(last=False)[1])
        return packed


def _pack(token_ids: list[int]) -> bytes:
    return array("I", token_ids).tobytes()


def _cost(packed: bytes) -> int:
    return len(packed) + _ENTRY_BYTES
