"""The cards that can be emulated, and what a worker would choose on each."""

from dataclasses import replace
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
from msgspec import structs

from hardware.platform import ResolvedConfig, resolve
from protocol.config import EngineConfig


class Card(NamedTuple):
    """What AMD publishes of a card. `fp8` is the format that its instructions call FP8."""

    name: str
    compute_units: int
    lds_bytes: int
    fp8: torch.dtype


CARDS = {
    "gfx942": Card("AMD Instinct MI300X", 304, 64 << 10, torch.float8_e4m3fnuz),
    "gfx950": Card("AMD Instinct MI355X", 256, 160 << 10, torch.float8_e4m3fn),
}


def worker_setup(arch: str, config: EngineConfig) -> ResolvedConfig:
    """Resolve `config` as a worker on that card would, but leave the tensors on the host."""
    card = CARDS[arch]
    properties = SimpleNamespace(
        name=card.name,
        gcnArchName=f"{arch}:sramecc+:xnack-",
        multi_processor_count=card.compute_units,
        shared_memory_per_block=card.lds_bytes,
    )
    with (
        mock.patch("torch.version.hip", "7"),
        mock.patch("torch.cuda.get_device_properties", return_value=properties),
        mock.patch("hardware.platform.gpu_count", return_value=1),
    ):
        setup = resolve(structs.replace(config, memory_bytes=1 << 40))
    return replace(setup, platform=replace(setup.platform, gpu=None), graphs=False)
