"""A long list of pages is counted by NumPy, with the same result as one page at a time."""

import random

import pytest

from engine.core.page_pool import MANY_PAGES, PagePool

TOTAL = 4 * MANY_PAGES


def pool_with_cached_pages():
    pool = PagePool(TOTAL, evict=lambda block_hash: pool.uncache(int(block_hash)))
    pages = pool.allocate(TOTAL)
    for page in pages:
        pool.cache(page, b"%d" % page)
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
