"""Which back ends a worker opens, and when one that cannot work stops it from starting."""

import logging
import mmap
from collections.abc import Callable

from hardware.memory import HostPool, Pool
from hardware.network import is_loopback
from protocol.config import TransportConfig
from protocol.errors import ConfigError
from transport.backends.mapped import IpcBackend, ShmBackend
from transport.backends.mori import MoriBackend
from transport.backends.tcp import TcpBackend
from transport.link import Backend
from transport.rdma.regions import MAX_REGIONS
from transport.rdma.verbs import sysfs_devices

logger = logging.getLogger(__name__)

MOST_BYTES = 1 << 62  # Offsets are 64-bit integers.
NO_FALLBACK = "a machine with RDMA NICs uses TCP only with --allow-tcp-fallback or --transport tcp"


def open_backends(
    pool: Pool, config: TransportConfig, host: str, secret: str, tier: HostPool | None
) -> dict[str, Backend | str]:
    """Return each back end, or why it cannot be used, in order of preference."""
    check_settings(config, pool.nbytes)
    openers: dict[str, Callable[[], Backend]] = {
        "ipc": lambda: IpcBackend(pool),
        "shm": lambda: ShmBackend(pool),
        "mori": lambda: MoriBackend(pool, config, host, tier),
        "tcp": lambda: TcpBackend(pool, host, secret, config.timeout_s),
    }
    if config.backend != "auto":
        return {config.backend: openers[config.backend]()}

    def attempt(name: str) -> Backend | str:
        try:
            return openers[name]()
        except ConfigError as error:
            logger.warning("%s is not available: %s", name, error)
            return str(error)

    mapped = "shm" if pool.gpu is None else "ipc"
    if not sysfs_devices() and not config.rdma_devices:
        return {mapped: attempt(mapped), "mori": "no RDMA NIC", "tcp": openers["tcp"]()}
    backends = {mapped: attempt(mapped), "mori": attempt("mori")}
    if config.allow_tcp_fallback:
        return backends | {"tcp": openers["tcp"]()}
    # On loopback every peer is on this host, and a pair can still work without the NIC.
    if isinstance(backends["mori"], str) and (
        isinstance(backends[mapped], str) or not is_loopback(host)
    ):
        raise ConfigError(f"{backends['mori']} Or do without it: {NO_FALLBACK}.")
    return backends | {"tcp": NO_FALLBACK}


def check_settings(config: TransportConfig, pool_bytes: int) -> None:
    least_region = max(mmap.PAGESIZE, -(-pool_bytes // MAX_REGIONS))
    if not least_region <= config.rdma_region_bytes <= MOST_BYTES:
        raise ConfigError(
            f"rdma_region_bytes must be at least {least_region} for a pool of {pool_bytes:,} "
            f"bytes, and at most {MOST_BYTES}, not {config.rdma_region_bytes}"
        )
    if not 1 <= config.rdma_queue_pairs <= 64:
        raise ConfigError(f"rdma_queue_pairs must be from 1 to 64, not {config.rdma_queue_pairs}")
    if not 0.001 <= config.timeout_s <= 86400:
        raise ConfigError(f"timeout_s must be from 0.001 to 86400, not {config.timeout_s}")
