"""What a pool's pages hold: in each row, a stamp of the salt and of every token up to that row.

So a step knows exactly what each row that it reads must hold. It finds the rows as a GPU does, by
the page tables that the scheduler has sent.
"""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from benchmarks.simulator.faults import Violation
from engine.core.scheduler_output import PENDING_TOKEN, SchedulerOutput
from protocol.layout import PageRows, PoolLayout

VOCAB_SIZE = 256  # Python shares the objects of small integers, which keeps long prompts cheap.
ANSWER_TOKEN = 0  # A memory that keeps no contents gives this answer.
_PRIME = (1 << 61) - 1

Rows = Sequence[Sequence[PageRows]]
Contents = list[list[list[int]]]  # It goes by KV group, then by page, then by row.


def stamp(stamps: list[int], tokens: Iterable[int]) -> list[int]:
    """Add a stamp for each token. The first of the list is the salt's."""
    last = stamps[-1]
    stamps += [last := (last * 1_000_003 + token + 1) % _PRIME for token in tokens]
    return stamps


def salt_stamp(salt: str) -> list[int]:
    return [1 + zlib.crc32(salt.encode())]


def next_token(stamps: list[int], sampling_key: int) -> int:
    return (stamps[-1] + sampling_key) % (VOCAB_SIZE - 5)


@dataclass(slots=True)
class _Request:
    """What a runner keeps at one request index."""

    stamps: list[int]
    sampling_key: int
    tables: list[list[int]]
    sampled: int = 0


class Memory:
    """A pool that keeps no contents, which is enough to count hits in long conversations."""

    def __init__(self, layout: PoolLayout) -> None:
        self._kv_groups = layout.kv_groups

    def run(self, plan: SchedulerOutput, admitted: list[tuple[str, list[int]]]) -> list[int]:
        """Run a step, and return its tokens. Each new request comes with its salt and tokens."""
        return [ANSWER_TOKEN] * len(plan.sampled)

    def read(self, rows: Rows) -> Contents:
        return [[] for _ in rows]

    def write(self, rows: Rows, contents: Contents) -> None:
        pass


class CheckedMemory(Memory):
    """A pool in which every row that a step reads must hold what its sequence put there."""

    def __init__(self, layout: PoolLayout) -> None:
        super().__init__(layout)
        sizes = zip(layout.kv_groups, layout.pages, strict=True)
        self._pages = [[[0] * group.rows_per_page for _ in range(n)] for group, n in sizes]
        self._requests: dict[int, _Request] = {}

    def run(self, plan: SchedulerOutput, admitted: list[tuple[str, list[int]]]) -> list[int]:
        for new, (salt, tokens) in zip(plan.new_requests, admitted, strict=True):
            stamps, tables = stamp(salt_stamp(salt), tokens), [[0] for _ in self._kv_groups]
            self._requests[new.req_index] = _Request(stamps, new.sampling_key, tables)
        for group, index, first, pages in plan.table_writes:
            table = self._requests[index].tables[group]
            table += [0] * (first - len(table))
            table[first : first + len(pages)] = pages
        for group, source, target in plan.copies:
            self._pages[group][target][:] = self._pages[group][source]
        following, offset = [], 0
        for index, start, count in zip(plan.req_indices, plan.starts, plan.counts, strict=True):
            request, tokens = self._requests[index], plan.token_ids[offset : offset + count]
            offset += count
            del request.stamps[start + 1 :]
            stamp(request.stamps, [request.sampled] if tokens[0] == PENDING_TOKEN else tokens)
            self._attend(request, start, start + count)
            request.sampled = next_token(request.stamps, request.sampling_key)
            following.append(request.sampled)
        return [following[entry] for entry in plan.sampled]

    def read(self, rows: Rows) -> Contents:
        return [
            [pages[part.page][: part.rows] for part in parts]
            for pages, parts in zip(self._pages, rows, strict=True)
        ]

    def write(self, rows: Rows, contents: Contents) -> None:
        for pages, parts, values in zip(self._pages, rows, contents, strict=True):
            for part, new in zip(parts, values, strict=True):
                pages[part.page][: part.rows] = new

    def _attend(self, request: _Request, start: int, end: int) -> None:
        """Check the rows that the token at `start` reads, and write those up to `end`."""
        for group, pages, table in zip(self._kv_groups, self._pages, request.tables, strict=True):
            size, live = group.rows_per_page, group.live_rows(start)
            expected = request.stamps[group.tokens_per_row :: group.tokens_per_row]
            first, skipped = divmod(live.start, size)
            found: list[int] = []
            for page in table[first : -(-live.stop // size)]:
                found += pages[page]
            if found[skipped : skipped + len(live)] != expected[live.start : live.stop]:
                raise Violation(f"token {start} read rows of {group.name} that are not its own")
            for row in range(live.stop, end // group.tokens_per_row):
                pages[table[row // size]][row % size] = expected[row]
