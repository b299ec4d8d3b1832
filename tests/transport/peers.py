"""Endpoints in processes of their own, which a test can drive, freeze and kill."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import numpy as np

from hardware.checksums import start_checksums
from hardware.memory import allocate_pool
from hardware.vendor import verbs_library
from protocol.config import TransportConfig
from protocol.errors import TransportError
from protocol.kv_transfer.offer import Offer
from protocol.layout import PageRows, PoolLayout
from transport.backends.mori_engine import MoriEngine
from transport.child import Child, serve
from transport.host_memory import HostMemory
from transport.peer import CheckPeer, wait_for

SECRET = "the tests' secret"
PATIENCE_S = 300


def eventually(poll):
    deadline = time.monotonic() + PATIENCE_S
    while not (result := poll()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return result


class Remote(Child):
    """Calls a ScriptedPeer's methods by name."""

    def __init__(self, environment=None):
        super().__init__(__name__, PATIENCE_S, environment)

    def __getattr__(self, method):
        return lambda *arguments: self.call(method, *arguments)

    @property
    def alive(self):
        return self.process.poll() is None

    def contents(self):
        return np.frombuffer(self.call("read_pool"), np.uint8).copy()


class ScriptedPeer(CheckPeer):
    def open(self, nbytes, gpu, *settings):
        self.tier = HostMemory(nbytes, gpu, lambda left: None)
        super().open(nbytes, gpu, *settings)

    def tier_is_registered(self):
        return self.tier in self.endpoint._backends["mori"]._engine._sources

    def write_from_tier(self, contents, spans):
        self.tier.write(0, contents)
        wait_for(self.link.write_from(self.tier, np.array(spans, np.int64)).poll, 0.005)

    def read_pool(self):
        return self.pool.read(0, self.pool.nbytes)

    def write(self, *writes):
        """Start them all, and then wait for each."""
        transfers = [self.link.write(np.array(spans, np.int64).reshape(-1, 3)) for spans in writes]
        for transfer in transfers:
            wait_for(transfer.poll, 0.005)

    def write_behind_a_step(self, value):
        """Send the pool while a slow step has yet to fill it. True if nothing waited for that."""
        import torch

        torch.cuda._sleep(1 << 30)
        self.pool.tensor.fill_(value)
        step = torch.cuda.current_stream().record_event()
        transfer = self.link.write(np.array([[0, 0, self.pool.nbytes]]), step)
        self.pool.read(0, 8)
        overlapped = not step.query()
        wait_for(transfer.poll)
        return overlapped

    def checksums(self, layout, rows):
        listed = [list(itertools.starmap(PageRows, pages)) for pages in rows]
        layout = msgspec.convert(layout, PoolLayout)
        return wait_for(start_checksums(self.pool, layout, listed).poll)

    def start_flood(self):
        """Write the whole pool again and again, until that fails."""

        def flood():
            try:
                while True:
                    self.send_pool()
            except TransportError as error:
                self._flood_error = str(error)

        self._flood_error = None
        threading.Thread(target=flood, daemon=True).start()

    def flood_error(self):
        return self._flood_error

    def set_link_aside(self):
        self._aside = self.link

    def take_link_back(self):
        self.link = self._aside

    def close_link(self):
        self.link.close()
        self.link.close()

    def mapped_pools(self):
        return Path("/proc/self/maps").read_text().count("memfd:kvferry-pool")

    def free_gpu_bytes(self):
        import torch

        return torch.cuda.mem_get_info()[0]

    def turns_while_connecting(self, offers, most):
        """How often this thread gets to run before the attempt ends."""
        connecting = self.endpoint.connect(msgspec.convert(offers, list[Offer]))
        for turn in range(most):
            if connecting.poll():
                return turn
            time.sleep(0.02)
        connecting.cancel()
        return most

    def cut_connections(self):
        verbs_library().fault_cut_connections()

    def engine_key(self):
        return self.endpoint._backends["mori"]._engine.key

    def register_whole(self, nbytes):
        """What a transport without regions would do."""
        self.pool = allocate_pool(nbytes, None)
        MoriEngine(self.pool, TransportConfig(), "127.0.0.1", nbytes)


class Ends:
    """A writer and a target, started again when a test has ended one."""

    def __init__(self, nbytes, gpu, config, environments=({}, {})):
        self._settings = nbytes, gpu, config, "127.0.0.1", SECRET
        self._environments = environments
        self._peers = [None, None]

    def get(self):
        with ThreadPoolExecutor(2) as threads:
            return list(threads.map(self._peer, range(2)))

    def close(self):
        for peer in filter(None, self._peers):
            peer.close()

    def _peer(self, index):
        if self._peers[index] and not self._peers[index].alive:
            self._peers[index].close()
            self._peers[index] = None
        if self._peers[index] is None:
            self._peers[index] = Remote(self._environments[index])
            self._peers[index].open(*self._settings)
        return self._peers[index]


if __name__ == "__main__":
    serve(ScriptedPeer())
