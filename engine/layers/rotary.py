"""Rotary position embeddings (RoPE), with the scalings that stretch a model's context."""

import math

import torch
from torch import Tensor

from engine.batch import Batch
from engine.kernels.operands import Rotation
from engine.model_loader.config import RopeConfig


class RotaryEmbedding:
    """Gives the cosines and sines for a step's positions. Attention's kernels apply them."""

    def __init__(self, rope: RopeConfig, dim: int, device: torch.device) -> None:
        frequencies, self._amplitude = rope_frequencies(rope, dim)
        self._frequencies = frequencies.to(device)

    def __call__(self, positions: Tensor) -> Rotation:
        angles = positions[:, None] * self._frequencies
        if self._amplitude == 1:
            return Rotation(angles.cos(), angles.sin())
        return Rotation(angles.cos() * self._amplitude, angles.sin() * self._amplitude)

    def cached(self, batch: Batch, earlier: int = 0) -> Rotation:
        """Return the rotation `earlier` positions before each token, computed once per step."""
        at = batch.positions
        return batch.derive((self, earlier), lambda: self(at - earlier if earlier else at))


def rope_frequencies(rope: RopeConfig, head_dim: int) -> tuple[Tensor, float]:
    """Return the radians per position for each pair of channels, and the rotation's amplitude."""
    plain = 1.0 / rope.rope_theta ** (torch.arange(0, head_dim, 2).float() / head_dim)
    factor = rope.factor or 1.0
    amplitude = 1.0
    # `slowed` runs from 0, for pairs that keep their frequency, to 1, for those divided by factor.
    if rope.rope_type == "default":
        slowed = torch.zeros_like(plain)
    elif rope.rope_type == "linear":
        slowed = torch.ones_like(plain)
    elif rope.rope_type == "llama3":
        turns = rope.original_max_position_embeddings * plain / math.tau
        slowed = (rope.high_freq_factor - turns) / (rope.high_freq_factor - rope.low_freq_factor)
    else:
        assert rope.rope_type == "yarn"
        slowed, amplitude = _yarn_ramp(rope, head_dim), _yarn_amplitude(rope, factor)
    return torch.lerp(plain, plain / factor, slowed.clamp(0, 1)), amplitude


def _yarn_ramp(rope: RopeConfig, head_dim: int) -> Tensor:
    def pair_that_turns(times: float) -> float:
        wavelength = rope.original_max_position_embeddings / times
        return head_dim / 2 * math.log(wavelength / math.tau, rope.rope_theta)

    first, last = pair_that_turns(rope.beta_fast or 32), pair_that_turns(rope.beta_slow or 1)
    if rope.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_dim - 1)
    return (torch.arange(head_dim // 2) - first) / (last - first or 1e-3)


def _yarn_amplitude(rope: RopeConfig, factor: float) -> float:
    if rope.attention_factor is not None:
        return rope.attention_factor
    growth = 0.1 * math.log(max(factor, 1.0))
    if rope.mscale and rope.mscale_all_dim:
        return (1 + growth * rope.mscale) / (1 + growth * rope.mscale_all_dim)
    return 1 + growth
