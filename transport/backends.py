"""Which back ends a worker opens."""

from hardware.memory import Pool
from protocol.config import TransportConfig
from protocol.errors import ConfigError
from transport.link import Backend
from transport.mapped import IpcBackend, ShmBackend
from transport.tcp import TcpBackend


def open_backends(
    pool: Pool, config: TransportConfig, host: str, secret: str
) -> tuple[dict[str, Backend], dict[str, str]]:
    """Those that work, and for each of the others why not."""
    openers = {
        "ipc": lambda: IpcBackend(pool),
        "shm": lambda: ShmBackend(pool),
        "tcp": lambda: TcpBackend(pool, host, secret, config.timeout_s),
    }
    if config.backend != "auto":
        return {config.backend: openers[config.backend]()}, {}
    backends, problems = {}, {}
    for name in ("shm" if pool.gpu is None else "ipc", "tcp"):
        try:
            backends[name] = openers[name]()
        except ConfigError as error:
            problems[name] = str(error)
    return backends, problems
