"""What the chart renders, judged by Helm, a real API server, and the programs that read it."""

import json
import re

import pytest
import yaml
from msgspec.structs import replace

from deploy.controller.pool_state import PoolState
from deploy.controller.pools import Pools
from deploy.pod import address
from protocol.cluster import ROLES
from protocol.errors import ConfigError
from tests.deploy.cluster.test_decisions import make_ready
from tests.deploy.helm.kubernetes import (
    CHART,
    PRESETS,
    Refused,
    api_server,
    as_pods,
    cluster_config,
    helm,
    render,
)
from tests.support.serving import ROOT

OPERATOR_KINDS = ["v1/PodMonitor", "v1/PrometheusRule", "v1alpha1/ScrapeConfig"]
EVERYTHING = yaml.safe_load("""
image: {tag: "1.0", pullSecrets: [registry]}
config:
  prefill: {workers: 0, min_workers: 0}
  decode: {workers: 3, tp: 2}
  min_workers: 2
  autoscale: "false"
  drain_grace_s: 0.5
  max_body_bytes: 1MiB
  default_chat_template_kwargs: {thinking: false, reasoning_effort: high}
secrets: {existing: "123", requireApiKey: false}
env: [{name: HOME, value: /models}, {name: HF_HOME, value: $(HOME)/hub}]
volumes: [{name: models, persistentVolumeClaim: {claimName: models}}]
volumeMounts: [{name: models, mountPath: /models}]
head: {minAvailable: 0, nodeSelector: {pool: small}, annotations: {a: b}}
router: {replicas: 3, tolerations: [{operator: Exists}]}
workers:
  {gpuResource: amd.com/gpu, hugePages: 1Gi, supplementalGroups: [110], env: [{name: BOTH}]}
prefill:
decode: {shmSize: 2Gi, env: [{name: ONLY, value: decode}], resources: {requests: {cpu: 5}}}
cache: {size: 1Ti, storageClass: shared}
network: {attachments: [rail0, other/rail1], interface: net1}
rdma:
  {enabled: true, resources: {rdma/a: 1}, gidIndex: 0, trafficClass: 104, hostFiles: [/lib/a.so]}
service: {type: LoadBalancer, port: 80}
ingress: {enabled: true, className: nginx, host: llm.example.com, tlsSecret: tls}
networkPolicy: {clients: [{podSelector: {}}], nodeCidrs: [10.1.0.0/16]}
""")


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("kubernetes")) as server:
        server.kubectl("create", "namespace", "strict")
        rule = "pod-security.kubernetes.io/enforce=restricted"
        server.kubectl("label", "namespace", "strict", rule)
        yield server


@pytest.mark.parametrize("preset", [*sorted(PRESETS), "every value"])
def test_a_preset_is_accepted(kubernetes, preset):
    flags, values = (PRESETS[preset], {}) if preset in PRESETS else ([], EVERYTHING)
    helm("lint", "--strict", CHART, *flags, values=values)
    manifests = render(*flags, values=values)
    pods = as_pods(manifests)
    kubernetes.create([*manifests.values(), *pods.values()], "--dry-run=server")

    has_rdma = preset not in ("cpu", "nvidia")
    unprivileged = [pod for name, pod in pods.items() if not (has_rdma and name in ROLES)]
    kubernetes.create(unprivileged, "--dry-run=server", "--namespace=strict")
    if has_rdma:
        with pytest.raises(Refused, match="IPC_LOCK"):
            kubernetes.create([pods["decode"]], "--dry-run=server", "--namespace=strict")


@pytest.mark.parametrize("preset", sorted(PRESETS))
def test_rays_autoscaler_sees_room_for_one_worker_in_each_pod(preset):
    from ray.autoscaler._private.kuberay import autoscaling_config

    manifests = render(*PRESETS[preset])
    config = cluster_config(manifests)
    kinds = autoscaling_config._derive_autoscaling_config_from_ray_cr(
        manifests["RayCluster", "kvferry"]
    )["available_node_types"]
    for role in ROLES:
        pool, offered = config.pool(role), kinds[role]["resources"]
        assert offered[pool.ray_resource] == pool.ranks
        assert offered["GPU"] == (pool.ranks if config.device == "cuda" else 0)
        assert kinds[role]["max_workers"] == pool.max_workers > pool.workers


