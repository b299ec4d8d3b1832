"""Block hashes, and the one rule that says how much of a prompt a cache can reuse.

Workers apply the rule to their caches, and the router applies it to what they have told it. So the
router expects a hit exactly where a worker finds one.
"""

import struct
from array import array
from collections.abc import Container, Iterable, Sequence
from copy import copy
from functools import lru_cache
from hashlib import sha256
from itertools import takewhile
from typing import NamedTuple, TypeVar

from msgspec import Struct

from protocol.requests import TOKEN_BYTES

Hash = TypeVar("Hash", bytes, int)
HASH_BYTES = sha256().digest_size
_SHORT_HASH = struct.Struct(f"<Q{HASH_BYTES - 8}x")
# Each turn repeats its conversation, so a process remembers the hashes of recent runs of tokens.
# A run is limited in tokens and in blocks, so all of them take at most about 75 MB.
RUN_TOKENS, RUN_BLOCKS, REMEMBERED_RUNS = 2048, 128, 4096


class PrefixHashes:
    """Entry i names the salt and the first i + 1 blocks of a growing list of tokens.

    The hash is cryptographic because a forged collision would read another tenant's cache.
    """

    def __init__(self, block: int, salt: str = "", lookahead: int = 0) -> None:
        """Each hash also covers the `lookahead` tokens that follow its block."""
        self.block = block
        self.digests: list[bytes] = []
        self._lookahead = lookahead
        self._root = sha256(b"salt" + sha256(salt.encode()).digest()).digest()

    def extend(self, token_ids: Sequence[int], upto: int) -> None:
        """Cover every whole block of `token_ids[:upto]`."""
        block, lookahead = self.block, self._lookahead
        run = max(1, min(RUN_BLOCKS, RUN_TOKENS // block))
        blocks = min(upto, len(token_ids) - lookahead) // block
        while (done := len(self.digests)) < blocks:
            end = min(blocks, (done // run + 1) * run)
            packed = array("I", token_ids[done * block : end * block + lookahead]).tobytes()
            chain = _remembered_chain if end - done == run else _chain
            before = self.digests[-1] if done else self._root
            self.digests += chain(before, packed, block, lookahead)

    @classmethod
    def of(cls, block: int, digests: list[bytes]) -> "PrefixHashes":
        """Take the hashes of tokens that are not known here."""
        hashes = cls(block)
        hashes.digests = digests[:]
        return hashes

    def fork(self) -> "PrefixHashes":
        """Return a copy that can go on with other tokens."""
        forked = copy(self)
        forked.digests = self.digests[:]
        return forked


def _chain(digest: bytes, packed: bytes, block: int, lookahead: int) -> tuple[bytes, ...]:
    """Hash the blocks of these tokens, which follow the block that `digest` names."""
    stride, size = block * TOKEN_BYTES, (block + lookahead) * TOKEN_BYTES
    digests = []
    for start in range(0, len(packed) - size + 1, stride):
        digest = sha256(digest + packed[start : start + size]).digest()
        digests.append(digest)
    return tuple(digests)


# The first digest covers the salt, so a quick answer tells no tenant of another's prompt.
_remembered_chain = lru_cache(REMEMBERED_RUNS)(_chain)


class Match(NamedTuple):
    """How much of a prompt is in a cache, counted in blocks."""

    blocks: int  # The full-attention state of this many leading blocks is cached.
    hit: int  # After this many the sliding windows are cached too, so computing can resume.


class PrefixRule(Struct, frozen=True):
    """What a cache must hold, beyond a matching hash, for a model to resume after a block."""

    lookahead: int = 0  # A block's state also depends on this many of the following tokens.
    window_blocks: int = 0  # The sliding windows reach back over this many blocks.
    full_attention: bool = True  # It is false if every layer has a sliding window.

    def match(
        self, hashes: Sequence[Hash], blocks: Container[Hash], windows: Container[Hash]
    ) -> Match:
        """Look at each hash at most once in each of the two parts of a cache."""
        matched = len(hashes)
        if self.full_attention:
            matched = len(list(takewhile(blocks.__contains__, hashes)))
        hit = matched
        for index in reversed(range(matched)):
            if hit - index > self.window_blocks:
                break
            if hashes[index] not in windows:
                hit = index
        return Match(matched if self.full_attention else hit, hit)


def short_hashes(digests: Iterable[bytes]) -> list[int]:
    """Keep enough of each digest to guide placement. Never use these to look up pages."""
    return [short for (short,) in _SHORT_HASH.iter_unpack(b"".join(digests))]
