"""A pool with an endpoint and no model, for measuring a transport between two processes."""

import secrets
import time
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import msgspec
import numpy as np
import xxhash

from hardware.memory import HostPool, allocate_pool
from protocol.config import TransportConfig
from protocol.errors import TransportError
from protocol.kv_transfer.offer import Offer
from transport.child import serve
from transport.endpoint import Endpoint

T = TypeVar("T")
TIMEOUT_S = 3600.0
_CHUNK_BYTES = 4 << 20
_WARM_UP_BELOW_BYTES = 4 << 30


def wait_for(poll: Callable[[], T | None], pause_s: float = 2e-4) -> T:
    deadline = time.monotonic() + TIMEOUT_S
    while not (result := poll()):
        if time.monotonic() > deadline:
            raise TransportError(f"nothing happened for {TIMEOUT_S:g} s")
        time.sleep(pause_s)
    return result


class CheckPeer:
    """One end of a transport check. Its methods block, and use only what msgpack can carry."""

    tier: HostPool | None = None

    def open(self, nbytes: int, gpu: int | None, config: Any, host: str, secret: str) -> None:
        self.pool = allocate_pool(nbytes, gpu)
        settings = msgspec.convert(config, TransportConfig, from_attributes=True)
        self.endpoint = Endpoint(self.pool, settings, host, secret, self.tier)

    def on_endpoint(self, method: str, *arguments: Any) -> Any:
        return getattr(self.endpoint, method)(*arguments)

    def connect(self, offers: Any) -> tuple[str, str]:
        offers = msgspec.convert(offers, list[Offer], from_attributes=True)
        self.link = wait_for(self.endpoint.connect(offers).poll)
        return self.link.backend, self.link.reason

    def fill(self, seed: int) -> None:
        """Give every word of the pool a value that no other word has."""
        odd = 0x2545F4914F6CDD1D
        words = (np.arange(_CHUNK_BYTES // 8, dtype=np.uint64) + (seed << 40) + 1) * odd
        for offset in range(0, self.pool.nbytes, _CHUNK_BYTES):
            self.pool.write(offset, words.tobytes()[: self.pool.nbytes - offset])
            words += np.uint64(len(words) * odd % 2**64)

    def digest(self) -> bytes:
        digest = xxhash.xxh3_128()
        for offset in range(0, self.pool.nbytes, _CHUNK_BYTES):
            digest.update(self.pool.read(offset, min(_CHUNK_BYTES, self.pool.nbytes - offset)))
        return digest.digest()

    def send_pool(self) -> float:
        """Write the whole pool to the target, and return the seconds that it took."""
        start = time.perf_counter()
        wait_for(self.link.write(np.array([[0, 0, self.pool.nbytes]])).poll)
        return time.perf_counter() - start


class Callee(Protocol):
    """A CheckPeer in another process."""

    def call(self, method: str, *arguments: Any) -> Any: ...


def pair(writer: Callee, target: Callee) -> tuple[str, str, str]:
    """Connect two peers. Return the pairing's id, its back end, and why that was chosen."""
    writer_id = secrets.token_hex(8)
    offers = target.call("on_endpoint", "offer", writer_id, writer.call("on_endpoint", "describe"))
    backend, reason = writer.call("connect", offers)
    target.call("on_endpoint", "use", writer_id, backend)
    return writer_id, backend, reason


def measure(writer: Callee, target: Callee, pool_bytes: int) -> dict[str, Any]:
    """Move one open pool into the other, verify it, and report the speed."""
    _, backend, reason = pair(writer, target)
    seed = secrets.randbits(23)  # Or a target might hold these bytes from an earlier test.
    writer.call("fill", seed)
    seconds = writer.call("send_pool")
    if pool_bytes < _WARM_UP_BELOW_BYTES:  # The first pass also maps pages and opens sessions.
        writer.call("fill", seed + 1)
        seconds = writer.call("send_pool")
    if writer.call("digest") != target.call("digest"):
        raise TransportError(f"the pools differ after a transfer over {backend}")
    stats = target.call("on_endpoint", "stats") if backend == "mori" else {}
    return {
        "ok": True,
        "backend": backend,
        "reason": reason,
        "regions": stats.get("regions", 1),
        "region_bytes": stats.get("region_bytes", pool_bytes),
        "gb_per_s": float(f"{pool_bytes / seconds / 1e9:.3g}"),
    }


if __name__ == "__main__":
    serve(CheckPeer())
