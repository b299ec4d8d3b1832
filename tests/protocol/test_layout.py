from protocol.layout import Stream, layout_for_tokens

SHAPE = {"heads": 1, "layers": 1, "parts": 1, "row_bytes": 4, "rows_per_page": 16}
EVERYTHING = Stream(name="kv", **SHAPE)
WINDOW = Stream(name="window", keep_tokens=32, **SHAPE)  # 4 pages for each sequence


def pages(streams, tokens):
    return layout_for_tokens(streams, tokens, max_num_seqs=256, max_num_batched_tokens=160).pages


def test_windows_take_a_share_that_grows_with_the_pool_up_to_a_full_batch():
    assert pages([EVERYTHING, WINDOW], 1024) == (64, 64)
    assert pages([EVERYTHING, WINDOW], 8 * 2048) == (1024, 2 * (16 * 4 + 10))
    assert pages([EVERYTHING, WINDOW], 64 * 2048) == (8192, 2 * (64 * 4 + 10))
    assert pages([EVERYTHING, WINDOW], 1024 * 2048) == (131072, 2 * (256 * 4 + 10))


def test_a_model_with_only_windows_gives_them_the_whole_pool():
    assert pages([WINDOW], 1024 * 2048) == (131072,)
