"""Names for token prefixes, shared by the workers' caches and the router's placement."""

from array import array
from collections.abc import Sequence
from hashlib import sha256


class PrefixHashes:
    """Entry i names the salt and the first i + 1 blocks of a growing list of tokens.

    The hash is cryptographic because a forged collision would read another tenant's cache.
    """

    def __init__(self, block: int, salt: str = "") -> None:
        self.block = block
        self.digests: list[bytes] = []
        self._root = sha256(b"salt" + sha256(salt.encode()).digest()).digest()

    def extend(self, token_ids: Sequence[int], upto: int) -> None:
        """Cover every whole block of `token_ids[:upto]`."""
        done = len(self.digests) * self.block
        packed = array("I", token_ids[done : upto - upto % self.block])
        data, size = packed.tobytes(), self.block * packed.itemsize
        digest = self.digests[-1] if self.digests else self._root
        for start in range(0, len(data), size):
            digest = sha256(digest + data[start : start + size]).digest()
            self.digests.append(digest)

    def ending_at(self, token_ids: Sequence[int], tokens: int) -> bytes:
        """The name of `token_ids[:tokens]`, whose whole blocks must have been covered."""
        blocks, rest = divmod(tokens, self.block)
        digest = self.digests[blocks - 1] if blocks else self._root
        if not rest:
            return digest
        return sha256(digest + array("I", token_ids[tokens - rest : tokens]).tobytes()).digest()


def short_hash(digest: bytes) -> int:
    """Enough of a digest to guide placement. Never use it to look up pages."""
    return int.from_bytes(digest[:8], "little")
