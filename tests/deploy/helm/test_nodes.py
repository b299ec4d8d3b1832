"""The presets among nodes that exist only as objects, with the real kube-scheduler."""

import copy
import json

import pytest
import yaml

from protocol.cluster import ROLES
from tests.deploy.helm.kubernetes import CHART, PRESETS, Refused, api_server, as_pods, node, render
from tests.deploy.helm.test_network_policy import CALLED_BY_WORKERS, FLASH, OTHER_PODS, open_to
from tests.support.serving import wait_for


def gpu_nodes(resource, capacity, label):
    taints = [{"key": resource, "effect": "NoSchedule"}]
    return [
        node(f"gpu-{n}", f"10.0.0.{n}", capacity, labels={label: "true"}, taints=taints)
        for n in (1, 2)
    ]


def instinct_nodes(memory):
    capacity = {"cpu": 96, "memory": memory, "amd.com/gpu": 8, "rdma/hca_shared_devices_a": 63}
    return gpu_nodes("amd.com/gpu", capacity, "feature.node.kubernetes.io/amd-gpu")


SMALL = node("small", "10.0.0.9", {"cpu": 8, "memory": "16Gi"})
# Pods get 94% of a node's 128 GiB, 2 TiB or 3 TiB.
ONE_NVIDIA_GPU = {"cpu": 12, "memory": "120Gi", "nvidia.com/gpu": 1}
NODES = {
    "cpu": [SMALL],
    "nvidia": [SMALL, *gpu_nodes("nvidia.com/gpu", ONE_NVIDIA_GPU, "nvidia.com/gpu.present")],
    "mi300x": instinct_nodes("1925Gi"),
    "mi355x": instinct_nodes("2888Gi"),
}
AUTOSCALER = {"name": "autoscaler", "image": "ray"}
AUTOSCALER["resources"] = {"limits": {"cpu": "500m", "memory": "512Mi"}}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("kubernetes")) as server, server.scheduler():
        yield server


@pytest.fixture
def kubernetes(cluster):
    yield cluster
    cluster.kubectl("delete", "pods,nodes", "--all", "--force", "--wait=false")


def pods_of(manifests):
    """Gives the pods that the Deployments and KubeRay 1.7 would make, by component."""
    groups = manifests["RayCluster", "kvferry"]["spec"]["workerGroupSpecs"]
    counts = {group["groupName"]: group["replicas"] for group in groups} | {"head": 1}
    pods = as_pods(manifests)
    for name in counts:
        ports = pods[name]["spec"]["containers"][0]["ports"]
        if "metrics" not in [port["name"] for port in ports]:
            ports.append({"name": "metrics", "containerPort": 8080})
    pods["head"]["spec"]["containers"].append(AUTOSCALER)
    for name in ("controller", "router"):
        spec = manifests["Deployment", f"kvferry-{name}"]["spec"]
        surge = spec["strategy"].get("rollingUpdate", {}).get("maxSurge", 0)
        counts[name] = spec["replicas"] + surge
    return {
        name: [renamed(pod, f"{name}-{n}") for n in range(counts[name])]
        for name, pod in pods.items()
    }


def renamed(pod, name):
    pod = copy.deepcopy(pod)
    pod["metadata"]["name"] = name
    return pod


def agent_on(host):
    """Another's pod that has the node's port 8080, as node-local DNS does."""
    name = host["metadata"]["name"]
    container = {"name": "agent", "image": "agent", "ports": [{"containerPort": 8080}]}
    spec = {"nodeName": name, "hostNetwork": True, "containers": [container]}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": f"on-{name}"}, "spec": spec}


def install(kubernetes, preset, nodes):
    """Gives the pods by component, and each pod's node once all have one."""

    def placed():
        found = kubernetes.get("pods")["items"]
        hosts = {pod["metadata"]["name"]: pod["spec"].get("nodeName") for pod in found}
        return all(hosts.values()) and hosts

    kubernetes.create([*nodes, *map(agent_on, nodes)])
    pods = pods_of(render(*PRESETS[preset]))
    kubernetes.create(pod for replicas in pods.values() for pod in replicas)
    return pods, wait_for(placed, "every pod to have a node")


@pytest.mark.parametrize("preset", sorted(PRESETS))
def test_a_preset_fits_the_nodes_that_it_names_also_while_its_routers_roll(kubernetes, preset):
    pods, hosts = install(kubernetes, preset, NODES[preset.partition("-")[0]])
    workers = {hosts[f"{role}-0"] for role in ROLES}
    assert workers == ({"small"} if preset == "cpu" else {"gpu-1", "gpu-2"})

    kubernetes.create([renamed(pods["decode"][0], "third-worker")])
    [verdict] = wait_for(
        lambda: kubernetes.get("pod", "third-worker")["status"].get("conditions"), "the scheduler"
    )
    assert verdict.get("reason") == "Unschedulable"


def test_the_head_and_the_controller_keep_off_gpu_nodes_if_there_is_another(kubernetes):
    _, hosts = install(kubernetes, "mi300x-flash", [SMALL, *NODES["mi300x"]])
    assert hosts["head-0"] == hosts["controller-0"] == "small"


def test_the_network_policy_admits_the_gpu_nodes_that_helm_finds(kubernetes):
    def dry_run(**policy):
        arguments = ("install", "kvferry", CHART, *FLASH, "--dry-run=server", "--output=json")
        release = json.loads(kubernetes.helm(*arguments, values={"networkPolicy": policy}))
        return list(filter(None, yaml.safe_load_all(release["manifest"]))), release["info"]["notes"]

    gpus = {"amd.com/gpu": 8}
    calico = {"projectcalico.org/IPv4IPIPTunnelAddr": "192.168.7.0"}
    flannel = {"flannel.alpha.coreos.com/backend-type": "vxlan"}
    kubernetes.create([SMALL])
    with pytest.raises(Refused, match=r"found no node with amd\.com/gpu"):
        dry_run()
    kubernetes.create(
        [
            node("a", "10.0.0.1", gpus, annotations=calico, podCIDRs=["10.42.0.0/24"]),
            node("b", "fd00::2", gpus, annotations=flannel, podCIDRs=["10.244.1.0/24"]),
        ]
    )
    found, notes = dry_run()
    kubernetes.create(found, "--dry-run=server")
    given, _ = dry_run(nodeCidrs=["10.0.0.8/29"])

    for address in ("10.0.0.1", "192.168.7.0", "fd00::2", "10.244.1.0"):
        assert open_to(found, address) == CALLED_BY_WORKERS
        assert address in notes
        assert not open_to(given, address)
    for address in ("10.0.0.9", "10.42.0.0", "fd00::3", *OTHER_PODS):
        assert not open_to(found, address)
    assert open_to(given, "10.0.0.9") >= CALLED_BY_WORKERS
