"""The pods of a worker that spans two, with Ray's own autoscaler."""

import pytest

from tests.deploy.helm.test_running import installed
from tests.support.oracle import random_prompt
from tests.support.serving import wait_for


@pytest.mark.slow
def test_both_pods_of_a_worker_get_ready_and_scaling_asks_for_a_whole_replica(tmp_path, tiny_model):
    settings = {"prefill": 0, "decode": {"dp": 2, "ranks_per_node": 1}}
    with installed(tmp_path, tiny_model("qwen3-moe"), **settings) as release:
        release.pods["controller"].wait_until_ready()
        pods = []
        for _ in range(2):  # On a busy machine, Ray gives up on nodes that all start at once.
            pods.append(release.node.start("decode"))
            wait_for(lambda: pods[-1].passes("startup"), "a Ray node")
        wait_for(lambda: release.pods["router"].passes("readiness"), "the router")
        for pod in pods:
            pod.wait_until_ready()
        release.assert_answers(random_prompt(40))
        [worker] = release.get("/v1/cluster")["workers"]
        assert sorted(worker["nodes"]) == [pod.second_ip for pod in pods]

        release.start_autoscaler()
        release.pods["router"].spawn("kvferry", "scale", "--decode=2")
        wait_for(lambda: release.replicas()["decode"] > 1, "Ray to ask for more pods")
        assert release.replicas() == {"prefill": 0, "decode": 2}
