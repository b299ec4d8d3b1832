"""Installs the chart and runs its pods, which catches a chart that is valid but wrong."""

import contextlib
import itertools
import json
import shutil
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from protocol.cluster import ROLES
from tests.deploy.helm.kubernetes import CHART, api_server
from tests.deploy.helm.pods import ROUTER_IMAGE, Node
from tests.support.oracle import assert_greedy, random_prompt
from tests.support.serving import PATIENCE_S, wait_for


class Release:
    def __init__(self, node, model):
        self.node, self.model = node, model
        self.pods = {name: node.start(name) for name in ("head", "controller", "router")}
        self.url = f"http://{self.pods['router'].ip}:8000"
        self.key = node.data("Secret", "kvferry")["api_key"]

    def client(self, key=None):
        options = {"api_key": key or self.key, "max_retries": 0, "timeout": PATIENCE_S}
        return openai.OpenAI(base_url=f"{self.url}/v1", **options)

    def assert_answers(self, prompt, max_tokens=8):
        reply = self.client().completions.create(
            model="tiny",
            prompt=prompt,
            max_tokens=max_tokens,
            temperature=0,
            extra_body={"ignore_eos": True, "return_token_ids": True},
        )
        assert_greedy(self.model, prompt, reply.choices[0].token_ids)

    @contextlib.contextmanager
    def traffic(self):
        """Every request that is sent during the block must get the right tokens."""
        done, times = threading.Event(), [time.monotonic()]

        def send():
            while not done.wait(0.05):
                self.assert_answers(random_prompt(30, seed=len(times)), 64)
                times.append(time.monotonic())

        with ThreadPoolExecutor(1) as pool:
            sending = pool.submit(send)
            try:
                wait_for(lambda: len(times) > 1 or sending.done(), "a first answer")
                yield
                answered = len(times)
                wait_for(lambda: len(times) > answered + 1 or sending.done(), "a last answer")
            finally:
                done.set()
        sending.result()
        pause = max(later - earlier for earlier, later in itertools.pairwise(times))
        print(
            f"{len(times) - 1} answers in {times[-1] - times[0]:.0f} s, at most {pause:.1f} s apart"
        )

    def replicas(self):
        groups = self.node.kubernetes.get("raycluster", "kvferry")["spec"]["workerGroupSpecs"]
        return {group["groupName"]: group["replicas"] for group in groups}

    def start_autoscaler(self):
        """KubeRay runs this in a second container of the head's pod."""
        cluster = ("--cluster-name=kvferry", "--cluster-namespace=default")
        self.pods["head"].spawn("ray", "kuberay-autoscaler", *cluster)

    def get(self, path):
        request = urllib.request.Request(self.url + path)
        request.add_header("Authorization", f"Bearer {self.key}")
        with urllib.request.urlopen(request) as reply:
            return json.load(reply)

    def workers_on(self, pod):
        return [w for w in self.get("/v1/cluster")["workers"] if w["node"] == pod.second_ip]


def fill_hub_cache(cache, model):
    repository, commit = cache / "models--somebody--tiny", "c" * 40
    shutil.copytree(model, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)


def values(folder, **settings):
    config = {"model": "somebody/tiny", "served_model_name": "tiny", "prefill": {"tp": 2}}
    config["min_remote_tokens"] = 0  # A quiet cluster would hand no short prompt off.
    return {
        "config": config | settings,
        "models": {"volume": {"hostPath": {"path": str(folder)}}, "subPath": "hub"},
        "router": {"image": {"repository": ROUTER_IMAGE}},
        "network": {"interface": "eth0:1"},
    }


@contextlib.contextmanager
def installed(folder, model, **settings):
    """Gives a Release without workers' pods. Afterwards a failed test shows every pod's log."""
    fill_hub_cache(folder / "hub", model)
    with api_server(folder) as kubernetes:
        kubernetes.helm("install", "kvferry", CHART, values=values(folder, **settings))
        node = Node(kubernetes, folder)
        try:
            yield Release(node, model)
        finally:
            for pod in node.pods:
                pod.kill()
                print(f"--- {pod.name}\n{pod.log}")


@pytest.fixture(scope="module")
def release(tmp_path_factory, tiny_model):
    with installed(tmp_path_factory.mktemp("release"), tiny_model()) as release:
        pods = release.pods
        for name in ("head", "controller"):
            pods[name].wait_until_ready()
        wait_for(lambda: pods["router"].passes("startup"), "the router to start")
        assert not pods["router"].passes("readiness")
        pods |= {role: release.node.start(role) for role in ROLES}
        for role in ROLES:
            wait_for(lambda role=role: pods[role].passes("startup"), "a Ray node")
        wait_for(lambda: pods["router"].passes("readiness"), "the router")
        yield release


