"""Times the tiles of a model's kernels on this card, for `kvferry tune`.

- It tunes our GEMMs and attention at each power of two of tokens, with 32,768 tokens of context.
  From each default it moves to the fastest neighbouring tile, while that gains 3%. A tile whose
  result differs is skipped.
- The table is saved after each kernel, so a stopped run goes on where it was. Tuning another model
  adds to it. To start again, delete it.
- The table must be at the same path on every worker's node, as on the chart's cache volume. A
  worker logs how many of its launches the table covers, and the rest keep their defaults. Nothing
  is tuned while serving.
- The file is JSON of at most 1 MiB, with `version` 1. A table from another kind of card or another
  version of Triton is refused, with both names.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from engine.batch import Span, pack_tokens, upload
from engine.kernels.launch import triton
from engine.model_loader.limits import context_limit
from engine.models import Model
from engine.models.loader import load_model
from engine.models.sizes import check_sizes
from engine.runner.absent_peers import first_rank_alone
from engine.runner.request_state import RequestState
from engine.selfcheck.kernels import TOLERANCES
from engine.tuning.tuner import Tuner
from hardware.platform import ResolvedConfig
from hardware.tiles import TunedTile, read_tiles, write_tiles

# Attention is timed at this context, or at the longest that the model takes.
CONTEXT = 32768
# Each KV group gets at most this much. It is far beyond any card's caches, and large enough that
# Triton addresses it on AMD as it does a real pool.
GROUP_BYTES = 3 << 30


class SyntheticSteps:
    """Runs steps of every class of sizes, on random tokens and a pool of random pages."""

    def __init__(self, model: Model, setup: ResolvedConfig) -> None:
        self._model, self._setup = model, setup
        self._device, groups = torch.device(setup.platform.device), model.kv_groups
        self._context = min(CONTEXT, context_limit(setup.config.max_model_len, model.max_positions))
        self._state = RequestState(
            groups, setup.max_num_seqs, self._context, self._device, setup.speculative_tokens
        )
        self._pages = []
        for group, table in zip(groups, self._state.tables, strict=True):
            count = min(table.numel(), GROUP_BYTES // group.page_bytes)
            pages = table.new_empty(count, group.page_bytes, dtype=torch.uint8)
            # In every format of a KV row, these bytes make finite numbers of a modest size.
            self._pages.append(pages.random_(0x30, 0x40))
            table.random_(count)

    @torch.no_grad()
    def run(self) -> None:
        """The largest steps go first, so that each class of sizes is tuned at its largest."""
        context, budget = self._context, self._setup.max_num_batched_tokens
        for tokens in _powers_from(min(budget, context), least=16):
            self._step([Span(0, context - tokens, tokens, 0)], decodes=0)
        # Each request's token is followed by all the drafts that it may have.
        run = min(1 + self._setup.speculative_tokens, context)
        for count in _powers_from(min(budget, run * self._setup.max_num_seqs), least=1):
            spans = [Span(i // run, context - run + i % run, 1, i) for i in range(count)]
            self._step(spans, count)

    def _step(self, spans: list[Span], decodes: int) -> None:
        model, tp = self._model, self._setup.ranks.parallel.tp
        req_indices = [span.req_index for span in spans for _ in range(span.length)]
        positions = [span.start + step for span in spans for step in range(span.length)]
        # The first TP rank holds the embeddings of only the lowest tokens.
        token_ids = np.random.default_rng(0).integers(model.vocab_size // tp, size=len(positions))
        packed = upload(pack_tokens(token_ids.tolist(), req_indices, positions), self._device)
        batch = self._state.batch(packed, len(positions), decodes, spans)
        model.logits(model.forward(batch.with_logits_for(spans), self._pages))


def _powers_from(most: int, least: int) -> Iterator[int]:
    """Yield `most`, and then each power of two below it, down to `least`."""
    yield most
    while (most := 1 << (most - 1).bit_length() >> 1) >= least:
        yield most


def tune(
    setup: ResolvedConfig, path: Path, progress: Callable[[str, int, int | None], None]
) -> dict[str, TunedTile]:
    """Add to the table at `path` what one rank of this worker launches, and return the additions.

    `progress` gets a stage, and the numbers of keys done and in all. The file is written after each
    key, so a run that was stopped goes on where it was.
    """
    card, parallel = setup.platform.card, setup.config.parallel
    stored = read_tiles(path, card, triton.__version__) if path.exists() else {}
    write_tiles(path, card, triton.__version__, stored)  # An unwritable path fails before the work.
    check_sizes(Path(setup.config.folder), parallel.tp, parallel.dp)
    tuner = Tuner(stored, TOLERANCES[setup.dtype])
    setup = replace(setup, ranks=first_rank_alone(parallel), tiles=tuner)
    steps = SyntheticSteps(load_model(setup, lambda stage: progress(stage, 0, None)), setup)
    progress("compiling the default tiles", 0, None)
    steps.run()

    def save(key: str) -> None:
        write_tiles(path, card, triton.__version__, tuner.tuned)
        progress(key, len(tuner.tuned) - len(stored), len(tuner.untuned))

    tuner.on_tuned = save
    steps.run()
    return {key: tile for key, tile in tuner.tuned.items() if key not in stored}
