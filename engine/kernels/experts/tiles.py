"""The default tiles of the grouped GEMM. The runner's warm-up must meet each of them."""

from typing import Literal, NamedTuple

from engine.kernels.launch import cdiv, power_of_2
from engine.kernels.operands import FP8_GROUP
from hardware.platform import Platform

# These are the ways to multiply FP8 inputs that need tiles of their own: with scaled matrix
# instructions, and on Hopper by FP4 weights and by FP8 ones.
Product = Literal["scaled", "widened", "rescaled", "other"]
HOPPER_PRODUCTS = ("widened", "rescaled")
# With more rows, or with routed ones, K is never split.
MOST_SPLIT_ROWS = 512
# So few routed rows use only a few experts, whose tiles must be narrow to fill the card.
FEW_IN_ALL = 16


class GroupedTile(NamedTuple):
    """The block sizes and launch options of one grouped GEMM program."""

    rows: int
    outputs: int
    warps: int
    stages: int
    splits: int = 1  # This many programs each take a part of the inputs (split-K).


TILE_CHOICES = {
    "rows": (16, 32, 64, 128, 256),
    "outputs": (32, 64, 128, 256),
    "warps": (2, 4, 8),
    "stages": (1, 2, 3, 4, 6),
}
SPLIT_CHOICES = TILE_CHOICES | {"splits": (1, 2, 4, 8, 16)}


def choose_tile(
    rows_per_group: int,
    outputs: int,
    routed: bool,
    gated: bool,
    product: Product,
    platform: Platform,
) -> GroupedTile:
    """`outputs` are those of all groups."""
    if product == "scaled" and rows_per_group > 128 and (routed or outputs >= 4096):
        # These instructions are so fast that only a large tile can load enough to feed them.
        # With 256 rows, pairing each gate with its up output would spill registers.
        tall = rows_per_group > 1024 and not (routed or gated)
        return GroupedTile(256 if tall else 128, 256, 8, 2)
    if product in HOPPER_PRODUCTS:  # A core holds two, so one loads while the other multiplies.
        # The L2 cache limits small tiles, so large ones are better once they fill the card.
        if (
            rows_per_group > 64
            and power_of_2(rows_per_group) * outputs > 128 * 128 * platform.cores
        ):
            return GroupedTile(128, 128, 4, 3)
        return GroupedTile(64 if rows_per_group > 16 else 32, 128, 4, 4)
    rows = max(16, min(64, power_of_2(rows_per_group)))
    if routed:
        return GroupedTile(rows, 128, 4, 3)
    if rows_per_group > 128:
        wide = outputs >= 4096 and rows_per_group > MOST_SPLIT_ROWS and platform.capability >= 90
        return GroupedTile(128, 256 if wide else 128, 8, 3)
    return GroupedTile(rows, 128, 4, 3) if rows_per_group > 64 else GroupedTile(rows, 64, 4, 4)


def with_splits(tile: GroupedTile, programs: int, inputs: int, cores: int) -> GroupedTile:
    """Split K until each core has several programs, since one alone waits on each of its loads."""
    wanted = 12 // tile.warps * cores // programs
    most = min(wanted, cdiv(inputs, FP8_GROUP) // 2)
    return tile._replace(splits=max(n for n in SPLIT_CHOICES["splits"] if n <= max(1, most)))
