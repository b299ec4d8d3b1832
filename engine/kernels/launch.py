"""Helpers that every Triton kernel uses to fit the card, and to overlap the kernel before it."""

from typing import Any, NamedTuple

from hardware.platform import Platform
from hardware.tiles import TileTable
from hardware.vendor import triton_modules

triton, tl = triton_modules()


class LaunchTarget(NamedTuple):
    """The card that kernels launch on, and its tiles. `dependent` turns on dependent launch."""

    platform: Platform
    dependent: bool
    tiles: TileTable

    def options(self, warps: int, stages: int = 1) -> dict[str, Any]:
        options = {"num_warps": warps, "num_stages": stages, "DEPENDENT": self.dependent}
        return options | {"launch_pdl": True} if self.dependent else options

    def stages(self, wanted: int, stage_bytes: int, other_bytes: int = 0) -> int:
        """Return the `wanted` number of pipeline stages, or as many as shared memory holds."""
        fitting = (self.platform.shared_memory - other_bytes) // stage_bytes
        if self.platform.arch == "gfx942":  # Its loads pass through registers, which hold a stage.
            fitting += 1
        return max(1, min(wanted, fitting, self.platform.pipeline_stages))


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def power_of_2(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def size_class(rows: int) -> str:
    """Name the sizes that share a tuned tile. The runner's warm-up must meet each class."""
    return f"up to {max(16, power_of_2(rows))}" if rows <= 2048 else "over 2048"


@triton.jit
def await_inputs(DEPENDENT: tl.constexpr):
    """Let the next kernel start, then wait for the one before. Only weights may be read earlier."""
    if DEPENDENT:
        tl.inline_asm_elementwise(
            "griddepcontrol.launch_dependents; griddepcontrol.wait; // $0",
            "=r",
            [],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit
def prefetch(pointers):
    """Start fetching into the L2 cache. This works only on CUDA."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; // $0", "=r,l", [pointers], dtype=tl.int32, is_pure=False, pack=1
    )
