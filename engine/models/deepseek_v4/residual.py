"""DeepSeek-V4's residual, which is `hc_mult` parallel streams.

Hyper-connections wrap each block, attention or MoE:

    x, mixing = hc_pre(streams)                   # a normalized, weighted sum of the streams
    streams = hc_post(streams, block(x), mixing)  # a mix of the output and the old streams
"""

from torch import Tensor

from engine.kernels.deepseek_v4 import V4Kernels
from engine.kernels.deepseek_v4.operands import BlockOutput, HyperConnection
from engine.kernels.operands import Norm


class Residual:
    """Updates one step's streams [tokens, hc_mult, hidden] in place.

    A block's output is mixed in only when the streams are next read, so that one launch does both.
    """

    def __init__(self, kernels: V4Kernels, streams: Tensor) -> None:
        self._kernels, self._streams = kernels, streams
        self._pending: BlockOutput | None = None

    def block_input(self, connection: HyperConnection, norm: Norm) -> Tensor:
        x, self._mixing = self._kernels.hc_pre(self._streams, connection, norm, self._pending)
        self._pending = None
        return x

    def add(self, block_output: Tensor) -> None:
        self._pending = BlockOutput(block_output, self._mixing)

    def streams(self) -> Tensor:
        if self._pending is not None:
            self._kernels.hc_post(self._streams, self._pending)
            self._pending = None
        return self._streams
