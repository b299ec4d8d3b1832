"""Triton helpers that find, read, rotate and write KV rows, whether plain or packed."""

import functools
from typing import Any, NamedTuple

import torch

from engine.batch import Batch
from engine.kernels.launch import tl, triton
from engine.kernels.operands import SCALE_GROUP, KVCache

# Triton compares each launch's constants with earlier ones, which is quick for the same objects.
constant = functools.lru_cache(maxsize=None, typed=True)(tl.constexpr)


class CacheArgs(NamedTuple):
    """A `KVCache` as one kernel argument. PAGE_STRIDE counts rows, and ROW_STRIDE elements.

    With a PAGE_ROWS of 0 it is an unpaged copy, and `table` has the slot of each request's row 0.
    """

    pages: Any
    table: Any
    TABLE_WIDTH: Any
    PAGE_STRIDE: Any
    PAGE_ROWS: Any
    ROW_STRIDE: Any
    WIDTH: Any
    COARSE: Any
    SCALED: Any
    GROUP: Any
    LARGEST: Any


def cache_args(cache: KVCache, batch: Batch) -> CacheArgs:
    form, table = cache.format, batch.tables[cache.kv_group]
    pages = cache.pages.select(2, cache.layer)
    page_stride = pages.stride(0) // pages.shape[4]
    constants = table.shape[1], page_stride, *pages.shape[3:], form.width, form.coarse
    largest = torch.finfo(form.dtype).max
    return CacheArgs(pages, table, *map(constant, (*constants, form.scaled, SCALE_GROUP, largest)))


@triton.jit
def locate(cache, req_index, at):
    """Return the slots of a request's rows `at`, which must be live."""
    if cache.PAGE_ROWS == 0:
        slots = tl.load(cache.table + req_index) + at
    else:
        table, at = cache.table + req_index.to(tl.int64) * cache.TABLE_WIDTH, at.to(tl.uint32)
        page = tl.load(table + at // cache.PAGE_ROWS)
        slots = page * cache.PAGE_STRIDE + (at % cache.PAGE_ROWS).to(tl.int32)
    return slots


@triton.jit
def locate_listed(cache, req_index, chosen, steps, end):
    """Return the slots of rows `steps`, or of those that `chosen` lists there.

    Steps from `end` on repeat the last row, since a masked NaN would still spoil a sum. If there
    is no row, the slots are some of the request's, and must not be read.
    """
    at = tl.maximum(0, tl.minimum(steps, end - 1))
    if chosen is not None:
        at = tl.load(chosen + at, at < end, other=0)
    return locate(cache, req_index, at)


@triton.jit
def address(cache, slots):
    return cache.pages + slots.to(tl.int64) * cache.ROW_STRIDE


@triton.jit
def load_rows(cache, slots, dtype: tl.constexpr, BLOCK: tl.constexpr, first=0):
    """Load BLOCK channels of some rows, with zeros past the rows' end.

    They begin at `first`, which is a multiple of BLOCK and of the scales' group.
    """
    WIDTH: tl.constexpr = cache.WIDTH
    COARSE: tl.constexpr = cache.COARSE
    rows, channels = address(cache, slots)[:, None], first + tl.arange(0, BLOCK)[None, :]
    if COARSE == 0:
        values = tl.load(rows + channels, channels < WIDTH, other=0.0).to(dtype)
    else:
        GROUP: tl.constexpr = min(cache.GROUP, BLOCK)
        rows, lanes = rows[:, :, None], tl.arange(0, GROUP)[None, None, :]
        groups = first // GROUP + tl.arange(0, BLOCK // GROUP)[None, :, None]
        channels = groups * GROUP + lanes
        if cache.SCALED:
            # An exponent is loaded with the word around it, since one byte cannot be prefetched.
            byte = 2 * WIDTH - COARSE + groups
            words = rows.to(tl.pointer_type(tl.int32)) + byte // 4
            exponents = tl.load(words, groups * GROUP < COARSE, other=0) >> byte % 4 * 8 & 255
        values = tl.load(rows + channels, channels < COARSE, other=0.0).to(tl.float32)
        if cache.SCALED:
            values *= (exponents << 23).to(tl.float32, bitcast=True)
        if cache.pages.dtype.element_ty == tl.float8e4b8 and dtype == tl.bfloat16:
            # gfx942 would round in software, and these products have no bits to round away.
            values = values.to(dtype, fp_downcast_rounding="rtz")
        else:
            values = values.to(dtype)
        if COARSE < WIDTH:
            # The fine channels fill at most a group, so each has a lane to itself.
            at = lanes if COARSE % GROUP == 0 else (lanes + GROUP - COARSE % GROUP) % GROUP
            fine = (rows + COARSE).to(tl.pointer_type(tl.bfloat16)) + at
            wanted = at < tl.where(first + BLOCK > COARSE, WIDTH - COARSE, 0)
            fine = tl.load(fine, wanted, other=0.0).to(dtype)
            values = tl.where((channels >= COARSE) & (channels < WIDTH), fine, values)
        values = tl.reshape(values, (slots.shape[0], BLOCK))
    return values


@triton.jit
def rotated(values, cos, sin, width, PAIRS: tl.constexpr, INVERSE: tl.constexpr):
    """Rotate the last PAIRS pairs among the first `width` channels of `values` [heads, channels].

    `cos` and `sin` point at the token's own, or as [heads, 1] at each head's.
    """
    HALF: tl.constexpr = values.shape[1] // 2
    pairs = tl.arange(0, HALF)[None, :] - (width // 2 - PAIRS)
    turning = (pairs >= 0) & (pairs < PAIRS)
    cosine = tl.load(cos + pairs, turning, other=1.0)
    sine = tl.load(sin + pairs, turning, other=0.0)
    if INVERSE:
        sine = -sine
    even, odd = tl.split(tl.reshape(values, (values.shape[0], HALF, 2)))
    return tl.reshape(tl.join(even * cosine - odd * sine, odd * cosine + even * sine), values.shape)


@triton.jit
def store_row(cache, slot, values):
    WIDTH: tl.constexpr = cache.WIDTH
    COARSE: tl.constexpr = cache.COARSE
    BLOCK: tl.constexpr = values.shape[0]
    row, channels = address(cache, slot), tl.arange(0, BLOCK)
    if COARSE == 0:
        tl.store(row + channels, values, channels < WIDTH)
    else:
        codes = tl.where(channels < COARSE, values, 0.0)
        if cache.SCALED:
            GROUP: tl.constexpr = min(cache.GROUP, BLOCK)
            groups, coarse = tl.arange(0, BLOCK // GROUP), codes.reshape(BLOCK // GROUP, GROUP)
            needed = tl.div_rn(tl.maximum(tl.max(tl.abs(coarse), axis=1), 1e-4), cache.LARGEST)
            exponents = (needed.to(tl.int32, bitcast=True) + 0x7FFFFF) >> 23
            coarse *= ((254 - exponents) << 23).to(tl.float32, bitcast=True)[:, None]
            codes = coarse.reshape(BLOCK)
            scales = (row + 2 * WIDTH - COARSE).to(tl.pointer_type(tl.uint8)) + groups
            tl.store(scales, exponents, groups * GROUP < COARSE)
        tl.store(row + channels, codes.to(row.dtype.element_ty), channels < COARSE)
        fine = (row - COARSE).to(tl.pointer_type(tl.bfloat16)) + channels
        tl.store(fine, values, (channels >= COARSE) & (channels < WIDTH))
