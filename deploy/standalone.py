"""`kvferry controller`: a controller in this process, whose workers outlive it."""

import contextlib
import logging
import os
from collections.abc import Iterator

from deploy.runtime.driver import QUIET_RAY, check_ranks, join_ray
from protocol.cluster import ClusterConfig
from protocol.errors import KvferryError

log = logging.getLogger(__name__)


@contextlib.contextmanager
def ray_connection(address: str, name: str) -> Iterator[None]:
    os.environ.update(QUIET_RAY)
    # Ray puts the working folder first on every worker's import path, so it must not be the user's.
    os.chdir("/")
    # Ray would relay only the logs of workers that this very process started.
    options = {"log_to_driver": False, "logging_level": logging.ERROR}
    join_ray(address, options | {"namespace": f"kvferry-{name}"})
    import ray

    try:
        yield
    except ray.exceptions.RayError as error:
        reason = str(error).strip().partition("\n")[0]
        raise KvferryError(f"Ray's head was lost, and the workers with it: {reason}") from None
    finally:
        ray.shutdown()


async def run_controller(config: ClusterConfig, secret: str) -> None:
    """Run until cancelled, or until another controller takes over."""
    from deploy.controller.controller import Controller

    assert config.control_address
    check_ranks(config)
    controller = Controller(config, secret, persistent=True)
    log.info("listening on %s", await controller.start(config.control_address))
    try:
        await controller.run()
    finally:
        await controller.leave()
