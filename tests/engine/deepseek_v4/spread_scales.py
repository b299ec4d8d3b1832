"""Weights whose scales lie far apart, read back through a GEMM with the identity."""

import torch

OUTPUTS, INPUTS = 256, 384
# Each has the bits, how many powers of two the scales span, and whether FP8 inputs then suit.
SPREADS = [(4, 11, True), (4, 12, False), (8, 20, True), (8, 70, False)]


def read_back(trial, bits, spread):
    """Gives the product, the weights, and whether the inputs were rounded to FP8."""
    weight = trial.kernels.grouped_weight((1, OUTPUTS, INPUTS), bits, trial.device)
    if bits == 4:
        weight.write(0, trial.integers(256, OUTPUTS, INPUTS // 2).byte())
        steps = trial.integers(spread + 1, OUTPUTS, INPUTS // 32)
        weight.write_scales(0, (steps + 100 + trial.integers(9, OUTPUTS, 1)).byte())
    else:
        weight.write(0, trial.random(OUTPUTS, INPUTS).to(torch.float8_e4m3fn))
        scales = torch.tensor([1.0, 2.0**-spread, 0.25], device=trial.device)
        weight.write_scales(0, scales.repeat(OUTPUTS, 1))
    identity = torch.eye(INPUTS, dtype=trial.dtype, device=trial.device)
    product = trial.kernels.grouped_gemm(identity, weight, dtype=torch.float32)
    return product.T, weight.read(0), weight.rounds_inputs(INPUTS, routed=False)
