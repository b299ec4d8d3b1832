"""The values that every component takes, under the names that other charts use."""

import pytest
import yaml

from protocol.cluster import ROLES
from tests.deploy.helm.kubernetes import Refused, api_server, as_pods, render

DIGEST, OTHER_DIGEST = "sha256:" + "a" * 64, "sha256:" + "b" * 64
# These reach a pod's spec as they are.
PLAIN = yaml.safe_load("""
priorityClassName: system-cluster-critical
schedulerName: gang
runtimeClassName: sandbox
serviceAccountName: models
automountServiceAccountToken: true
initContainers: [{name: prepare, image: tools, command: ["true"]}]
topologySpreadConstraints:
  - {maxSkew: 2, topologyKey: rack, whenUnsatisfiable: DoNotSchedule, labelSelector: {}}
""")
USUAL = PLAIN | yaml.safe_load("""
image: {repository: own, pullPolicy: Always, pullSecrets: [own]}
podLabels: {team: "123"}
podAnnotations: {note: "on"}
podSecurityContext: {runAsUser: 1000660000}
securityContext: {readOnlyRootFilesystem: true}
envFrom: [{secretRef: {name: tokens}}]
volumes: [{name: scratch, emptyDir: {}}]
volumeMounts: [{name: scratch, mountPath: /tmp}]
""")


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("kubernetes")) as server:
        kind = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass"}
        server.create([kind | {"metadata": {"name": "sandbox"}, "handler": "runsc"}])
        yield server


@pytest.fixture(scope="module")
def default_pods():
    return as_pods(render())


def specs(text):
    pods = as_pods(render(values=yaml.safe_load(text)))
    return {name: pod["spec"] for name, pod in pods.items()}


@pytest.mark.parametrize("section", ["head", "controller", "router", "workers", "decode"])
def test_a_components_values_reach_its_pods_and_no_others(kubernetes, default_pods, section):
    manifests = render(values={section: USUAL})
    pods = as_pods(manifests)
    kubernetes.create([*manifests.values(), *pods.values()], "--dry-run=server")

    changed = {name for name, pod in default_pods.items() if pod != pods[name]}
    assert changed == (set(ROLES) if section == "workers" else {section})
    for name in changed:
        metadata, spec = pods[name]["metadata"], pods[name]["spec"]
        [container] = spec["containers"]
        assert {key: spec[key] for key in PLAIN} == PLAIN
        assert (metadata["labels"]["team"], metadata["annotations"]["note"]) == ("123", "on")
        assert (container["image"].partition(":")[0], container["imagePullPolicy"]) == (
            "own",
            "Always",
        )
        assert spec["imagePullSecrets"] == [{"name": "own"}]
        assert spec["securityContext"]["runAsUser"] == 1000660000
        assert spec["securityContext"]["runAsNonRoot"]
        assert container["securityContext"] == {
            "readOnlyRootFilesystem": True,
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
        }
        assert container["envFrom"] == USUAL["envFrom"]
        assert spec["volumes"][-1:] == USUAL["volumes"]
        assert container["volumeMounts"][-1:] == USUAL["volumeMounts"]


def test_a_digest_is_never_joined_to_another_image():
    pods = specs(f"""
    image: {{repository: big, tag: "1.0", digest: "{DIGEST}"}}
    router: {{image: {{repository: small}}}}
    controller: {{image: {{pullPolicy: Always, tag: ""}}}}
    workers: {{image: {{repository: gpu, digest: "{OTHER_DIGEST}"}}}}
    decode: {{image: {{tag: trial}}}}
    """)
    assert {name: spec["containers"][0]["image"] for name, spec in pods.items()} == {
        "head": f"big@{DIGEST}",
        "controller": f"big@{DIGEST}",
        "router": "small:1.0",
        "prefill": f"gpu@{OTHER_DIGEST}",
        "decode": "gpu:trial",
    }


def test_a_pools_lists_add_to_those_of_all_workers_and_win_a_name():
    pods = specs("""
    envFrom: [{secretRef: {name: all}}]
    workers:
      volumes: [{name: a, emptyDir: {}}, {name: b, emptyDir: {}}]
      initContainers: [{name: first, image: tools}]
    decode:
      envFrom: [{secretRef: {name: own}}]
      volumes: [{name: b, hostPath: {path: /b}}]
      initContainers: [{name: second, image: tools}]
    """)
    a, b = {"name": "a", "emptyDir": {}}, {"name": "b", "emptyDir": {}}
    assert pods["prefill"]["volumes"][-2:] == [a, b]
    assert pods["decode"]["volumes"][-2:] == [a, {"name": "b", "hostPath": {"path": "/b"}}]
    assert [each["name"] for each in pods["decode"]["initContainers"]] == ["first", "second"]
    sources = pods["decode"]["containers"][0]["envFrom"]
    assert [source["secretRef"]["name"] for source in sources] == ["all", "own"]


