"""Encodes large JSON a little at a time, so that no call holds the GIL or much memory.

A reply gives its long lists as iterators. `encode` runs them out at once, and `json_pieces` only
as far as its caller reads.
"""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from msgspec.json import Encoder

ITEMS_PER_PIECE = 256

encode = Encoder(enc_hook=list).encode


class LargeItems:
    """A JSON array of which even one item may be too large to encode at once."""

    def __init__(self, items: Iterable[Any]) -> None:
        self._items = items

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)


def json_pieces(value: Any) -> Iterator[bytes]:
    if isinstance(value, dict) and value:
        for position, (name, member) in enumerate(value.items()):
            yield b"%b%b:" % (b"," if position else b"{", encode(name))
            yield from json_pieces(member)
        yield b"}"
    elif isinstance(value, (LargeItems, Iterator, list, tuple)):
        yield b"["
        for position, part in enumerate(_parts(value)):
            if position:
                yield b","
            yield from part
        yield b"]"
    else:
        yield encode(value)


def _parts(array: Iterable[Any]) -> Iterator[Iterable[bytes]]:
    """Yield the pieces of each item, or of each run of small items."""
    items = iter(array)
    if isinstance(array, LargeItems):
        yield from map(json_pieces, items)
    while run := list(islice(items, ITEMS_PER_PIECE)):
        yield [encode(run)[1:-1]]
