"""Triton kernels that copy and sum pool memory.

Both take a table of absolute addresses, because a peer's pool is not a tensor in this process.
Their references are in copies.py and checksums.py.
"""

# mypy: disable-error-code="name-defined,no-untyped-def"

from typing import Any

from hardware.vendor import triton_modules

triton, tl = triton_modules()

COPY_BLOCK_BYTES = 16384
SUM_BLOCK_WORDS = 1024
# Where every address and length is a multiple of this, the kernels use their widest loads.
VECTOR_BYTES = 16
MOST_PROGRAMS = 1 << 17


@triton.jit(do_not_specialize=["rows", "teams", "lanes"])
def copy_kernel(table, rows, teams, lanes, ALIGN: tl.constexpr, BLOCK: tl.constexpr):
    """Each row of the table is (source, target, bytes). Teams of `lanes` programs take turns."""
    for index in range(tl.program_id(0) // lanes, rows, teams):
        row = table + index * 3
        source = tl.multiple_of(tl.load(row).to(tl.pointer_type(tl.uint8)), ALIGN)
        target = tl.multiple_of(tl.load(row + 1).to(tl.pointer_type(tl.uint8)), ALIGN)
        length = tl.load(row + 2) // ALIGN * ALIGN
        start = (tl.program_id(0) % lanes).to(tl.int64) * BLOCK
        while start < length:
            offsets = start + tl.arange(0, BLOCK)
            inside = offsets < length
            tl.store(target + offsets, tl.load(source + offsets, inside), inside)
            start += lanes.to(tl.int64) * BLOCK


@triton.jit
def _mix(index):
    mixed = (index.to(tl.uint64) + 1) * 0x2545F4914F6CDD1D
    mixed = (mixed ^ (mixed >> 32)) * 0x5851F42D4C957F2D
    return mixed ^ (mixed >> 32)


@triton.jit(do_not_specialize=["heads", "planes", "plane_words", "row_words"])
def checksum_kernel(
    table, sums, heads, planes, plane_words, row_words, ALIGN: tl.constexpr, BLOCK: tl.constexpr
):
    """Each row of the table is (address, first row, rows), and one program sums each head."""
    row = table + tl.program_id(0) // heads * 3
    stride = plane_words.to(tl.int64) // (ALIGN // 4) * (ALIGN // 4)
    source = tl.multiple_of(tl.load(row).to(tl.pointer_type(tl.uint32)), ALIGN)
    source += tl.program_id(0) % heads * planes * stride
    first_word = tl.load(row + 1) * row_words
    count = tl.load(row + 2) * row_words // (ALIGN // 4) * (ALIGN // 4)
    total = tl.zeros([BLOCK], tl.uint64)
    for start in range(0, count, BLOCK):
        words = start + tl.arange(0, BLOCK)
        across_planes = tl.zeros([BLOCK], tl.uint64)
        for plane in range(planes):
            plane_key = _mix(tl.full([], -2, tl.int64) - plane).to(tl.uint32) | 1
            values = tl.load(source + plane * stride + words, words < count, 0)
            across_planes += values.to(tl.uint64) * plane_key.to(tl.uint64)
        total += across_planes * (_mix(first_word + words) | 1)
    tl.store(sums + tl.program_id(0), tl.sum(total).to(tl.int64))


def launch_copy(table: Any, longest: int, aligned: bool, most_programs: int) -> None:
    rows, align = len(table), VECTOR_BYTES if aligned else 1
    lanes = min(-(-longest // COPY_BLOCK_BYTES), -(-most_programs // rows))
    teams = min(rows, most_programs // lanes)
    copy_kernel[(teams * lanes,)](table, rows, teams, lanes, ALIGN=align, BLOCK=COPY_BLOCK_BYTES)


def launch_checksums(table: Any, sums: Any, shape: tuple[int, int, int, int]) -> None:
    """`shape` gives a page's heads, planes per head, rows, and 32-bit words per row."""
    heads, planes, rows, row_words = shape
    align = 4 if row_words * 4 % VECTOR_BYTES else VECTOR_BYTES
    checksum_kernel[(len(table) * heads,)](
        table, sums, heads, planes, rows * row_words, row_words, ALIGN=align, BLOCK=SUM_BLOCK_WORDS
    )