@pytest.mark.parametrize("preset", [name for name in sorted(PRESETS) if name.startswith("mi")])
def test_deepseek_runs_as_dp8ep8_in_both_pools(preset):
    config = cluster_config(render(*PRESETS[preset]))
    assert [(config.pool(role).tp, config.pool(role).dp) for role in ROLES] == [(1, 8), (1, 8)]


@pytest.mark.parametrize(
    ("preset", "model", "method"),
    [
        ("mi355x-flash", "flash-0731", "dspark"),
        ("mi355x-pro-mtp", "pro-0813", "dspark"),
        ("mi355x-pro-mtp", "r1", "mtp"),
    ],
)
def test_a_models_overlay_keeps_its_presets_pools(preset, model, method):
    config = cluster_config(render(*PRESETS[preset], "--values", CHART / f"models/{model}.yaml"))
    assert config.model.lower().endswith(model)
    assert (config.speculative_method, config.decode.dp) == (method, 8)


@pytest.mark.parametrize("preset", [name for name in sorted(PRESETS) if name != "cpu"])
def test_a_changed_setting_waits_for_no_node_beyond_the_presets_own(preset):
    config = replace(cluster_config(render(*PRESETS[preset])), ray_address="auto")
    nodes = {
        role: (role, {"CPU": 8, "GPU": pool.ranks, pool.ray_resource: pool.ranks})
        for role, pool in zip(ROLES, map(config.pool, ROLES), strict=True)
    }
    before = Pools(config, "secret", PoolState(), lambda: nodes)
    before.follow_settings()
    for slot in before.state.slots:
        make_ready(before, slot)

    after = Pools(replace(config, max_num_seqs=7), "secret", before.state, lambda: nodes)
    for slot in list(after.state.slots):
        assert after.renew_one()
        assert (slot.pending_action, slot.awaits_successor) == ("replace", False)
        assert len(after.state.slots) == 2 and after.on_dismissed(slot)
        make_ready(after, slot)
    assert not after.renew_one()


def test_a_wrong_manifest_is_refused(kubernetes):
    cluster = render()["RayCluster", "kvferry"]
    cluster["spec"]["workerGroupSpecs"][0]["maxReplica"] = 1
    with pytest.raises(Refused, match=r"unknown field.*maxReplica"):
        kubernetes.create([cluster], "--dry-run=server")
    pod = as_pods(render(values={"workers": {"resources": {"requests": {"memory": "9Gi"}}}}))
    with pytest.raises(Refused, match="less than or equal to memory limit"):
        kubernetes.create([pod["decode"]], "--dry-run=server")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ("routers: {}", "routers"),
        ("router: {replicas: two}", "replicas"),
        ("config: {max_modle_len: 9}", "did you mean max_model_len"),
        ("config: {decode: {worker: 2}}", "config.decode.worker .* did you mean workers"),
        ("config: {transport: rdma}", "config.transport takes auto, "),
        ("config: {decode: two}", "takes a number, not two"),
        ("config: {decode: 9}", "raise config.max_workers"),
        ("config: {min_workers: 2}", "config.prefill.workers is 1, which is below its min_workers"),
        ("config: {decode: 0}", "config.decode must be at least 1"),
        ("config: {decode: {tp: 0}}", "config.decode.tp must be at least 1, not 0"),
        ("config: {decode: {tp: 1.5}}", "must be a whole number, not 1.5"),
        ("config: {gpu_memory_utilization: '90'}", "must be at most 1, not 90"),
        ("config: {queue_timeout_s: 0}", "must be above 0"),
        ("config: {served_model_name: 1.10}", "served_model_name must be in quotes"),
        ("config: {kernels: {sparse_prefill: on}}", "kernels.sparse_prefill must be in quotes"),
        ("config: {transport: shm}", "cannot cross between pods"),
        ("config: {autoscale: true}", "needs config.ttft_target_s"),
        ("config: {api_key: x}", "set by the chart"),
        ("config: {decode: {ray_resource: x}}", "set by the chart"),
        ("networkPolicy:", "missing property 'networkPolicy'"),
        ("workers: {resources: {requests: {cpu: null}}}", "missing property 'cpu'"),
        ("config: {device: cuda}", "gpuResource"),
        ("config: {drain_grace_s: 2m}", "plain seconds"),
        ("network: {hostNetwork: true}", "nodeCidrs"),
        ("cache: {size: 1Gi, volume: {emptyDir: {}}}", "not both"),
    ],
)
def test_wrong_values_are_told_why(values, message):
    with pytest.raises(Refused, match=message):
        render(values=yaml.safe_load(values))


