import itertools

import numpy as np
import pytest
from msgspec.structs import replace

from hardware.checksums import start_checksums
from hardware.memory import allocate_pool
from protocol.layout import KVCacheGroup, PageRows, PoolLayout
from transport.peer import wait_for

KV_GROUP = KVCacheGroup(name="kv", heads=2, layers=2, parts=2, row_bytes=8, rows_per_page=4)
LAYOUT = PoolLayout((KV_GROUP,), (3,))
LISTED = PageRows(1, 5, 2)  # rows 1 and 2 of its page


class Pages:
    def __init__(self):
        self.pool = allocate_pool(LAYOUT.nbytes, None)
        self.pool.write(0, np.random.default_rng(0).bytes(LAYOUT.nbytes))
        # [page, head, layer, part, row, byte]
        self.bytes = self.pool.array[: 3 * KV_GROUP.page_bytes].reshape(3, 2, 2, 2, 4, 8)

    def sums(self, *rows):
        [sums] = wait_for(start_checksums(self.pool, LAYOUT, [rows]).poll, 0)
        return np.frombuffer(sums, np.uint64).tolist()


@pytest.fixture
def pages():
    return Pages()


def test_a_flipped_bit_changes_its_heads_sum_if_and_only_if_its_row_is_listed(pages):
    before = pages.sums(LISTED)
    for place, bit in itertools.product(np.ndindex(pages.bytes.shape[1:]), range(8)):
        pages.bytes[1][place] ^= 1 << bit
        changed = [head for head, value in enumerate(pages.sums(LISTED)) if value != before[head]]
        assert changed == ([place[0]] if place[3] in (1, 2) else [])
        pages.bytes[1][place] ^= 1 << bit


@pytest.mark.parametrize("axis", [0, 1, 2], ids=["layers", "parts", "rows"])
def test_swaps_change_the_sum(pages, axis):
    before = pages.sums(LISTED)
    pages.bytes[1, 0] = np.flip(pages.bytes[1, 0], axis)
    assert pages.sums(LISTED)[0] != before[0]


def test_swapped_words_a_zeroed_layer_and_flipped_signs_change_the_sum(pages):
    seen = [pages.sums(LISTED)[0]]
    pages.bytes[1, 0] = np.roll(pages.bytes[1, 0], 4, axis=-1)
    seen.append(pages.sums(LISTED)[0])
    pages.bytes[1, 0, ..., 3::4] ^= 0x80
    seen.append(pages.sums(LISTED)[0])
    pages.bytes[1, 0, 1] = 0
    seen.append(pages.sums(LISTED)[0])
    assert len(set(seen)) == 4


def test_sums_follow_the_position_and_not_the_page_or_head(pages):
    pages.bytes[2] = pages.bytes[1, ::-1]
    assert pages.sums(replace(LISTED, page=2)) == pages.sums(LISTED)[::-1]
    assert not set(pages.sums(replace(LISTED, first_row=9))) & set(pages.sums(LISTED))


def test_the_sums_of_several_calls_concatenate(pages):
    whole = PageRows(0, 8, 4)
    assert pages.sums(LISTED, whole) == pages.sums(LISTED) + pages.sums() + pages.sums(whole)
