"""Does the jobs of the kubelet and of KubeRay's operator, with namespaces in place of containers.

A pod gets its own network, process ids and mounts, and the user, variables and command of its
template. Its image is this machine's file system, less the packages that the router's leaves out.
"""

import base64
import contextlib
import json
import os
import re
import shlex
import socket
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

import grpc
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.deploy.helm.kubernetes import HOST, PORT, SUBNET, pod_templates, run
from tests.support.serving import PATIENCE_S, ROOT, environment, wait_for

ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"
ROUTER_IMAGE = "kvferry-router"


class Node:
    """Runs the pods of the one release that is installed."""

    def __init__(self, kubernetes, folder):
        self.kubernetes, self.folder, self.pods = kubernetes, folder, []
        self.hosts = folder / "hosts"
        self.hosts.write_text("127.0.0.1 localhost\n")
        self.read_release()

    def read_release(self):
        kinds = "deployments,rayclusters,services,secrets,configmaps"
        self.objects = self.kubernetes.get(kinds)["items"]
        self.templates = pod_templates(self.objects)
        [self.ray_cluster] = [o["metadata"]["name"] for o in self._all("RayCluster")]

    def start(self, component):
        pod = Pod(self, component, len(self.pods) + 2)
        self.pods.append(pod)
        names = [pod.name, *self._services_of(pod)]
        kept = [
            line for line in self.hosts.read_text().splitlines() if line.split()[1] not in names
        ]
        self.hosts.write_text("\n".join([*kept, *(f"{pod.ip} {name}" for name in names), ""]))
        pod.start()
        return pod

    def data(self, kind, name):
        [found] = [o["data"] for o in self._all(kind) if o["metadata"]["name"] == name]
        decode = (lambda value: base64.b64decode(value).decode()) if kind == "Secret" else str
        return {key: decode(value) for key, value in found.items()}

    def _all(self, kind):
        return [found for found in self.objects if found["kind"] == kind]

    def _services_of(self, pod):
        if pod.component == "head":
            yield f"{self.ray_cluster}-head-svc"
        for service in self._all("Service"):
            selector = service["spec"].get("selector")
            if selector and selector.items() <= pod.labels.items():
                for port in service["spec"]["ports"]:  # nothing here translates ports
                    assert port["port"] == pod.port(port["targetPort"])
                yield service["metadata"]["name"]


