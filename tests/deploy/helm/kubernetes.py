"""A real Kubernetes API server with KubeRay's schema, alone in a network. It runs no pod."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from kvferry.config_file import check_settings
from protocol.cluster import parse_cluster_config
from tests.support.network import only_loopback
from tests.support.serving import PATIENCE_S, ROOT, wait_for

CHART = ROOT / "deploy/helm/kvferry"
PRESETS = {"cpu": []} | {path.stem: ["--values", path] for path in CHART.glob("presets/*.yaml")}
RAY_SCHEMA = ROOT.parent / "shared/data/kuberay/ray.io_rayclusters.yaml"
TOOLS = f"{Path.home()}/.cache/kvferry/kubernetes/bin{os.pathsep}{os.environ['PATH']}"
SUBNET = "10.244.0"
HOST, PORT = f"{SUBNET}.1", 6443


class Refused(Exception):
    pass


def tool(name):
    return shutil.which(name, path=TOOLS) or pytest.skip(
        f"needs {name}: run tests/deploy/helm/setup.sh"
    )


def run(*command, stdin=None, **options):
    result = subprocess.run(
        list(map(str, command)),
        input=stdin,
        capture_output=True,
        text=True,
        timeout=PATIENCE_S,
        **options,
    )
    if result.returncode:
        raise Refused(result.stdout + result.stderr)
    return result.stdout


def helm(*arguments, values=None, **options):
    return run(tool("helm"), *arguments, "--values=-", stdin=json.dumps(values or {}), **options)


def render(*flags, values=None):
    """Gives the manifests by kind and name."""
    documents = yaml.safe_load_all(helm("template", "kvferry", CHART, *flags, values=values))
    return {(d["kind"], d["metadata"]["name"]): d for d in documents if d}


def pod_templates(manifests):
    """By component."""
    templates = []
    for manifest in manifests:
        if manifest["kind"] == "Deployment":
            templates.append(manifest["spec"]["template"])
        elif manifest["kind"] == "RayCluster":
            groups = [manifest["spec"]["headGroupSpec"], *manifest["spec"]["workerGroupSpecs"]]
            templates += [group["template"] for group in groups]
    return {t["metadata"]["labels"]["app.kubernetes.io/component"]: t for t in templates}


def as_pods(manifests):
    """KubeRay's schema knows a pod's fields, but not the rules for their values."""
    return {
        name: {"apiVersion": "v1", "kind": "Pod", "spec": template["spec"]}
        | {"metadata": template["metadata"] | {"name": name}}
        for name, template in pod_templates(manifests.values()).items()
    }


def cluster_config(manifests):
    text = manifests["ConfigMap", "kvferry"]["data"]["cluster.yaml"]
    return parse_cluster_config(check_settings(yaml.safe_load(text)))


def node(name, address, capacity, labels=None, annotations=None, **spec):
    """A Node as its kubelet would register it."""
    labels = {"kubernetes.io/hostname": name} | (labels or {})
    addresses = [{"type": "InternalIP", "address": address}, {"type": "Hostname", "address": name}]
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": labels, "annotations": annotations or {}},
        "spec": spec,
        "status": {"addresses": addresses, "capacity": capacity | {"pods": 110}},
    }


class ApiServer:
    def __init__(self, folder):
        self.token, self.certificate = secrets.token_hex(16), folder / "apiserver.crt"
        self._env = {"HOME": str(folder), "KUBECONFIG": str(folder / "kubeconfig")}
        server = {"server": f"https://{HOST}:{PORT}"}
        server["certificate-authority"] = str(self.certificate)
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": self.token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (folder / "kubeconfig").write_text(json.dumps(config))

    def helm(self, *arguments, values=None):
        return helm(*arguments, values=values, env=self._env)

    def rollback(self, release):
        return run(tool("helm"), "rollback", release, "--force-conflicts", env=self._env)

    def kubectl(self, *arguments, stdin=None):
        return run(tool("kubectl"), *arguments, stdin=stdin, env=self._env)

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "--output=json"))

    def create(self, manifests, *flags):
        self.kubectl("create", "--filename=-", *flags, stdin=yaml.safe_dump_all(manifests))

    @contextlib.contextmanager
    def scheduler(self):
        flags = f"--kubeconfig={self._env['KUBECONFIG']}", "--secure-port=0", "--leader-elect=false"
        with subprocess.Popen([tool("kube-scheduler"), *flags]) as process:
            try:
                yield
            finally:
                process.kill()

    def wait_until(self, *arguments):
        def succeeds():
            with contextlib.suppress(Refused):
                self.kubectl(*arguments)
                return True

        wait_for(succeeds, f"kubectl {arguments} to succeed")


@contextlib.contextmanager
def api_server(folder):
    """It listens on the bridge `pods`, which leads nowhere else."""
    if not RAY_SCHEMA.exists():
        pytest.skip(f"needs KubeRay's schema at {RAY_SCHEMA}")
    server, key, storage = ApiServer(folder), folder / "key", "http://127.0.0.1:2379"
    (folder / "tokens").write_text(f"{server.token},admin,admin,system:masters")
    run(tool("openssl"), "genrsa", "-out", key, 2048)
    etcd = [tool("etcd"), f"--data-dir={folder}/etcd", f"--listen-client-urls={storage}"]
    etcd.append(f"--advertise-client-urls={storage}")
    flags = {
        "etcd-servers": storage,
        "bind-address": HOST,
        "advertise-address": HOST,
        "secure-port": PORT,
        "cert-dir": folder,
        "token-auth-file": folder / "tokens",
        "service-account-key-file": key,
        "service-account-signing-key-file": key,
        "service-account-issuer": "https://localhost",
        "service-cluster-ip-range": "10.96.0.0/24",
        "disable-admission-plugins": "ServiceAccount,TaintNodesByCondition",
        "allow-privileged": "true",
    }
    api = [tool("kube-apiserver"), *(f"--{name}={value}" for name, value in flags.items())]
    with only_loopback(), contextlib.ExitStack() as stack, open(folder / "log", "w") as log:
        # Without an address of its own it borrows a pod's, and is cut off for a while by its end.
        run("ip", "link", "add", "pods", "address", "02:00:00:00:00:01", "up", "type", "bridge")
        run("ip", "address", "add", f"{HOST}/24", "dev", "pods")
        for command in (etcd, api):
            process = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            stack.callback(process.kill)
        server.wait_until("get", "--raw=/readyz")
        server.kubectl("create", "--filename", RAY_SCHEMA)
        server.wait_until("get", "rayclusters")
        yield server
