"""The two ends of each contender in benchmarks.transport."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import xxhash

from hardware.checksums import start_checksums
from protocol.layout import KVCacheGroup, PageRows, PoolLayout
from transport.child import serve
from transport.peer import CheckPeer, wait_for
from transport.spans import page_spans

# Qwen3-8B in bfloat16: 147,456 bytes a token.
KV_GROUP = KVCacheGroup(name="kv", heads=8, layers=36, parts=2, row_bytes=256, rows_per_page=16)
PAGE = KV_GROUP.page_bytes
STEP_CYCLES = 10_000_000  # some milliseconds, in which the host queues what follows


def rows_of(pages: list[int]) -> list[PageRows]:
    rows = KV_GROUP.rows_per_page
    return [PageRows(page, index * rows, rows) for index, page in enumerate(pages)]


class Contender(CheckPeer):
    """Methods that move pages return when they began and ended, on the host's monotonic clock."""

    def lay_out(self, pool_pages: int) -> None:
        self.layout = PoolLayout((KV_GROUP,), (pool_pages,))

    def randomize(self, seed: int) -> None:
        if self.pool.gpu is None:
            self.fill(seed)
        else:
            import torch

            torch.manual_seed(seed)
            self.pool.tensor.random_()
            torch.cuda.synchronize()

    def send(
        self, sources: list[int], targets: list[int], checksums: bool, behind_step: bool
    ) -> tuple[float, float, list[bytes] | None]:
        rows, sums = rows_of(sources), None
        step = self._step() if behind_step else None
        began = time.monotonic()
        transfer = self.link.write(page_spans(self.layout, self.layout, 0, rows, targets), step)
        pending = start_checksums(self.pool, self.layout, [rows], step) if checksums else None
        if step:
            began = self._when(step.query)
        if self.link.backend != "ipc":  # spinning would keep Python's lock from the link's thread
            wait_for(transfer.poll)
        self._when(transfer.poll)
        if pending:
            self._when(pending.poll)
            sums = pending.poll()
        return began, time.monotonic(), sums

    def checksums(self, pages: list[int]) -> tuple[float, list[bytes] | None]:
        pending = start_checksums(self.pool, self.layout, [rows_of(pages)])
        return self._when(pending.poll), pending.poll()

    def device_copy(self, nbytes: int) -> tuple[float, float]:
        import torch

        step = self._step()
        self.pool.tensor[:nbytes].copy_(self.pool.tensor[nbytes : 2 * nbytes])
        done = torch.cuda.current_stream().record_event()
        return self._when(step.query), self._when(done.query)

    def _step(self) -> Any:
        import torch

        torch.cuda._sleep(STEP_CYCLES)
        return torch.cuda.current_stream().record_event()

    def _when(self, poll: Callable[[], Any]) -> float:
        if self.pool.gpu is None:
            wait_for(poll)
        while not poll():  # a GPU is done sooner than a sleep would be
            pass
        return time.monotonic()

    def open_nixl(self, name: str, pool_pages: int, seed: int) -> tuple[bytes, int]:
        """NIXL gets numpy's memory, which has huge pages where ours may not."""
        from nixl._api import nixl_agent, nixl_agent_config

        words = np.random.default_rng(seed).integers(1 << 63, size=(pool_pages, PAGE // 8))
        self.pages = words.view(np.uint8)
        self.agent = nixl_agent(name, nixl_agent_config(enable_prog_thread=True, backends=["UCX"]))
        self.agent.register_memory([(self.pages.ctypes.data, self.pages.nbytes, 0, "")], "DRAM")
        return self.agent.get_agent_metadata(), self.pages.ctypes.data

    def meet_nixl(self, metadata: bytes, address: int) -> None:
        def pages_at(base: int) -> list[tuple[int, int, int]]:
            return [(base + page * PAGE, PAGE, 0) for page in range(len(self.pages))]

        peer = self.agent.add_remote_agent(metadata)
        own = pages_at(self.pages.ctypes.data)
        self._own = self.agent.prep_xfer_dlist("NIXL_INIT_AGENT", own, "DRAM")
        self._peer = self.agent.prep_xfer_dlist(peer, pages_at(address), "DRAM")

    def move_nixl(self, operation: str, own: list[int], peers: list[int]) -> tuple[float, float]:
        began = time.monotonic()
        handle = self.agent.make_prepped_xfer(operation, self._own, own, self._peer, peers)
        self.agent.transfer(handle)
        wait_for(lambda: self.agent.check_xfer_state(handle) != "PROC")
        ended = time.monotonic()
        self.agent.release_xfer_handle(handle)
        return began, ended

    def digest_nixl(self, pages: list[int]) -> list[bytes]:
        return [xxhash.xxh3_64_digest(self.pages[page]) for page in pages]


if __name__ == "__main__":
    serve(Contender())
