"""The error of each form of the quantized GEMM against float32.

    python -m benchmarks.gemm_error gfx942|gfx950|gpu [--inputs N]

AMD's assembly is emulated, and `gpu` is this machine's card. Both sides get the same weights and
the same bfloat16 inputs, so only the arithmetic counts.
"""

import argparse
import contextlib
import math

import torch
from torch import Tensor

from engine.selfcheck.deepseek_v4 import V4Shape, V4Trial
from hardware.platform import resolve
from protocol.config import EngineConfig
from tests.cdna.emulator.cards import CARDS, worker_setup
from tests.cdna.emulator.dispatch import emulating

ROWS, OUTPUTS = 288, 128
LONG_PROMPT = 4096  # It reaches cuBLAS, but the emulator would take too long over it.
FORMS = {
    "native_gemm=off": {"native_gemm": "off"},
    "fp8_activations=off": {"fp8_activations": "off"},
    "cublas_gemm=off": {"cublas_gemm": "off"},
    "both of those off": {"fp8_activations": "off", "cublas_gemm": "off"},
    "the default": {},
}


def inputs(trial: V4Trial, rows: int, width: int, outliers: bool) -> Tensor:
    """A real model's activations have a few channels that are far larger than the rest."""
    x = trial.random(rows, width)
    x[:, ::500] *= 100 if outliers else 1
    return x


def error(arch: str, kernels: dict[str, str], bits: int, width: int, outliers: bool) -> float:
    config = EngineConfig(folder="", kernels=kernels)
    trial = V4Trial(resolve(config) if arch == "gpu" else worker_setup(arch, config), V4Shape())
    rows = LONG_PROMPT if arch == "gpu" else ROWS
    weight, x = trial.matrices(1, OUTPUTS, width, bits), inputs(trial, rows, width, outliers)
    with contextlib.nullcontext() if arch == "gpu" else emulating(arch):
        actual = trial.kernels.grouped_gemm(x, weight)
    exact = x.float() @ weight.read(0).T
    return math.sqrt(torch.sum((actual - exact) ** 2) / torch.sum(exact**2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("arch", choices=[*CARDS, "gpu"])
    parser.add_argument("--inputs", type=int, choices=(4096, 8192, 16384), default=4096)
    options = parser.parse_args()
    for bits in (8, 4):
        for name, kernels in FORMS.items():
            normal, spiky = (
                error(options.arch, kernels, bits, options.inputs, outliers)
                for outliers in (False, True)
            )
            print(f"FP{bits}, {name}: {normal:.2%}, and {spiky:.2%} with outliers", flush=True)


if __name__ == "__main__":
    main()
