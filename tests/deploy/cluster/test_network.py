"""What a cluster binds and connects to, seen inside a network that has only loopback."""

import ipaddress
import os
import re
import shutil
import signal
import subprocess
import sys

import pytest

from tests.support.network import only_loopback
from tests.support.oracle import assert_greedy, random_prompt
from tests.support.ray_nodes import RAY_ADDRESS, ray_nodes
from tests.support.serving import COMMAND, alive, names, serve, wait_for

NODES = ["127.0.0.2", "127.0.0.3"]
BYSTANDER = """
import ray
ray.init("auto", namespace="another-tenant")
Actor = ray.remote(type("Bystander", (), {}))
ray.get(Actor.options(name="bystander", lifetime="detached").remote().__ray_ready__.remote())
"""
# It prints all that Ray's head tells about each named actor.
LOOK_UP = """
import os, sys, grpc, ray
from ray.core.generated import gcs_service_pb2 as messages, gcs_service_pb2_grpc as services
ray.init("auto", logging_level="ERROR")
head = services.ActorInfoGcsServiceStub(grpc.insecure_channel(sys.argv[1]))
token = [("authorization", "Bearer " + os.environ["RAY_AUTH_TOKEN"])]
for each in ray.util.list_named_actors(all_namespaces=True):
    request = messages.GetNamedActorInfoRequest(name=each["name"], ray_namespace=each["namespace"])
    print(head.GetNamedActorInfo(request, metadata=token).SerializeToString())
"""
SECRET = "a secret of this test"


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def test_an_embedded_cluster_listens_on_and_connects_to_loopback_alone(tiny_model, tmp_path):
    if not shutil.which("strace"):
        pytest.skip("needs strace")
    trace = tmp_path / "trace"
    calls = "--trace=connect,sendto,sendmmsg"
    strace = (
        "strace",
        "--follow-forks",
        "--seccomp-bpf",
        "-qq",
        calls,
        "--output",
        trace,
        *COMMAND,
    )
    flags = ("--device", "cpu", "--transport", "tcp")
    with only_loopback(), serve(tiny_model(), *flags, command=strace) as server:
        server.complete(random_prompt(40))
        listening = subprocess.run(["ss", "-Hlntu"], capture_output=True, text=True, check=True)
    bound = [
        line.split()[4].rpartition(":")[0].strip("[]") for line in listening.stdout.splitlines()
    ]
    assert len(bound) > 10 and "*" not in bound and all(map(is_loopback, bound)), listening.stdout

    pattern = r'port=htons\((\d+)\).*?(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"'
    targets = set(re.findall(pattern, trace.read_text()))
    assert len(targets) > 10
    assert not [(port, host) for port, host in targets if port == "53" or not is_loopback(host)]


def test_joining_a_ray_cluster_uses_its_nodes_and_leaves_it_as_it_was(tiny_model):
    def actors():
        found = names(process for node in nodes for process in node.children(recursive=True))
        return sorted(name[5:11] for name in found if re.match("ray::(Bys|Con|Wor)", name))

    with ray_nodes() as cluster:
        env, nodes = cluster.env, [cluster.add(address) for address in NODES]
        subprocess.run([sys.executable, "-c", BYSTANDER], env=env, check=True, timeout=300)
        flags = "--ray-address", RAY_ADDRESS, "--device", "cpu", "--env", f"A_TOKEN={SECRET}"
        flags += "--control-address", "127.0.0.1:7000"
        with serve(tiny_model(), *flags, env=env | {"KVFERRY_SECRET": SECRET}) as server:
            hosts = [re.search(r"//(.*):", worker["address"])[1] for worker in server.workers()]
            assert sorted(hosts) == NODES
            prompt = random_prompt(70)
            assert_greedy(tiny_model(), prompt, server.complete(prompt))
            wait_for(lambda: server.total("kv_bytes_received"), "bytes to cross")
            assert actors() == ["Bystan", "Contro", "Worker", "Worker"]
            below = [process for node in nodes for process in node.children(recursive=True)]
            ranks = [each for each in alive(below) if "deploy.runtime.rank" in each.cmdline()]
            assert [rank.nice() for rank in ranks] == [os.nice(0)] * 2
            look_up = [sys.executable, "-c", LOOK_UP, RAY_ADDRESS]
            told = subprocess.check_output(look_up, env=env, text=True, timeout=300)
            assert "deploy.actor" in told and SECRET not in told
            os.kill(server.process.pid, signal.SIGKILL)
            wait_for(lambda: actors() == ["Bystan"], "our actors to be removed")
        wait_for(lambda: cluster.leftovers() == "[]", "our groups and records to be removed")
        assert alive(nodes) == nodes
