"""What the published formats have in common: their limits, and how they name blocks."""

from typing import Annotated

import xxhash
from msgspec import Meta

from kvferry.bench.traces.blocks import Blocks

MAX_PROMPT_LEN = 1 << 24
MAX_OUTPUT_LEN = 1 << 20
PromptLen = Annotated[int, Meta(ge=1, le=MAX_PROMPT_LEN)]
OutputLen = Annotated[int, Meta(ge=0, le=MAX_OUTPUT_LEN)]  # An interrupted answer has 0.
HashId = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Time = Annotated[float, Meta(ge=-1e15, le=1e15)]  # The bounds keep out NaN and infinity.


def name_hash(name: str) -> int:
    """Hash a name to a positive number of 62 bits."""
    return (xxhash.xxh3_64_intdigest(name.encode(errors="replace")) >> 2) + 1


def blocks_of(
    hash_ids: list[int], prompt_len: int, block_size: int, request: str, namespace: int = 0
) -> Blocks:
    """Tokens that no id covers get an id from the request's name, so nothing shares them."""
    whole, partial = divmod(prompt_len, block_size)
    if hash_ids and not whole <= len(hash_ids) <= whole + bool(partial):
        raise ValueError(
            f"{len(hash_ids):,} hash_ids do not fit {prompt_len:,} tokens in blocks of {block_size}"
        )
    if len(hash_ids) * block_size < prompt_len:
        hash_ids = [*hash_ids, -name_hash(request)]
    return Blocks.of(hash_ids, block_size, namespace)