def test_a_spread_without_a_selector_counts_the_pools_own_pods():
    pods = specs("""
    workers:
      topologySpreadConstraints: [{maxSkew: 1, topologyKey: a, whenUnsatisfiable: DoNotSchedule}]
    """)
    for name in ("router", *ROLES):
        [spread] = pods[name]["topologySpreadConstraints"]
        assert spread["labelSelector"]["matchLabels"]["app.kubernetes.io/component"] == name


def test_the_charts_security_yields_to_the_users(kubernetes):
    values = yaml.safe_load("""
    rdma: {enabled: true}
    head: {podSecurityContext: {runAsUser: null, runAsGroup: null, fsGroup: null}}
    controller: {securityContext: {runAsUser: 0}}
    router: {podSecurityContext: {runAsNonRoot: false, seccompProfile: {type: Unconfined}}}
    prefill: {securityContext: {privileged: true}}
    decode: {securityContext: {capabilities: {add: [SYS_PTRACE]}}}
    """)
    pods = as_pods(render(values=values))
    kubernetes.create(pods.values(), "--dry-run=server")
    of_pod = {name: pod["spec"]["securityContext"] for name, pod in pods.items()}
    assert {"runAsUser", "runAsGroup", "fsGroup"}.isdisjoint(of_pod["head"])
    assert "runAsNonRoot" not in of_pod["controller"]
    assert of_pod["router"]["runAsNonRoot"] is False
    assert of_pod["router"]["seccompProfile"] == {"type": "Unconfined"}
    capabilities = pods["decode"]["spec"]["containers"][0]["securityContext"]["capabilities"]
    assert capabilities == {"drop": ["ALL"], "add": ["IPC_LOCK", "SYS_PTRACE"]}


@pytest.mark.parametrize("claim", ["models", "kvferry-cache"])
def test_every_pod_that_reads_the_model_mounts_its_claim_once(kubernetes, default_pods, claim):
    models = {"volume": {"persistentVolumeClaim": {"claimName": claim}}, "subPath": "hub"}
    pods = as_pods(render(values={"models": models, "cache": {"size": "1Ti"}}))
    kubernetes.create(pods.values(), "--dry-run=server")
    assert pods.pop("head") == default_pods["head"]
    for pod in pods.values():
        volumes, [container] = pod["spec"]["volumes"], pod["spec"]["containers"]
        [name] = [each["name"] for each in volumes if models["volume"].items() <= each.items()]
        mount = {"name": name, "mountPath": "/srv/models", "subPath": "hub", "readOnly": True}
        assert mount in container["volumeMounts"]
        assert {"name": "HF_HUB_OFFLINE", "value": "1"} in container["env"]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ("models: {subPath: hub}", "models.subPath needs models.volume"),
        ("image: {digest: abc}", "image/digest.*sha256"),
        ("workers: {priorityClassName: High Priority}", "workers/priorityClassName"),
        ("workers: {podLabels: {team: a b}}", "podLabels/team"),
        ("router: {podLabels: {kvferry/cluster: x}}", "router: podLabels cannot set kvferry/"),
        ("workers: {volumes: [{name: cache}]}", "has a volume named cache already"),
        ("decode: {initContainers: [{name: a}]}", "missing property 'image'"),
        ("head: {securityContext: {fsGroup: 1}}", "fsGroup belongs in podSecurityContext"),
        ("head: {automountServiceAccountToken: false}", "automountServiceAccountToken.*true"),
    ],
)
def test_wrong_values_are_told_why(values, message):
    with pytest.raises(Refused, match=message):
        specs(values)


def test_only_the_routers_get_the_tenants_and_the_admin_key():
    pods = specs("secrets: {tenants: teams, admin: root}")
    router = pods.pop(next(name for name in pods if "router" in name))
    [container] = router["containers"]
    assert "--tenants-file=/srv/tenants/tenants.yaml" in container["command"]
    mount = {"name": "tenants", "mountPath": "/srv/tenants", "readOnly": True}
    assert mount in container["volumeMounts"]
    assert {"name": "tenants", "secret": {"secretName": "teams"}} in router["volumes"]
    source = {"secretKeyRef": {"name": "root", "key": "admin_key"}}
    assert {"name": "KVFERRY_ADMIN_KEY", "valueFrom": source} in container["env"]
    assert "teams" not in str(pods) and "admin_key" not in str(pods)