def test_values_reach_the_pods_that_they_are_for():
    manifests = render(values=EVERYTHING)
    pods = as_pods(manifests)
    containers = {name: pod["spec"]["containers"][0] for name, pod in pods.items()}
    env = {name: {e["name"]: e.get("value") for e in c["env"]} for name, c in containers.items()}
    wanted = {"HOME": "/models", "HF_HOME": "$(HOME)/hub", "KVFERRY_INTERFACE": "net1"}
    wanted |= {"MORI_IB_GID_INDEX": "0", "MORI_IO_TC": "104"}
    assert wanted.items() <= env["prefill"].items()
    assert [name for name in env if "ONLY" in env[name]] == ["decode"]
    names = [entry["name"] for entry in containers["decode"]["env"]]
    assert len(names) == len(set(names)) and names[-2:] == ["BOTH", "ONLY"]
    assert pods["decode"]["spec"]["securityContext"]["supplementalGroups"] == [110]
    assert containers["decode"]["resources"] == {
        "requests": {"cpu": 5, "memory": "4Gi"},
        "limits": {"memory": "4Gi", "amd.com/gpu": 2, "rdma/a": 1, "hugepages-2Mi": "1Gi"},
    }
    assert containers["prefill"]["resources"]["limits"]["amd.com/gpu"] == 1
    networks = pods["decode"]["metadata"]["annotations"]["k8s.v1.cni.cncf.io/networks"]
    assert networks == "rail0,other/rail1"
    budgets = {name: m["spec"] for (kind, name), m in manifests.items() if "Budget" in kind}
    kept = {name.removeprefix("kvferry-"): spec["minAvailable"] for name, spec in budgets.items()}
    assert kept == {"head": 0, "router": 2, "prefill": 0, "decode": 2}
    assert ("Secret", "kvferry") not in manifests
    config = cluster_config(manifests)
    assert (config.prefill.workers, config.max_body_bytes) == (0, 1 << 20)
    assert config.default_chat_template_kwargs == {"thinking": False, "reasoning_effort": "high"}


def test_each_alert_links_to_the_sites_runbook():
    kind = "--api-versions=monitoring.coreos.com/v1/PrometheusRule"
    manifests = render(kind, "--set=monitoring.runbookUrl=https://example.com/runbook")
    [group] = manifests["PrometheusRule", "kvferry"]["spec"]["groups"]
    links = {rule["alert"]: rule["annotations"]["runbook_url"] for rule in group["rules"]}
    assert links["KvferryPairDown"] == "https://example.com/runbook#kvferrypairdown"


def test_the_dashboards_and_alerts_are_shipped_as_they_are():
    manifests = render(*(f"--api-versions=monitoring.coreos.com/{k}" for k in OPERATOR_KINDS))
    shipped = manifests["ConfigMap", "kvferry-dashboards"]["data"]
    sources = sorted(ROOT.glob("deploy/grafana/*.json"))
    assert sources and {name: json.loads(text) for name, text in shipped.items()} == {
        f"kvferry-{path.name}": json.loads(path.read_text()) for path in sources
    }
    rules = yaml.safe_load((ROOT / "deploy/prometheus/alerts.yml").read_text())
    assert manifests["PrometheusRule", "kvferry"]["spec"] == rules
    [discovery] = manifests["ScrapeConfig", "kvferry-workers"]["spec"]["httpSDConfigs"]
    assert discovery["url"] == "http://kvferry.default.svc:8000/metrics/targets"


