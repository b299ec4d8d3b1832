"""Whom the policies admit, by Kubernetes's and Cilium's documented rules. Nothing enforces them."""

from ipaddress import ip_address, ip_network

import pytest

from tests.deploy.helm.kubernetes import (
    PRESETS,
    pod_templates,
    render,
)

CILIUM = "--api-versions=cilium.io/v2/CiliumNetworkPolicy"
ON_THE_HOST = [name for name in sorted(PRESETS) if name.startswith("mi")]
FLASH = PRESETS["mi355x-flash"]
CALLED_BY_WORKERS = {"head", "controller"}
# These are in the default ranges of flannel, k3s and Calico, and in a cloud's.
OTHER_PODS = ["10.244.1.7", "10.42.0.9", "192.168.7.3", "172.20.0.5"]


def selects(selector, labels):
    expressions = selector.get("matchExpressions", [])
    assert {each["operator"] for each in expressions} <= {"In"}
    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        labels.get(each["key"]) in each["values"] for each in expressions
    )


def open_to(manifests, address=None, entity=None):
    """Gives the components that admit a stranger's address, or a node as Cilium sees it."""

    def admits(policy, labels):
        spec = policy["spec"]
        if policy["kind"] == "CiliumNetworkPolicy":
            entities = [name for rule in spec["ingress"] for name in rule["fromEntities"]]
            return selects(spec["endpointSelector"], labels) and entity in entities
        return selects(spec["podSelector"], labels) and any(
            not rule.get("from") or any(map(holds_address, rule["from"]))
            for rule in spec.get("ingress", [])
            if "ports" not in rule  # That one is the API's.
        )

    def holds_address(peer):
        block = peer.get("ipBlock")
        return address and block and ip_address(address) in ip_network(block["cidr"])

    policies = [each for each in manifests if each["kind"].endswith("NetworkPolicy")]
    return {
        name
        for name, template in pod_templates(manifests).items()
        if any(admits(policy, template["metadata"]["labels"]) for policy in policies)
    }


@pytest.mark.parametrize("preset", ON_THE_HOST)
def test_under_cilium_a_presets_workers_reach_the_head_and_the_controller(preset):
    manifests = render(*PRESETS[preset], CILIUM).values()
    for entity in ("host", "remote-node"):
        assert open_to(manifests, entity=entity) == CALLED_BY_WORKERS
    assert not open_to(manifests, entity="world")


@pytest.mark.parametrize("preset", ON_THE_HOST)
def test_a_preset_that_sees_no_node_admits_no_pod_and_says_so(preset):
    manifests = render(*PRESETS[preset])
    assert not any(open_to(manifests.values(), address) for address in OTHER_PODS)
    notes = manifests["NetworkPolicy", "kvferry-nodes"]["metadata"]["annotations"]
    assert "Set networkPolicy.nodeCidrs" in notes["kvferry/warning"]


@pytest.mark.parametrize(
    ("flags", "policy", "wanted"),
    [
        (FLASH, {"cilium": True}, True),
        ([*FLASH, CILIUM], {"nodeCidrs": ["10.0.0.0/8"]}, True),
        ([*FLASH, CILIUM], {"cilium": False}, False),
        ([*FLASH, CILIUM], {"enabled": False}, False),
        ([*FLASH, "--api-versions=cilium.io/v2"], {}, False),
        ([CILIUM], {}, False),  # Its workers are on the pod network.
    ],
)
def test_a_cilium_policy_is_made_only_where_it_is_needed(flags, policy, wanted):
    manifests = render(*flags, values={"networkPolicy": policy})
    assert (("CiliumNetworkPolicy", "kvferry-nodes") in manifests) == wanted
