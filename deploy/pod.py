"""What the chart's containers run, as `python -m deploy.pod`.

start RAY_FLAGS [-- COMMAND]   be a Ray node, or start one and then become COMMAND
address                        print the address that this pod advertises
ready CONTROL_ADDRESS          succeed if a worker is ready on this pod
"""

import asyncio
import os
import resource
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

from deploy import control_plane
from protocol.addresses import split_address
from protocol.admin import SECRET_VARIABLE
from protocol.errors import ConfigError, KvferryError

_HEAD_TIMEOUT_S = 600.0
_ANSWER_TIMEOUT_S = 5.0
_OPEN_FILES = 65536


def address() -> str:
    if not (interface := os.environ.get("KVFERRY_INTERFACE")):
        return os.environ["POD_IP"]
    interfaces = psutil.net_if_addrs()
    for entry in interfaces.get(interface, []):
        if entry.family == socket.AF_INET:
            return entry.address
    known = ", ".join(sorted(interfaces))
    raise ConfigError(f"network.interface: {interface} has no IPv4 address. This pod has {known}")


def start(flags: list[str], command: list[str]) -> None:
    ray_start = ["ray", "start", f"--node-ip-address={address()}", *flags]
    # Without this file in its home, Ray asks the clouds' metadata servers where it runs.
    (Path.home() / "ray_bootstrap_config.yaml").write_text("{}")
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))
    for flag in flags:
        if flag.startswith("--address="):
            _await_head(flag.removeprefix("--address="))
    if not command:
        os.execvp("ray", [*ray_start, "--block"])
    if subprocess.run(ray_start).returncode:
        raise KvferryError("this pod could not join the Ray cluster")
    os.execvp(command[0], command)


def _await_head(head: str) -> None:
    """Wait until Ray's head accepts connections.

    Ray itself gives up before a head's image has been pulled, and Kubernetes waits longer before
    each restart of a failed pod.
    """
    endpoint = split_address(head, "--address")
    deadline = time.monotonic() + _HEAD_TIMEOUT_S
    print(f"waiting for the Ray head at {head}", flush=True)
    while True:
        try:
            return socket.create_connection(endpoint, _ANSWER_TIMEOUT_S).close()
        except OSError as error:
            if time.monotonic() > deadline:
                raise KvferryError(f"no Ray head answers at {head}: {error}") from None
        time.sleep(1)


async def check_ready(control_address: str) -> None:
    """Fail unless a worker is ready here, so that disruption budgets count only loaded models."""
    nodes = await control_plane.ready_nodes(control_address, os.environ[SECRET_VARIABLE])
    if address() not in nodes:
        raise KvferryError("no worker is ready on this pod")


def main(arguments: list[str]) -> None:
    match arguments:
        case ["start", *rest]:
            end = rest.index("--") if "--" in rest else len(rest)
            start(rest[:end], rest[end + 1 :])
        case ["address"]:
            print(address())
        case ["ready", control_address]:
            asyncio.run(check_ready(control_address))
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except KvferryError as error:
        sys.exit(f"Error: {error}")
