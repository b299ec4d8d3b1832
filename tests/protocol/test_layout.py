from protocol.layout import KVCacheGroup, layout_for_tokens

SHAPE = {"heads": 1, "layers": 1, "parts": 1, "row_bytes": 4, "rows_per_page": 16}
EVERYTHING = KVCacheGroup(name="kv", **SHAPE)
WINDOW = KVCacheGroup(name="window", keep_tokens=32, **SHAPE)  # 4 pages for each sequence


def pages(kv_groups, tokens):
    return layout_for_tokens(kv_groups, tokens, max_num_seqs=256, max_num_batched_tokens=160).pages


def test_windows_take_no_more_pages_than_the_tokens_have():
    assert pages([EVERYTHING, WINDOW], 1024) == (64, 64)


def test_the_room_for_windows_keeps_growing_with_a_large_pool_but_stays_a_small_share():
    (_, small), (everything, large) = (pages([EVERYTHING, WINDOW], n << 20) for n in (8, 16))
    assert large - small == 2048  # A window of two pages for every 8,192 tokens.
    assert large < everything / 100


def test_a_model_with_only_windows_gives_them_the_whole_pool():
    assert pages([WINDOW], 1024 * 2048) == (131072,)
