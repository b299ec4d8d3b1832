"""Decides which sliding windows stay cached.

A prompt can reuse a prefix only where the windows at its end were kept: at a resume point. One
such point takes as much memory as some 1,300 tokens of DeepSeek-V4's other state, so most must go.
Each gets a value, the tokens of recomputing that it may save, and the cheapest is evicted first.
A window without a value stays only until its pages are wanted.

Windows are kept where the next prompt is likely to resume:

- The last block of a conversation's latest prompt serves its next turn, and is worth 16 times the
  prompt's length. The last block of an answer is worth 16 times the answer's.
- The block before a prompt's last serves a chat template that rewrites the last tokens, and is
  worth the prompt's length.
- The block where a prompt parted from an earlier one serves a shared system prompt, a subagent or a
  rewind, and is worth the distance to the point before it.
- A block every 32,768 tokens (8,192 for other models than V4) serves any other rewind, and is worth
  that interval.

Windows with a value follow GreedyDual: the cheapest goes first, and every eviction ages the rest.
So a busy conversation does not push out one that pauses, nor a flood of short prompts a long one.

A system prompt gets its point from the second conversation that uses it. That one is a hit too,
unless the pool has needed the first one's window meanwhile.

A pool has room for one resume point in 8,192 tokens, and for up to 256 more, one in 512 tokens,
while it is small. Windows that running requests leave unused hold further ones. A conversation
needs one point, or two if it resumes after its answer.

Where the choices of a request part within one block, only the first keeps that block's window.

A handoff brings the window of the prompt's last block along, so the decode worker can resume there
too. With the MTP module, a block's state depends on the token after it, which its hash therefore
covers.
"""

from collections.abc import Iterable, Iterator, Sequence

from engine.core.prefix_cache import CachedBlocks
from protocol.layout import KVCacheGroup, prefix_block, prefix_rule

# The next turn is far likelier to resume at a conversation's end than anywhere before it.
END_WEIGHT = 16


class ResumePoints:
    """Gives cached windows their values. A point is named by the number of blocks before it."""

    def __init__(self, kv_groups: Sequence[KVCacheGroup], windows: CachedBlocks) -> None:
        self._block = prefix_block(kv_groups)
        self._window_blocks = prefix_rule(kv_groups).window_blocks
        interval = min(s.retention.interval for s in kv_groups if s.keep_tokens is not None)
        self._interval = max(1, interval // self._block)
        self._windows = windows
        # These resume points keep their value, however their conversation goes on.
        self._lasting: dict[bytes, int] = {}
        # These end a prompt or an answer, and lose their value once a later turn has passed them.
        self._ends: dict[bytes, int] = {}
        windows.watchers.append(self._forget)

    def reached(self, hashes: list[bytes], point: int, matched: int, prompt_end: int) -> None:
        """Value the point that a sequence has just computed, or resumes from.

        The sequence shares its first `matched` blocks with earlier ones, and `prompt_end` is the
        last point in its prompt.
        """
        if point % self._interval == 0:
            self._keep(hashes, point, self._interval)
        if point == matched:
            self._keep(hashes, point, self._blocks_since_last_kept(hashes, point))
        if point == prompt_end:
            self._end_prompt(hashes, point)
        elif point > prompt_end:
            self._extend_answer(hashes, point, prompt_end)

    def _keep(self, hashes: list[bytes], point: int, blocks_saved: int) -> None:
        for block_hash in self._window(hashes, point):
            value = max(blocks_saved * self._block, self._lasting.get(block_hash, 0))
            self._lasting[block_hash] = value
            self._revalue(block_hash)

    def _blocks_since_last_kept(self, hashes: list[bytes], point: int) -> int:
        earlier = reversed(range(point - self._window_blocks))
        return point - 1 - next((i for i in earlier if hashes[i] in self._lasting), -1)

    def _end_prompt(self, hashes: list[bytes], point: int) -> None:
        for block_hash in filter(self._ends.__contains__, hashes[:point]):
            self._set_end(block_hash, 0)
        # A chat template may rewrite a prompt's last tokens, so the point before it is kept too.
        for block_hash in self._window(hashes, point - 1):
            self._set_end(block_hash, point * self._block)
        for block_hash in self._window(hashes, point):
            self._set_end(block_hash, END_WEIGHT * point * self._block)

    def _extend_answer(self, hashes: list[bytes], point: int, prompt_end: int) -> None:
        """An answer can stop at any token, so its latest point always counts as its end."""
        self._set_end(hashes[point - 1], END_WEIGHT * (point - prompt_end) * self._block)
        passed = point - 1 - self._window_blocks
        if passed >= prompt_end:
            self._set_end(hashes[passed], 0)

    def _set_end(self, block_hash: bytes, value: int) -> None:
        if block_hash in self._windows.pages_of:
            if value:
                self._ends[block_hash] = value
            else:
                self._ends.pop(block_hash, None)
            self._revalue(block_hash)

    def _window(self, hashes: list[bytes], point: int) -> Iterator[bytes]:
        """Yield the cached blocks that the windows at a point lie in."""
        blocks = hashes[max(0, point - self._window_blocks) : point]
        return filter(self._windows.pages_of.__contains__, blocks)

    def _revalue(self, block_hash: bytes) -> None:
        value = max(self._lasting.get(block_hash, 0), self._ends.get(block_hash, 0))
        self._windows.set_value(block_hash, value)

    def _forget(self, hashes: Iterable[bytes], stored: bool) -> None:
        for block_hash in hashes:
            self._lasting.pop(block_hash, None)
            self._ends.pop(block_hash, None)
