"""The `tcp` target, sent random frames by a writer that it has admitted."""

import random
from contextlib import closing

import numpy as np
import pytest

from hardware.memory import allocate_pool
from protocol.errors import TransportError
from tests.transport.peers import PATIENCE_S, SECRET
from transport.backends.tcp import COUNT, RECEIPT, TcpBackend
from transport.process import Process

POOL_BYTES = 4096
NUMBERS = [0, 0, 1, 1, 7, 7, 100, 100, POOL_BYTES - 1, POOL_BYTES, -1, 1 << 62, -(1 << 63)]


def is_accepted(target, spans, payload):
    with closing(target.connect(target.offer("writer", Process.current()))) as link:
        connection = link._lanes[0].connection
        try:
            frame = COUNT.pack(len(spans)) + np.array([(0, *span) for span in spans]).tobytes()
            connection.send(frame + payload + COUNT.pack(0))
            return connection.receive(1) == RECEIPT
        except (OSError, TransportError):
            return False


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("rounds", [200, pytest.param(10_000, marks=pytest.mark.slow)])
def test_a_frame_lands_where_it_says_or_not_at_all(rounds):
    draws, expected, accepted = random.Random(0), bytearray(POOL_BYTES), 0
    with (
        closing(allocate_pool(POOL_BYTES, None)) as pool,
        closing(TcpBackend(pool, "127.0.0.1", SECRET, PATIENCE_S)) as target,
    ):
        for _ in range(rounds):
            spans = [draws.choices(NUMBERS, k=2) for _ in range(draws.randint(1, 3))]
            fits = all(0 <= start <= start + length <= POOL_BYTES for start, length in spans)
            valid = fits and any(length for _, length in spans)
            parts = [draws.randbytes(length if valid else 8) for _, length in spans]
            assert is_accepted(target, spans, b"".join(parts)) == valid, spans
            for (start, length), part in zip(spans, parts, strict=True) if valid else ():
                expected[start : start + length] = part
            assert pool.read(0, POOL_BYTES) == expected, spans
            accepted += valid
    assert rounds / 10 < accepted < rounds / 2
