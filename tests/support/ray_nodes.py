"""A Ray cluster whose nodes have loopback addresses, in a network that has nothing else."""

import contextlib
import json
import subprocess
import sys

import psutil

from deploy.runtime.driver import confine_ray
from deploy.runtime.launcher import clean_up, make_ray_folder
from tests.support.network import only_loopback
from tests.support.serving import PATIENCE_S, environment, wait_for

HEAD = "127.0.0.2"
RAY_ADDRESS = f"{HEAD}:6379"
LEFTOVERS = """
import ray
from ray.experimental.internal_kv import _internal_kv_list
ray.init("auto", logging_level="ERROR")
groups = [g["name"] for g in ray.util.placement_group_table().values() if g["state"] != "REMOVED"]
print(groups + _internal_kv_list("kvferry"), end="")
"""


def ray_environment(folder):
    """For the nodes of a confined Ray cluster, and for whatever joins them."""
    env = environment(**confine_ray(folder), RAY_TMPDIR=str(folder))
    del env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]  # which allows a single node only
    return env


class RayNode:
    """Starts at once, with one CPU, in a session of its own. `prefix` goes before its command."""

    def __init__(self, folder, env, address, head, resources, flags=(), prefix=()):
        command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--num-cpus=1"]
        command += [f"--resources={json.dumps({'TPU': 0} | resources)}"]
        command += ["--object-store-memory=80000000", f"--node-ip-address={address}", *flags]
        as_head = ["--head", "--include-dashboard=false"]
        command += as_head if address == head else [f"--address={head}:6379"]
        self._log = folder / f"{address}.log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*prefix, *command],
                env=env,
                cwd=folder,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def wait_until_up(self):
        def has_ended():
            return self.process.poll() is not None

        wait_for(lambda: "--block" in self._log.read_text() or has_ended(), "a Ray node")
        assert not has_ended(), self._log.read_text()


class RayNodes:
    def __init__(self, folder):
        self.folder, self.env, self.processes = folder, ray_environment(folder), []

    def add(self, address, *flags, resources=None, env=None):
        """HEAD comes first."""
        node = RayNode(self.folder, self.env | (env or {}), address, HEAD, resources or {}, flags)
        self.processes.append(psutil.Process(node.process.pid))
        node.wait_until_up()
        return self.processes[-1]

    def leftovers(self):
        """The placement groups, and kvferry's records."""
        command = [sys.executable, "-c", LEFTOVERS]
        return subprocess.check_output(command, env=self.env, text=True, timeout=PATIENCE_S)


@contextlib.contextmanager
def ray_nodes():
    with only_loopback():
        cluster = RayNodes(make_ray_folder())
        try:
            yield cluster
        finally:
            for node in cluster.processes:
                clean_up(node.pid, cluster.folder)