def test_an_upgrade_and_a_rollback_keep_the_secrets_and_the_pods(kubernetes):
    def state():
        spec = kubernetes.get("raycluster", "a-kvferry")["spec"]
        return kubernetes.get("secret", "a-kvferry")["data"], spec

    def settings():
        return kubernetes.get("configmap", "a-kvferry")["data"]["cluster.yaml"]

    kubernetes.helm("install", "a", CHART)
    as_rays_autoscaler = [
        {"op": "replace", "path": "/spec/workerGroupSpecs/1/replicas", "value": 3}
    ]
    patch = ("patch", "raycluster", "a-kvferry", "--type=json")
    kubernetes.kubectl(*patch, "--patch", json.dumps(as_rays_autoscaler))
    secrets, spec = state()
    assert len(set(secrets.values())) == 3

    values = {"config": {"max_num_seqs": 7}}
    kubernetes.helm("upgrade", "a", CHART, "--force-conflicts", values=values)
    assert "max_num_seqs" in settings()
    assert state() == (secrets, spec)  # KubeRay would replace every pod for a changed spec

    kubernetes.rollback("a")
    assert "max_num_seqs" not in settings()
    assert state()[0] == secrets

    kubernetes.helm("install", "b", CHART)
    assert set(kubernetes.get("secret", "b-kvferry")["data"].values()).isdisjoint(secrets.values())


def test_the_default_image_is_this_version():
    [version] = re.findall(r'^version = "(.+)"', (ROOT / "pyproject.toml").read_text(), re.M)
    images = {pod["spec"]["containers"][0]["image"] for pod in as_pods(render()).values()}
    assert images == {f"kvferry:{version}"}


def test_the_nvidia_image_looks_where_gke_mounts_the_driver():
    recipe = (ROOT / "deploy/Dockerfile").read_text().replace("\\\n", "")
    settings = " ".join(re.findall(r"^ENV (.+)", recipe, re.M)).split()
    env = dict(setting.split("=", 1) for setting in settings)
    assert env["LD_LIBRARY_PATH"].endswith("/usr/local/nvidia/lib64")
    assert env["PATH"].endswith(":/usr/local/nvidia/bin")


def test_a_pod_advertises_the_interface_that_is_named(monkeypatch):
    monkeypatch.setenv("POD_IP", "10.1.2.3")
    assert address() == "10.1.2.3"
    monkeypatch.setenv("KVFERRY_INTERFACE", "lo")
    assert address() == "127.0.0.1"
    monkeypatch.setenv("KVFERRY_INTERFACE", "net9")
    with pytest.raises(ConfigError, match=r"net9 has no IPv4 address.* lo"):
        address()


def decode_group(**values):
    """Gives the group, its pods' GPUs, its disruption budget and its pool's settings."""
    values["workers"] = {"gpuResource": "amd.com/gpu"} | values.get("workers", {})
    manifests = render(values=values)
    group = manifests["RayCluster", "kvferry"]["spec"]["workerGroupSpecs"][1]
    [container] = group["template"]["spec"]["containers"]
    gpus = container["resources"]["limits"]["amd.com/gpu"]
    assert f'--resources={{"kvferry-decode":{gpus}}}' in container["command"]
    budget = manifests["PodDisruptionBudget", "kvferry-decode"]["spec"]["minAvailable"]
    return group, gpus, budget, cluster_config(manifests).decode


@pytest.mark.parametrize(
    ("pool", "hosts", "gpus"),
    [
        ({"dp": 16}, 2, 8),
        ({"tp": 2, "dp": 6}, 2, 6),
        ({"dp": 8, "ranks_per_node": 2}, 4, 2),
        ({"dp": 16, "ranks_per_node": 16}, 1, 16),
    ],
)
def test_a_large_worker_spans_pods(pool, hosts, gpus):
    group, asked, budget, settings = decode_group(config={"decode": pool | {"workers": 3}})
    assert (group.get("numOfHosts", 1), group["replicas"], group["maxReplicas"]) == (hosts, 3, 8)
    assert (asked, settings.ranks_per_node, budget) == (gpus, gpus, 3 * hosts - 1)


def test_small_workers_share_a_pod():
    config = {"decode": {"workers": 3, "tp": 4}}
    group, gpus, budget, _ = decode_group(config=config, decode={"workersPerPod": 2})
    assert (group["replicas"], group["maxReplicas"], gpus, budget) == (2, 4, 8, 1)
    with pytest.raises(Refused, match="spans 2 pods, so its workersPerPod must be 1"):
        decode_group(config={"decode": {"dp": 16}}, workers={"workersPerPod": 2})
    with pytest.raises(Refused, match="ranks_per_node must divide a worker's 16 ranks"):
        decode_group(config={"decode": {"dp": 16, "ranks_per_node": 5}})