class Pod:
    def __init__(self, node, component, number):
        self._node, self.component = node, component
        self.name, self.ip = f"{component}-{number}", f"{SUBNET}.{number}"
        self.second_ip = f"{SUBNET}.{100 + number}"  # as Multus would add
        template = node.templates[component]
        self.labels, self.spec = template["metadata"]["labels"], template["spec"]
        [self.container] = self.spec["containers"]
        self._user = self.spec["securityContext"]["runAsUser"]
        self._folder = node.folder / self.name
        self._folder.mkdir()
        self._log = self._folder / "log"
        self._log.touch()
        os.chown(self._log, self._user, self._user)  # as a container runtime does
        self._env = {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTHONPATH": environment()["PYTHONPATH"],
            "OMP_NUM_THREADS": "1",
            "USER": "kvferry",
        }
        if self.container["image"].startswith(ROUTER_IMAGE):
            self._env["PYTHONPATH"] = f"{self._absent_packages()}:{self._env['PYTHONPATH']}"
        self._env |= {entry["name"]: self._value(entry) for entry in self.container["env"]}

    @property
    def log(self):
        return self._log.read_text()

    def start(self):
        if self.component in ("head", "prefill", "decode"):
            self._join_ray_cluster()
        steps = [
            "read _",
            "ip link set lo up",
            "ip link set eth0 up",
            f"ip address add {self.ip}/24 dev eth0",
            f"ip address add {self.second_ip}/24 dev eth0 label eth0:1",
            f"ip route add default via {HOST}",
            f"hostname {self.name}",
            f"mount --bind {self._node.hosts} /etc/hosts",
            "mount --bind /dev/null /etc/resolv.conf",  # or gRPC waits for a name server
            "mkdir -p /tmp/ray",
            *(f"mount -t tmpfs none {path}" for path in ("/srv", "/run", "/tmp/ray")),
        ]
        for mount, source in self._mounts():
            path, mode = mount["mountPath"], "ro" if mount.get("readOnly") else "rw"
            source = Path(source, mount.get("subPath", ""))
            steps += [f"mkdir -p {path}", f"mount --bind -o {mode} {source} {path}"]
        command = [self._expand(word) for word in self.container["command"]]
        steps.append(f"exec {shlex.join(self._as_user(command))}")
        isolate = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
        with self._log.open("a") as log:
            self.process = subprocess.Popen(
                [*isolate, "sh", "-ec", "\n".join(steps)],
                env=self._env,
                cwd="/",
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
            )
        [self.first] = wait_for(psutil.Process(self.process.pid).children, "the first process")
        peer = ("peer", "name", "eth0", "netns", self.first.pid)
        run("ip", "link", "add", self.name, "master", "pods", "up", "type", "veth", *peer)
        self.process.stdin.write(b"\n")
        self.process.stdin.close()

    def kill(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self.first.kill()  # and with it, every process of the pod
        self.process.wait()

    def spawn(self, *command, **options):
        """Like `kubectl exec`."""
        enter = ["nsenter", "--target", str(self.first.pid), "--net", "--uts", "--pid", "--mount"]
        with self._log.open("a") as log:
            defaults = {"env": self._env, "stdout": log, "stderr": log}
            return subprocess.Popen([*enter, *self._as_user(command)], **defaults | options)

    def succeeds(self, *command):
        return self.spawn(*command).wait(PATIENCE_S) == 0

    def passes(self, probe):
        assert self.process.poll() is None, f"{self.name} ended:\n{self.log}"
        with contextlib.suppress(OSError, grpc.RpcError):
            match self.container[f"{probe}Probe"]:
                case {"exec": {"command": command}}:
                    return self.succeeds(*command)
                case {"tcpSocket": {"port": port}}:
                    socket.create_connection((self.ip, self.port(port))).close()
                case {"httpGet": {"port": port, "path": path}}:
                    urllib.request.urlopen(f"http://{self.ip}:{self.port(port)}{path}").close()
                case {"grpc": {"port": port}}:
                    with grpc.insecure_channel(f"{self.ip}:{port}") as channel:
                        check = health_pb2_grpc.HealthStub(channel).Check
                        reply = check(health_pb2.HealthCheckRequest(), timeout=5)
                    return reply.status == reply.SERVING
                case unknown:
                    raise AssertionError(unknown)
            return True
        return False

    def wait_until_ready(self):
        for probe in ("startup", "readiness", "liveness"):
            wait_for(lambda probe=probe: self.passes(probe), f"{self.name}'s {probe} probe")

    def delete(self):
        """Gives the exit status of the first process, which alone is signalled."""
        if hook := self.container.get("lifecycle"):
            assert self.succeeds(*hook["preStop"]["exec"]["command"]), self.log
        self.first.terminate()
        return self.process.wait(self.spec.get("terminationGracePeriodSeconds", 30))

    def port(self, port):
        return {p["name"]: p["containerPort"] for p in self.container["ports"]}.get(port, port)

    def _as_user(self, command):
        """It may still read everything, since Python may be in root's home."""
        user = [f"--reuid={self._user}", f"--regid={self._user}", "--clear-groups"]
        reader = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
        return ["setpriv", *user, *reader, *command]

    def _absent_packages(self):
        recipe = (ROOT / "deploy/Dockerfile.router").read_text()
        names = re.search(r'ARG WITHOUT="(.+)"', recipe)[1].split("|")
        return self._volume({f"{name}.py": "raise ModuleNotFoundError(__name__)" for name in names})

    def _expand(self, word):
        return re.sub(r"\$\((\w+)\)", lambda match: self._env[match[1]], word)

    def _value(self, entry):
        match entry.get("valueFrom"):
            case {"secretKeyRef": {"name": name, "key": key}}:
                return self._node.data("Secret", name)[key]
            case {"fieldRef": {"fieldPath": "status.podIP"}}:
                return self.ip
            case {"resourceFieldRef": {"resource": "requests.cpu"}}:
                return str(self.container["resources"]["requests"]["cpu"])
        return entry["value"]

    def _mounts(self):
        volumes = {volume["name"]: volume for volume in self.spec["volumes"]}
        for mount in self.container["volumeMounts"]:
            match volumes[mount["name"]]:
                case {"hostPath": {"path": path}}:
                    yield mount, path
                case {"configMap": {"name": name}}:
                    yield mount, self._volume(self._node.data("ConfigMap", name))
                case {"emptyDir": _}:
                    yield mount, self._volume({}, mode=0o777)
        if self.spec["automountServiceAccountToken"]:
            api = self._node.kubernetes
            files = {"token": api.token, "ca.crt": api.certificate.read_text()}
            yield {"mountPath": ACCOUNT}, self._volume(files)

    def _volume(self, files, mode=0o755):
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        folder.chmod(mode)
        for name, text in files.items():
            (folder / name).write_text(text)
        return folder

    def _join_ray_cluster(self):
        """What KubeRay adds to a pod, and by which Ray's autoscaler knows it."""
        is_head = self.component == "head"
        group = "headgroup" if is_head else self.component
        self._env |= {"RAY_CLOUD_INSTANCE_ID": self.name, "RAY_NODE_TYPE_NAME": group}
        if is_head:
            self._env |= {"RAY_enable_autoscaler_v2": "true", "KUBERAY_CRD_VER": "v1"}
            self._env |= {"RAY_HEAD_POD_NAME": self.name, "KUBERNETES_SERVICE_HOST": HOST}
            self._env |= {"KUBERNETES_SERVICE_PORT_HTTPS": str(PORT)}
        labels = {"ray.io/cluster": self._node.ray_cluster, "ray.io/group": group}
        labels["ray.io/node-type"] = "head" if is_head else "worker"
        metadata = {"name": self.name, "labels": self.labels | labels}
        api = self._node.kubernetes
        api.create([{"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": self.spec}])
        running = {"name": self.container["name"], "state": {"running": {}}}
        status = {"status": {"podIP": self.ip, "phase": "Running", "containerStatuses": [running]}}
        api.kubectl("patch", "pod", self.name, "--subresource=status", "-p", json.dumps(status))
