"""The table of tiles that `kvferry tune` writes for one kind of card, and that workers load."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from protocol.errors import ConfigError

if TYPE_CHECKING:
    from torch import Tensor

VERSION = 1
MAX_FILE_BYTES = 1 << 20

# A tile is a NamedTuple of one kernel's block sizes and launch options.
Tile = TypeVar("Tile", bound=tuple[int, ...])
# These are the values that each field of a tile may take.
TileChoices = Mapping[str, Sequence[int]]


class TunedTile(msgspec.Struct):
    """The fastest tile found for one launch, with its time and that of the default tile."""

    tile: dict[str, int]
    microseconds: float
    default_microseconds: float


class _Versioned(msgspec.Struct):
    """The one field that every version of the file has."""

    version: int


class TileFile(_Versioned):
    """The contents of the JSON file. Each key of `tiles` names a kernel and a class of sizes."""

    card: str
    triton: str
    tiles: dict[str, TunedTile]


def read_tiles(path: Path, card: str, triton: str) -> dict[str, TunedTile]:
    """Refuse a table that was timed on another card, or with another version of Triton."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ConfigError(f"{path} is over {MAX_FILE_BYTES:,} bytes: it is no table of tiles")
        contents = json.loads(path.read_bytes())
        version = msgspec.convert(contents, _Versioned).version
        if version != VERSION:
            raise ConfigError(f"{path} has version {version}, but this kvferry reads {VERSION}")
        stored = msgspec.convert(contents, TileFile)
    except (OSError, ValueError, RecursionError, msgspec.ValidationError) as error:
        raise ConfigError(f"cannot read the tuned tiles in {path}: {error}") from error
    if (stored.card, stored.triton) != (card, triton):
        raise ConfigError(
            f"{path} was tuned on {stored.card} with Triton {stored.triton}, but this is {card} "
            f"with Triton {triton}: run `kvferry tune` here, with another --output"
        )
    return stored.tiles


def write_tiles(path: Path, card: str, triton: str, tiles: dict[str, TunedTile]) -> None:
    """Replace the file in one step, so that a worker never reads half of it."""
    contents = msgspec.json.encode(TileFile(VERSION, card, triton, dict(sorted(tiles.items()))))
    partial = path.with_name(f"{path.name}.partial")
    try:
        partial.write_bytes(msgspec.json.format(contents) + b"\n")
        partial.replace(path)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from error


class TileTable:
    """Launches each tunable kernel with its tuned tile, or with its default if there is none."""

    def __init__(self, tuned: Mapping[str, TunedTile] | None = None) -> None:
        self.tuned = dict(tuned or {})
        # This has every key launched so far, with its tuned tile or None.
        self._launched: dict[str, Any] = {}

    def launch(
        self,
        key: str,
        default: Tile,
        choices: TileChoices,
        run: Callable[[Tile], None],
        out: "Tensor",
    ) -> None:
        """`run` launches the kernel, which changes nothing but `out`."""
        if key not in self._launched:
            self._launched[key] = self._checked(key, default, choices)
        run(self._launched[key] or default)

    def coverage(self) -> tuple[int, int]:
        """Count the keys launched so far that were tuned, and all of them."""
        return sum(key in self.tuned for key in self._launched), len(self._launched)

    def _checked(self, key: str, default: Any, choices: TileChoices) -> Any:
        """A tile that the kernel was not written for could read or write out of bounds."""
        if key not in self.tuned:
            return None
        fields = self.tuned[key].tile
        for name, value in fields.items():
            if value not in choices.get(name, ()):
                raise ConfigError(
                    f"the tuned tile of {key!r} cannot have {name} = {value}: "
                    "delete the table, and run `kvferry tune` again"
                )
        return default._replace(**fields)