def test_every_probe_passes_and_a_chat_is_answered(release):
    for pod in release.pods.values():
        pod.wait_until_ready()
    chat = {"model": "tiny", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4}
    assert release.client().chat.completions.create(**chat).usage.completion_tokens
    with pytest.raises(openai.AuthenticationError):
        release.client("wrong").chat.completions.create(**chat)

    release.assert_answers(random_prompt(70))
    decode = release.pods["decode"]
    wait_for(lambda: release.workers_on(decode)[0]["kv_bytes_received"], "bytes to cross")
    for role in ROLES:
        [worker] = release.workers_on(release.pods[role])
        assert (worker["role"], worker["transport"]) == (role, "tcp")
        assert worker["id"] in release.pods[role].log
    targets = [target for group in release.get("/metrics/targets") for target in group["targets"]]
    assert {target.partition(":")[0] for target in targets} == {
        release.pods["prefill"].second_ip,
        decode.second_ip,
    }
    for target in targets:
        with urllib.request.urlopen(f"http://{target}/metrics") as reply:
            assert b"kvferry_worker_" in reply.read()


def test_scaling_adds_a_pod_and_deleting_one_loses_no_request(release):
    pods, old = release.pods, release.pods["decode"]
    assert not pods["router"].succeeds("kvferry", "scale", "--decode=9")
    assert "max_workers" in pods["router"].log

    release.start_autoscaler()
    scale = pods["router"].spawn("kvferry", "scale", "--decode=2")
    wait_for(lambda: release.replicas() == {"prefill": 1, "decode": 2}, "Ray to ask for a pod")
    pods["decode"] = release.node.start("decode")
    assert not pods["decode"].passes("readiness")
    assert scale.wait(PATIENCE_S) == 0
    pods["decode"].wait_until_ready()

    [worker] = release.workers_on(old)
    with release.traffic():
        old.delete()
    assert f"{worker['id']} has drained" in old.log
    assert not [w for w in release.get("/v1/cluster")["workers"] if w["restarts"]]
    assert pods["router"].succeeds("kvferry", "scale", "--decode=1")


@pytest.mark.slow
def test_new_settings_reach_the_workers_while_they_serve(release):
    node, pods = release.node, release.pods

    def has_successor(role):
        workers = release.get("/v1/cluster")["workers"]
        return (role, "starting") in {(w["role"], w["state"]) for w in workers}

    def renewed():
        workers = release.get("/v1/cluster")["workers"]
        return {(w["state"], w["kv_cache_tokens"]) for w in workers} == {("ready", 2048)}

    changed = values(node.folder, kv_cache_tokens=2048)
    node.kubernetes.helm("upgrade", "kvferry", CHART, "--force-conflicts", values=changed)
    node.read_release()
    with release.traffic():
        assert pods["controller"].delete() == 0
        pods["controller"] = node.start("controller")
        old = [pods[role] for role in ROLES]
        for role in ROLES:  # no sooner, or Ray's autoscaler may remove the pod as idle
            wait_for(lambda role=role: has_successor(role), f"a new {role} worker to be wanted")
            pods[role] = node.start(role)
        wait_for(renewed, "every worker to have the new pool")
    for pod in old:
        pod.kill()


@pytest.mark.slow
def test_without_a_surge_new_settings_reach_the_workers_in_their_own_pods(release):
    node, pods = release.node, release.pods

    def renewed():
        workers = release.get("/v1/cluster")["workers"]
        assert len(workers) <= 2
        return [(w["state"], w["kv_cache_tokens"]) for w in workers] == [("ready", 1024)] * 2

    # The wait for a third node would outlast this test.
    settings = {"max_surge": 0, "startup_stall_timeout_s": 1800, "kv_cache_tokens": 1024}
    changed = values(node.folder, **settings)
    node.kubernetes.helm("upgrade", "kvferry", CHART, "--force-conflicts", values=changed)
    node.read_release()
    with release.traffic():
        assert pods["controller"].delete() == 0
        pods["controller"] = node.start("controller")
        wait_for(renewed, "every worker to have the new pool")
    for role in ROLES:
        assert [worker["role"] for worker in release.workers_on(pods[role])] == [role]


@pytest.mark.slow
def test_the_cluster_comes_back_after_the_loss_of_its_head(release):
    node, pods = release.node, release.pods
    lost = time.monotonic()
    pods["head"].kill()
    pods["head"] = node.start("head")
    ending = {name: pods[name] for name in ("controller", "prefill", "decode")}
    while ending:
        name = wait_for(
            lambda: next((n for n, pod in ending.items() if pod.process.poll() is not None), None),
            f"{list(ending)} to end",
        )
        print(f"{name} ended after {time.monotonic() - lost:.0f} s")
        del ending[name]
        pods[name] = node.start(name)
    for name in ("controller", "prefill", "decode", "router"):
        pods[name].wait_until_ready()
    release.assert_answers(random_prompt(50))
    print(f"serving again after {time.monotonic() - lost:.0f} s")
