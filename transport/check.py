"""Moves a whole pool between two processes on this machine, and verifies it."""

import argparse
import json
import re
import secrets
import sys
from contextlib import ExitStack, closing
from typing import Any, get_args

from protocol.config import BackendName, TransportConfig
from protocol.errors import ConfigError, KvferryError
from transport.backends.selection import MOST_BYTES, check_settings
from transport.child import Child
from transport.peer import TIMEOUT_S, measure
from transport.rdma.probe import FIXES


def check(
    config: TransportConfig,
    pool_bytes: int,
    gpus: tuple[int | None, int | None] = (None, None),
    host: str = "127.0.0.1",
) -> dict[str, Any]:
    """`gpus` are the writer's and the target's."""
    secret = secrets.token_hex(16)
    try:
        if not 1 <= pool_bytes <= MOST_BYTES:
            raise ConfigError(f"--pool-bytes must be from 1 to {MOST_BYTES}, not {pool_bytes}")
        check_settings(config, pool_bytes)
        with ExitStack() as stack:
            peers = [stack.enter_context(closing(Child("transport.peer", TIMEOUT_S))) for _ in gpus]
            for peer, gpu in zip(peers, gpus, strict=True):
                peer.call("open", pool_bytes, gpu, config, host, secret)
            return measure(peers[0], peers[1], pool_bytes)
    except KvferryError as error:
        return failure(error)


def failure(error: KvferryError) -> dict[str, Any]:
    """Turn an error into a report. It may have come from another process, as text only."""
    detail = str(error)
    named = re.search(rf"\(({'|'.join(FIXES)})\)", detail)
    if named:
        cause: Any = named.group(1)
        fix = FIXES[cause]
        detail = detail.replace(f" {fix}", "")
    elif isinstance(error, ConfigError):
        cause = "settings"
        detail, _, fix = detail.partition(". ")
        fix = fix or "Change that setting."
    else:
        cause = "transfer_failed"
        fix = "Check the route and any firewall between the two ends, and the NIC's error counters."
    return {"ok": False, "cause": cause, "detail": detail, "fix": fix}


def describe(report: dict[str, Any]) -> str:
    if not report["ok"]:
        return f"{report['detail'].rstrip('.')}. {report['fix']}"
    text = f"{report['gb_per_s']} GB/s over {report['backend']}, verified"
    if report["backend"] == "mori":
        text += f", in {report['regions']} regions of up to {report['region_bytes']:,} bytes"
    return text


def main() -> int:
    defaults = TransportConfig()
    parser = argparse.ArgumentParser(prog="python -m transport.check", description=__doc__)
    parser.add_argument("--backend", choices=get_args(BackendName), default="auto")
    parser.add_argument("--pool-bytes", type=int, default=64 << 20)
    parser.add_argument("--gpu", type=int, help="keep both pools on this GPU (ipc: default 0)")
    parser.add_argument("--host", default="127.0.0.1", help="the address that both ends bind")
    parser.add_argument("--rdma-devices", default="", help="NIC names, separated by commas")
    parser.add_argument("--rdma-queue-pairs", type=int, default=defaults.rdma_queue_pairs)
    parser.add_argument("--rdma-region-bytes", type=int, default=defaults.rdma_region_bytes)
    parser.add_argument("--timeout-s", type=float, default=300.0, help="for a silent peer")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    config = TransportConfig(
        backend=arguments.backend,
        rdma_devices=tuple(filter(None, arguments.rdma_devices.split(","))),
        rdma_queue_pairs=arguments.rdma_queue_pairs,
        rdma_region_bytes=arguments.rdma_region_bytes,
        timeout_s=arguments.timeout_s,
    )
    gpu = 0 if arguments.gpu is None and arguments.backend == "ipc" else arguments.gpu
    report = check(config, arguments.pool_bytes, (gpu, gpu), arguments.host)
    print(json.dumps(report) if arguments.json else describe(report))
    return 0 if report["ok"] else 1


if __name__ == "__main__":
    sys.exit(main())
