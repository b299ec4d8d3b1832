"""How a rank's host tier reaches its RDMA NIC."""

import logging
import os
import threading
from collections.abc import Callable

import numpy as np

from hardware.copies import copy_on_host
from hardware.memory import HostPool
from transport.rdma.regions import first_refusal
from transport.rdma.verbs import Nic
from transport.spans import SOURCE, TARGET, batches, packed_offsets

logger = logging.getLogger(__name__)

BUFFER_BYTES, BUFFER_SPANS = 32 << 20, 2048


class MoriTier:
    """Has the tier registered like the pool, or else sends its bytes through a small buffer.

    Some NICs hold only a few GiB of small pages, and the kernel does not promise huge ones.
    """

    def __init__(self, memory: HostPool, nic: Nic) -> None:
        self._memory, self._nic = memory, nic
        self._buffer: HostPool | None = None
        self._buffer_in_use = threading.Lock()

    def registrable(self, region_bytes: int) -> HostPool:
        """Return what MORI may register. It would abort on a refusal, so the NIC is asked first."""
        if not (refusal := first_refusal(self._nic, self._memory, region_bytes)):
            return self._memory
        *_, error = refusal
        logger.warning(
            "%s cannot hold the host tier beside the pool (%s), so fetches from the tier are "
            "copied once more. Check `ulimit -l`, and turn on transparent huge pages",
            self._nic.name,
            os.strerror(error),
        )
        self._buffer = self._buffer or HostPool(min(BUFFER_BYTES, region_bytes))
        return self._buffer

    def send_copied(self, spans: np.ndarray, send: Callable[[HostPool, np.ndarray], None]) -> None:
        assert self._buffer
        for batch in batches(spans, self._buffer.nbytes, BUFFER_SPANS):
            inward, onward = batch.copy(), batch.copy()
            inward[:, TARGET] = onward[:, SOURCE] = packed_offsets(batch)
            with self._buffer_in_use:
                copy_on_host(self._memory.array, self._buffer.array, inward)
                send(self._buffer, onward)
