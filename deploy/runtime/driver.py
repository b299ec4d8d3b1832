"""The process that holds a cluster's connection to Ray. The launcher starts it.

It lives until its standard input closes, which also happens when its parent is killed, and then
takes the cluster down. So the router's process never loads Ray, and nothing outlives it.
"""

import contextlib
import logging
import os
import secrets
import site
import socket
import sys
import threading
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from deploy.controller.budgets import check_host_fits
from deploy.download import fetch_small_files
from deploy.logs import log_to_stderr
from deploy.runtime.launcher import DriverReply, LaunchSpec, clean_up
from protocol.addresses import split_address
from protocol.cluster import ROLES, ClusterConfig
from protocol.errors import ConfigError

_OBJECT_STORE_BYTES = 80 << 20  # This is near Ray's minimum, and our messages are small.
_CONNECT_TIMEOUT_S = 5.0
_STOP_TIMEOUT_S = 6.0
_CONTROLLER_ATTEMPTS = 3
_CRASH_PAUSE_S = 1.0
_LOOK_S = 0.2
_FROZEN_S = 30.0
_FROZEN_AT_START_S = 180.0  # At first, the controller's process has to start too.
_REPLACED = "the controller is replaced, while serving goes on: %s"
QUIET_RAY = {
    "RAY_COLOR_PREFIX": "0",
    "RAY_DEDUP_LOGS": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Ray would upload the working folder.
    "RAY_USAGE_STATS_ENABLED": "0",
}

log = logging.getLogger("deploy.runtime.driver")


class FrozenError(Exception):
    """The controller's event loop has stopped running."""


def confine_ray(folder: Path) -> dict[str, str]:
    """Return the environment in which a new Ray stays on loopback and makes no outbound call."""
    # Without this file in its home, Ray asks the clouds' metadata servers where it runs.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(folder),
        "PYTHONUSERBASE": site.getuserbase(),
        # Despite its name, this makes Ray on Linux bind loopback.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
    }


def start_ray(folder: Path, options: dict[str, Any]) -> None:
    home = str(Path.home())
    os.environ.update(confine_ray(folder))
    import ray

    ray.init(
        address="local",
        include_dashboard=False,
        object_store_memory=_OBJECT_STORE_BYTES,
        resources={"TPU": 0},  # Detecting a TPU would ask a metadata server.
        runtime_env={"env_vars": {"HOME": home}},  # Workers keep using the user's caches.
        _temp_dir=str(folder),
        **options,
    )


def join_ray(address: str, options: dict[str, Any]) -> None:
    if address != "auto":
        head = split_address(address, "--ray-address", "HOST:PORT or auto")
        try:  # Ray itself would retry for minutes.
            socket.create_connection(head, _CONNECT_TIMEOUT_S).close()
        except OSError as error:
            raise ConfigError(f"no Ray cluster answers at {address}: {error}") from None
    import ray

    try:
        ray.init(address=address, **options)
    except Exception as error:  # Ray's errors have no common type.
        raise ConfigError(f"could not join the Ray cluster at {address}: {error}") from None


def check_ranks(config: ClusterConfig) -> None:
    """Check that the model divides among each pool's ranks, before any of them starts.

    Pools of one rank are skipped, because the check loads torch.
    """
    for role in ROLES:
        if (pool := config.pool(role)).workers and pool.ranks > 1:
            from engine.models.sizes import check_sizes

            check_sizes(fetch_small_files(config), pool.tp, pool.dp, role)


def remove_cluster() -> None:
    """Remove everything in this cluster's Ray namespace, and nothing of Ray's other users."""
    from deploy.controller.state_store import erase_state
    from deploy.runtime.worker_group import remove_all_groups

    erase_state()  # This comes first, because it ends a controller that still runs.
    remove_all_groups()


