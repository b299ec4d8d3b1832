"""A Ray cluster whose nodes have loopback addresses, in a network that has nothing else."""

import contextlib
import json
import subprocess
import sys

import psutil

from deploy.driver import confine_ray
from deploy.launcher import clean_up, make_ray_folder
from tests.support.network import only_loopback
from tests.support.serving import PATIENCE_S, alive, environment, wait_for

HEAD = "127.0.0.2"
RAY_ADDRESS = f"{HEAD}:6379"
LEFTOVERS = """
import ray
from ray.experimental.internal_kv import _internal_kv_list
ray.init("auto", logging_level="ERROR")
groups = [g["name"] for g in ray.util.placement_group_table().values() if g["state"] != "REMOVED"]
print(groups + _internal_kv_list("kvferry"), end="")
"""


class RayNodes:
    def __init__(self, folder):
        self.folder, self.processes = folder, []
        self.env = environment(**confine_ray(folder), RAY_TMPDIR=str(folder))
        del self.env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]  # which allows a single node only

    def add(self, address, *flags, resources=None, env=None):
        """A node of one CPU. HEAD comes first."""
        command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--num-cpus=1"]
        command += [f"--resources={json.dumps({'TPU': 0} | (resources or {}))}"]
        command += ["--object-store-memory=80000000", f"--node-ip-address={address}", *flags]
        head = ["--head", "--include-dashboard=false"]
        log = self.folder / f"{address}.log"
        with log.open("w") as output:
            started = subprocess.Popen(
                command + (head if address == HEAD else [f"--address={RAY_ADDRESS}"]),
                env=self.env | (env or {}),
                cwd=self.folder,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self.processes.append(node := psutil.Process(started.pid))
        wait_for(lambda: "--block" in log.read_text() or not alive([node]), "a Ray node")
        assert alive([node]), log.read_text()
        return node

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
