"""A long list of pages is counted by NumPy, with the same result as one page at a time."""

import random

import pytest

from engine.core.page_pool import MANY_PAGES, PagePool

TOTAL = 4 * MANY_PAGES


def pool_with_cached_pages():
    pool = PagePool(TOTAL, lambda hashes: pool.uncache(list(map(int, hashes))), pages_per_block=1)
    pages = pool.allocate(TOTAL)
    for page in pages:
        pool.cache([page], [b"%d" % page])
    pool.release(pages)
    return pool


@pytest.mark.parametrize("seed", range(3))
def test_long_lists_with_repeats_leave_the_same_counts_and_order_of_eviction(seed):
    draws, at_once, singly = random.Random(seed), pool_with_cached_pages(), pool_with_cached_pages()
    held = []
    for holds in True, True, False, True, True, False, False, False:
        if holds:
            held.append(pages := draws.choices(range(TOTAL), k=2 * MANY_PAGES))
            at_once.add_refs(pages)
            for page in pages:
                singly.add_refs([page])
        else:
            at_once.release(pages := held.pop(draws.randrange(len(held))))
            for page in reversed(pages):
                singly.release([page])
        expected = [sum(pages.count(page) for pages in held) for page in range(TOTAL)]
        assert list(map(at_once.ref_count, range(TOTAL))) == expected
        assert at_once.counts() == singly.counts()
    assert at_once.allocate(TOTAL) == singly.allocate(TOTAL)


def test_a_page_that_a_long_list_releases_once_too_often_is_named():
    pool = pool_with_cached_pages()
    pool.add_refs([*range(TOTAL)] * 2)
    with pytest.raises(RuntimeError, match="page 7 was released more often"):
        pool.release([*range(TOTAL), 7, 7])


@pytest.mark.parametrize(("count", "evicted"), [(1, 1), (4, 1), (5, 2), (17, 5), (32, 8)])
def test_no_more_blocks_are_evicted_than_needed(count, evicted):
    def evict(hashes):
        for name in dict.fromkeys(hashes):
            pool.uncache(blocks.pop(name))

    pool = PagePool(32, evict, pages_per_block=4)
    pages = pool.allocate(32)
    blocks = {b"%d" % block: pages[block::8] for block in range(8)}  # Their pages alternate.
    for name, own in blocks.items():
        pool.cache(own, [name] * 4)
    pool.release(pages)
    assert len(pool.allocate(count)) == count
    assert list(blocks) == [b"%d" % block for block in range(8 - evicted)]