def _run_controllers(spec: LaunchSpec, replies: socket.socket, leave: threading.Event) -> None:
    """Keep a controller running on one address. Each replacement adopts the running workers."""
    import ray
    from ray.exceptions import RayActorError, RayError, RayTaskError
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    from deploy.actor import FULL_PRIORITY
    from deploy.controller.controller import Controller
    from deploy.runtime.worker_group import cause_of

    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    actor_class: Any = ray.remote(Controller)
    address, announced, failed_starts = spec.config.control_address or "127.0.0.1:0", False, 0

    def result(call: ray.ObjectRef, patience_s: float) -> Any:
        """Wait for a call's result, and raise FrozenError if the controller stops answering pings.

        Patience is counted in polls and not in time, so that a stall of Ray's head or of this
        machine costs only one poll.
        """
        ping, looks = controller.ping.remote(), 0
        while not leave.is_set():
            if ray.wait([call], timeout=_LOOK_S)[0]:
                return ray.get(call)
            if ray.wait([ping], timeout=0)[0]:
                ping, looks = controller.ping.remote(), 0
            elif (looks := looks + 1) * _LOOK_S > patience_s:
                raise FrozenError(f"it was frozen for {patience_s:g} s")
            else:
                ray.nodes()  # This waits for Ray's head, as the controller may be doing.
        return None

    while not leave.is_set():
        options = actor_class.options(
            num_cpus=0, scheduling_strategy=here, runtime_env={"env_vars": FULL_PRIORITY}
        )
        controller = options.remote(ray.put(spec.config), ray.put(spec.secret))
        try:
            failed_starts += 1
            if address := result(controller.start.remote(address), _FROZEN_AT_START_S):
                if not announced:
                    _send(replies, address=address)
                announced, failed_starts = True, 0
                result(controller.run.remote(), _FROZEN_S)
                ray.wait([controller.stop.remote()], timeout=_STOP_TIMEOUT_S)
        except FrozenError as error:
            log.warning(_REPLACED, error)
            ray.kill(controller)
            # Ray sends SIGKILL only seconds after it has asked the actor to exit.
            _await_closing(address, leave)
        except RayError as error:
            cause = error.cause if isinstance(error, RayTaskError) else None
            if isinstance(cause, ConfigError) and not announced:
                raise cause from None
            # Once it serves, a controller's bug or a failed call of Ray must not end the workers.
            replaceable = announced or isinstance(error, RayActorError)
            if not replaceable or failed_starts >= _CONTROLLER_ATTEMPTS:
                return _send(replies, failure=f"the controller failed: {cause_of(error)}")
            log.warning(_REPLACED, cause_of(error))
            leave.wait(0 if isinstance(error, RayActorError) else _CRASH_PAUSE_S)
        finally:
            ray.kill(controller)
    return None


def _await_closing(address: str, leave: threading.Event) -> None:
    """Wait until the killed controller's port refuses connections, so that it can be reused."""
    with contextlib.suppress(OSError, ConfigError):  # ConfigError means that it never took a port.
        endpoint = split_address(address, "--control-address")
        while not leave.wait(_LOOK_S):
            socket.create_connection(endpoint, _CONNECT_TIMEOUT_S).close()


def _send(replies: socket.socket, **reply: str) -> None:
    with contextlib.suppress(OSError):  # The parent may be gone.
        replies.sendall(msgspec.json.encode(DriverReply(**reply)) + b"\n")


def main() -> None:
    parent = socket.socket(fileno=os.dup(sys.stdin.fileno()))
    # Ray's daemons must not inherit the socket.
    os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
    folder = Path.cwd()
    leave, has_actors = threading.Event(), threading.Lock()

    def end() -> NoReturn:
        clean_up(os.getpid(), folder)
        os._exit(0)

    def await_parent() -> None:
        with contextlib.suppress(OSError):
            parent.recv(1)
        leave.set()
        has_actors.acquire(timeout=2 * _STOP_TIMEOUT_S)
        end()

    if not (line := parent.makefile("rb").readline()):
        end()
    spec = msgspec.json.decode(line, type=LaunchSpec)
    threading.Thread(target=await_parent).start()
    os.environ.update(QUIET_RAY)
    options = {"namespace": f"kvferry-{secrets.token_hex(8)}", "logging_level": logging.ERROR}
    config = spec.config
    log_to_stderr("driver", config.log_format)
    try:
        check_ranks(config)
        if config.ray_address:
            join_ray(config.ray_address, options)
        else:
            pools = [config.pool(role) for role in ROLES]
            tiers_gib = sum(pool.workers * (pool.kv_offloading_size or 0) for pool in pools)
            check_host_fits(sum(pool.workers * pool.ranks for pool in pools), tiers_gib)
            start_ray(folder, options)
        with has_actors:
            try:
                _run_controllers(spec, parent, leave)
            finally:
                remove_cluster()
    except ConfigError as error:
        _send(parent, failure=str(error))
    except (Exception, SystemExit) as error:  # Ray turns SIGTERM into SystemExit.
        _send(parent, failure=f"Ray failed: {error!r}")
    leave.wait()


if __name__ == "__main__":
    main()
