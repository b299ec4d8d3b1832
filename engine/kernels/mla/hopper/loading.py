"""The warps that bring tiles of latent rows into shared memory, in bfloat16."""

from engine.kernels.deepseek_v4.rows import address, locate_listed
from engine.kernels.mla.hopper.pipeline import async_load, gl, gluon, signal, wait

# A tile has this many heads, and as many rows.
BLOCK, QUARTER = gl.constexpr(64), gl.constexpr(16)
LATENT, ROTATED = gl.constexpr(512), gl.constexpr(64)
# This widens the eight FP8 codes in $4, two at a time. A code is extended by its sign, and shifted
# to where bfloat16 keeps the same bits. That reads as 2**-120 times its value, which the last step
# undoes. Hopper has no instruction that converts FP8 to bfloat16.
WIDENING_CODE = gl.constexpr(
    "{ .reg .b32 codes<2>, unit; mov.b64 {codes0, codes1}, $4; mov.b32 unit, 0x7b807b80;\n"
    + "".join(
        f"prmt.b32 ${pair}, codes{pair // 2}, 0, {('0x9180', '0xb3a2')[pair % 2]};\n"
        f"shl.b32 ${pair}, ${pair}, 4; and.b32 ${pair}, ${pair}, 0x87f087f0;\n"
        f"mul.bf16x2 ${pair}, ${pair}, unit;\n"
        for pair in range(4)
    )
    + "}"
)


@gluon.jit
def start_copy(tile, starts):
    """Copy a row to `tile` from each of `starts` [row, 1], by the next `finish_copies`."""
    channels = gl.arange(0, tile.shape[1], gl.SliceLayout(0, starts.type.layout))
    async_load(tile, starts + channels[None, :])


@gluon.jit
def finish_copies():
    gl.nvidia.hopper.async_copy.commit_group()
    gl.nvidia.hopper.async_copy.wait_group(0)


@gluon.jit
def _load_plain(tiles, events, split, cache, req_index, chosen):
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    steps = split.first + gl.arange(0, BLOCK, gl.SliceLayout(1, layout))
    slots = locate_listed(cache, req_index, chosen, steps, split.end)
    for turn in range(split.turns):
        starts = address(cache, slots)[:, None]
        wait(events.free, turn - 2)
        start_copy(tiles.rows.index(turn & 1), starts)
        start_copy(tiles.rope_keys.index(turn & 1), starts + LATENT)
        steps += split.stride
        slots = locate_listed(cache, req_index, chosen, steps, split.end)
        finish_copies()
        signal(events.loaded, turn)


@gluon.jit
def _locate_quarters(cache, req_index, chosen, steps, end):
    slots = ()
    for quarter in gl.static_range(4):
        found = locate_listed(cache, req_index, chosen, steps + quarter * QUARTER, end)
        slots += (found,)  # type: ignore[assignment]
    return slots


@gluon.jit
def _fetch(cache, slots):
    """Load packed rows as words of eight codes or exponents, or each would take a register."""
    rows = address(cache, slots)[:, None].to(gl.pointer_type(gl.int64))
    words = gl.arange(0, LATENT // 8, gl.SliceLayout(0, rows.type.layout))[None, :]
    return gl.load(rows + words), gl.load(rows + (LATENT + 2 * ROTATED) // 8)


@gluon.jit
def _widen(cache, codes, exponents):
    words = gl.arange(0, LATENT // 8, gl.SliceLayout(0, codes.type.layout))[None, :]
    exponents = (exponents >> words // (cache.GROUP // 8) * 8 & 255).to(gl.int16)
    scales = (exponents << 7).to(gl.bfloat16, bitcast=True)[:, :, None]
    # Eight neighbouring channels get the same word, and one call widens them all.
    codes = codes[:, :, None].broadcast_to([QUARTER, LATENT // 8, 8])
    values = gl.inline_asm_elementwise(
        WIDENING_CODE, "=r,=r,=r,=r,l,l,l,l,l,l,l,l", [codes], gl.bfloat16, is_pure=True, pack=8
    )
    return (values * scales).reshape([QUARTER, LATENT])


@gluon.jit
def _load_packed(tiles, events, split, cache, req_index, chosen):
    """The next tile waits in registers. Each quarter is fetched anew as soon as it is widened."""
    layout: gl.constexpr = gl.BlockedLayout([1, 1, 8], [4, 8, 1], [4, 1, 1], [2, 1, 0])
    # Packed rows are aligned to 8 bytes, so a thread copies four rotated channels at a time.
    # Triton must be told so, since it knows only whether a layer's pages are aligned to 16.
    copying: gl.constexpr = gl.SliceLayout(1, gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0]))
    steps = split.first + gl.arange(0, QUARTER, gl.SliceLayout(1, gl.SliceLayout(2, layout)))
    slots, fetched = _locate_quarters(cache, req_index, chosen, steps, split.end), ()
    for quarter in gl.static_range(4):
        fetched += (_fetch(cache, slots[quarter]),)  # type: ignore[assignment]
    for turn in range(split.turns):
        steps += split.stride
        next_slots, next_fetched = _locate_quarters(cache, req_index, chosen, steps, split.end), ()
        rows, rope_keys = tiles.rows.index(turn & 1), tiles.rope_keys.index(turn & 1)
        wait(events.free, turn - 2)
        for quarter in gl.static_range(4):
            starts = address(cache, gl.convert_layout(slots[quarter], copying))[:, None] + LATENT
            rotated = gl.multiple_of(starts.to(gl.pointer_type(gl.bfloat16)), [8, 8])
            start_copy(rope_keys.slice(quarter * QUARTER, QUARTER), rotated)
        for quarter in gl.static_range(4):
            rows.slice(quarter * QUARTER, QUARTER).store(_widen(cache, *fetched[quarter]))
            next_fetched += (_fetch(cache, next_slots[quarter]),)  # type: ignore[assignment]
        finish_copies()
        signal(events.loaded, turn)
        slots, fetched = next_slots, next_fetched


@gluon.jit
def load_tiles(tiles, events, split, cache, req_index, chosen):
    if cache.COARSE == 0:
        _load_plain(tiles, events, split, cache, req_index, chosen)
    elif split.turns > 0:  # A padding token has no row to fetch.
        _load_packed(tiles, events, split, cache, req_index, chosen)
