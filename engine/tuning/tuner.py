"""Searches for the fastest tile of a launch, on the tensors that the model launched it with."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from engine.kernels.launch import triton
from engine.selfcheck.kernels import relative_error
from hardware.tiles import Tile, TileChoices, TileTable, TunedTile

log = logging.getLogger(__name__)

# A tile must be this much faster to replace another, so that noise does not choose.
LEAST_GAIN = 1.03
# Outputs are compared this many rows at a time, which bounds their float32 copies.
COMPARED_ROWS = 1024


def microseconds(launch: Callable[[], None]) -> float:
    """Triton empties the L2 cache before each launch, as the rest of a step would."""
    return 1000 * triton.testing.do_bench(launch, warmup=2, rep=10, return_mode="median")


def neighbours(tile: Any, choices: TileChoices) -> Iterator[Any]:
    """Yield the tiles that differ in one field, by one step up or down its choices."""
    for name, values in choices.items():
        own = getattr(tile, name)
        below, above = [v for v in values if v < own], [v for v in values if v > own]
        for value in below[-1:] + above[:1]:
            yield tile._replace(**{name: value})


def compile_together(run: Callable[[Any], None], tiles: list[Any], device: torch.device) -> None:
    """Launch each tile once, on a thread of its own. Compiling takes far longer than timing."""

    def launch(tile: Any) -> None:
        # A tile that fails here is launched again for its timing, which deals with the error.
        with torch.cuda.device(device), suppress(Exception):
            run(tile)

    with ThreadPoolExecutor() as threads:
        list(threads.map(launch, tiles))


class Tuner(TileTable):
    """A table that tunes each key when it first meets it, once `on_tuned` is set.

    Until then it only notes the keys in `untuned`, so that a progress bar can know their number.
    """

    def __init__(self, tuned: Mapping[str, TunedTile], tolerance: float) -> None:
        super().__init__(tuned)
        self.untuned: set[str] = set()
        self.on_tuned: Callable[[str], None] | None = None
        self._tolerance = tolerance

    def launch(
        self,
        key: str,
        default: Tile,
        choices: TileChoices,
        run: Callable[[Tile], None],
        out: Tensor,
    ) -> None:
        if key not in self.tuned:
            self.untuned.add(key)
            if self.on_tuned:
                before = out.clone()  # Some kernels add to their output.
                self.tuned[key] = self._search(key, default, choices, run, out)
                out.copy_(before)
                self.on_tuned(key)
        run(default)

    def _search(
        self, key: str, default: Any, choices: TileChoices, run: Callable[[Any], None], out: Tensor
    ) -> TunedTile:
        """Move from the default to its fastest neighbour, until no neighbour is faster."""
        out.zero_()
        run(default)
        expected = out.clone().split(COMPARED_ROWS)

        def time_of(tile: Any) -> float:
            out.zero_()
            try:
                run(tile)
            except (triton.TritonError, RuntimeError) as error:  # Many tiles do not fit the card.
                log.debug("%s: %s cannot run: %s", key, tile, error)
                return math.inf
            if max(map(relative_error, out.split(COMPARED_ROWS), expected)) > self._tolerance:
                log.warning(
                    "%s: %s gives another result than %s, and is skipped", key, tile, default
                )
                return math.inf
            return microseconds(lambda: run(tile))

        best, times = default, {default: microseconds(lambda: run(default))}
        while True:
            untimed = [tile for tile in neighbours(best, choices) if tile not in times]
            if out.is_cuda:  # Triton's interpreter compiles nothing, and is not thread-safe.
                compile_together(run, untimed, out.device)
            times |= {tile: time_of(tile) for tile in untimed}
            fastest = min(times, key=times.__getitem__)
            if times[fastest] * LEAST_GAIN >= times[best]:
                break
            best = fastest
        fields = {name: v for name, v in best._asdict().items() if v in choices.get(name, ())}
        return TunedTile(fields, round(times[best], 2), round(times[default], 2))
