"""A Ray cluster whose nodes each have a network namespace. None of them has a way out.

The calling thread moves into the head's, which also holds the bridge between them.
"""

import contextlib
import os
import shutil
import subprocess

import pytest

from deploy.runtime.launcher import clean_up, make_ray_folder
from tests.support.network import only_loopback
from tests.support.ray_nodes import RayNode, ray_environment
from tests.support.serving import wait_for

HEAD = "192.0.2.1"
RAY_ADDRESS = f"{HEAD}:6379"


def ip(arguments, inside=()):
    subprocess.run([*inside, "ip", *arguments.split()], check=True)


class Node(RayNode):
    def __init__(self, folder, env, address, resources):
        self.address, self._folder = address, folder
        self._inside, self._holder = (), None
        if address != HEAD:
            self._plug_in()
        super().__init__(folder, env, address, HEAD, resources, prefix=self._inside)

    @contextlib.contextmanager
    def cut_from(self, other):
        """Packets vanish in both directions, and neither side is told."""
        self._nft(f"""
            table ip cut {{
                chain i {{ type filter hook input priority 0; ip saddr {other.address} drop; }}
            }}""")
        other._nft(f"""
            table ip cut {{
                chain i {{ type filter hook input priority 0; ip saddr {self.address} drop; }}
            }}""")
        yield
        for node in (self, other):
            node._nft("delete table ip cut")

    def power_off(self):
        """The cable goes first, so that no dying process gets to close a connection."""
        if self._holder:
            ip(f"link delete {self._cable}")
            self._holder.kill()
            self._holder.wait()
            self._holder = None
        if self.process.returncode is None:
            clean_up(self.process.pid, self._folder / "nothing")
            self.process.wait()

    def _plug_in(self):
        self._holder = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
        theirs, ours = f"/proc/{self._holder.pid}/ns/net", "/proc/thread-self/ns/net"
        wait_for(lambda: os.readlink(theirs) != os.readlink(ours), "a network namespace")
        self._inside, self._cable = ("nsenter", f"--net={theirs}"), f"to{self._holder.pid}"
        ip(f"link add {self._cable} type veth peer name eth0 netns {self._holder.pid}")
        ip(f"link set {self._cable} master switch up")
        for step in (
            f"address add {self.address}/24 dev eth0",
            "link set eth0 up",
            "link set lo up",
        ):
            ip(step, self._inside)

    def _nft(self, rules):
        subprocess.run([*self._inside, "nft", "-f", "-"], input=rules + "\n", text=True, check=True)


@contextlib.contextmanager
def ray_nodes():
    """Gives the environment to join them, and a function that adds one. Add HEAD first."""
    if not all(map(shutil.which, ["nft", "nsenter", "unshare"])):
        pytest.skip("needs nftables and util-linux")
    with only_loopback(), contextlib.ExitStack() as stack:
        ip("link add switch address 02:00:00:00:00:01 type bridge")
        ip(f"address add {HEAD}/24 dev switch")
        ip("link set switch up")
        folder = make_ray_folder()
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        env = ray_environment(folder)

        def add(address, **resources):
            node = Node(folder, env, address, resources)
            stack.callback(node.power_off)
            node.wait_until_up()
            return node

        yield env, add
