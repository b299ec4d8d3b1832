"""What the device remembers of each running sequence, in buffers that never move."""

import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from engine.batch import Batch, Span, staged, upload
from engine.core.scheduler_output import PENDING_TOKEN, SchedulerOutput
from engine.models.drafter import Anchors
from protocol.layout import KVCacheGroup

# A request's settings are temperature, top_p and min_p as float32, top_k, and its sampling key.
SETTINGS = struct.Struct("<fffiq")
SETTINGS_WORDS = SETTINGS.size // 4
# Dividing by a smaller temperature overflows, and would pick the same token.
GREEDY_BELOW = 1e-5
# A longer run of a page table gets a copy of its own, which is quicker than indexing each entry.
MOST_SCATTERED_PAGES = 1024


class RequestState:
    """Each running request's sampling settings, page tables, last token and drafts, by index.

    The settings, the drafts and the tables share one buffer, so that one scatter updates them all.
    """

    def __init__(
        self,
        kv_groups: Sequence[KVCacheGroup],
        max_num_seqs: int,
        max_model_len: int,
        device: torch.device,
        speculative_tokens: int = 0,
    ) -> None:
        self.padding_index = max_num_seqs  # A graph's padding tokens point at this spare index.
        self._most_drafts = speculative_tokens
        # Drafts lie in a ring by their position. It spans the step in flight and the next one.
        self._ring = 2 * (speculative_tokens + 1)
        widths = [SETTINGS_WORDS, self._ring, *(g.pages_for(max_model_len) for g in kv_groups)]
        sizes = [-(-(max_num_seqs + 1) * width // 4) * 4 for width in widths]
        self._words = torch.zeros(sum(sizes), dtype=torch.int32, device=device)
        self.settings, self._drafts, *self.tables = (
            part[: (max_num_seqs + 1) * width].view(max_num_seqs + 1, width)
            for part, width in zip(self._words.split(sizes), widths, strict=True)
        )
        self.last_tokens = torch.zeros(max_num_seqs + 1, dtype=torch.int32, device=device)
        # With speculation, this many tokens are computed and accepted. The last token comes next.
        self._lengths = torch.zeros_like(self.last_tokens)

    def update(self, plan: SchedulerOutput) -> None:
        words: dict[int, int] = {}  # The last write must win, which a scatter does not promise.
        for req_index, sampling, sampling_key in plan.new_requests:
            temperature = sampling.temperature if sampling.temperature >= GREEDY_BELOW else 0.0
            packed = SETTINGS.pack(
                temperature, sampling.top_p, sampling.min_p, sampling.top_k, sampling_key
            )
            words.update(enumerate(memoryview(packed).cast("i"), req_index * SETTINGS_WORDS))
        for kv_group, req_index, first, pages in plan.table_writes:
            table = self.tables[kv_group]
            width = table.shape[1]
            if first + len(pages) > width:
                raise IndexError(f"a page table has {width} entries, not {first + len(pages)}")
            start = int(table.storage_offset()) + req_index * width + first
            if len(pages) <= MOST_SCATTERED_PAGES:
                words.update(enumerate(pages, start))
                continue
            self._scatter(words)  # These writes came first, so they must land first.
            run = self._words[start : start + len(pages)]
            run.copy_(staged(pages, run.device), non_blocking=True)
        ring, drafts_at = self._ring, int(self._drafts.storage_offset())
        for req_index, first, token_ids in plan.guesses:
            row = drafts_at + req_index * ring
            words.update((row + at % ring, token) for at, token in enumerate(token_ids, first))
        self._scatter(words)

    def _scatter(self, words: dict[int, int]) -> None:
        """Write these words on the device, and empty the dictionary."""
        if words:
            indexes, values = upload([list(words), list(words.values())], self._words.device)
            self._words.index_copy_(0, indexes.long(), values)
            words.clear()

    def advance(self, anchors: Anchors) -> None:
        """Let sequences go on from the positions that a step has accepted."""
        req_indices = anchors.req_indices.long()
        self.last_tokens.index_copy_(0, req_indices, anchors.token_ids)
        self._lengths.index_copy_(0, req_indices, anchors.positions + 1)

    def keep_drafts(self, anchors: Anchors, token_ids: Tensor) -> None:
        """Keep [sequence, draft] for the next step. They follow the token sampled at the anchor."""
        ahead = torch.arange(2, 2 + token_ids.shape[1], device=token_ids.device)
        cells = self._cells(anchors.req_indices[:, None], anchors.positions[:, None] + ahead)
        self._drafts.view(-1).index_copy_(0, cells.flatten(), token_ids.flatten())

    def resolve(self, decodes: Tensor) -> None:
        """Put the true positions and the drafts into the decodes of `pack_tokens`, in place."""
        token_ids, req_indices, positions = decodes
        nth_draft = PENDING_TOKEN - token_ids
        true_positions = self._lengths.index_select(0, req_indices) + nth_draft
        torch.where(nth_draft >= 0, true_positions, positions, out=positions)
        drafts = self._drafts.view(-1).index_select(0, self._cells(req_indices, positions))
        torch.where(nth_draft > 0, drafts, token_ids, out=token_ids)

    def _cells(self, req_indices: Tensor, positions: Tensor) -> Tensor:
        return torch.add(positions % self._ring, req_indices, alpha=self._ring)

    def batch(self, packed: Tensor, count: int, decodes: int, spans: Sequence[Span]) -> Batch:
        """Unpack `pack_tokens`, putting in the tokens that the host has not read yet."""
        token_ids, req_indices, positions = packed[:, :count]
        if decodes:
            last = self.last_tokens.index_select(0, req_indices)
            token_ids = torch.where(token_ids == PENDING_TOKEN, last, token_ids)
        return Batch(
            token_ids, req_indices, positions, self.tables, decodes, spans, self._most_drafts
        )
