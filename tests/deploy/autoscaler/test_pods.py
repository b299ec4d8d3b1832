"""Our autoscaler asks for a worker, and Ray's for its pod. The test plays KubeRay's operator."""

import pytest

from protocol.cluster import ROLES
from tests.deploy.autoscaler.traffic import SETTINGS, long_prompts
from tests.deploy.helm.test_running import installed
from tests.support.serving import wait_for


@pytest.fixture
def release(tmp_path, tiny_model):
    settings = {"prefill": {"max_workers": 2}, "autoscale": True, **SETTINGS}
    with installed(tmp_path, tiny_model(), **settings) as release:
        release.pods |= {role: release.node.start(role) for role in ROLES}
        release.pods["router"].wait_until_ready()
        release.start_autoscaler()
        yield release


@pytest.mark.slow
def test_ray_adds_a_pod_for_a_worker_without_room_and_takes_it_back(release, tiny_model):
    def workers():
        return release.get("/v1/cluster")["workers"]

    founders = [worker["id"] for worker in workers()]
    assert release.replicas() == {"prefill": 1, "decode": 1}
    with long_prompts(release.client(), "tiny", tiny_model()):
        wait_for(lambda: release.replicas() == {"prefill": 2, "decode": 1}, "Ray to ask for a pod")
        [waiting] = wait_for(
            lambda: [w for w in workers() if "waiting for Ray to find or add" in w["detail"]],
            "the status to say why",
        )
        pod = release.node.start("prefill")
        wait_for(lambda: any(w["kv_bytes_sent"] for w in release.workers_on(pod)), "work there")
        assert [worker["id"] for worker in release.workers_on(pod)] == [waiting["id"]]
    with release.traffic():
        wait_for(lambda: release.replicas() == {"prefill": 1, "decode": 1}, "the pod to be idle")
    assert [worker["id"] for worker in workers()] == founders
    [group, _] = release.node.kubernetes.get("raycluster", "kvferry")["spec"]["workerGroupSpecs"]
    assert group["scaleStrategy"]["workersToDelete"] == [pod.name]
