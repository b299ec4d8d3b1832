"""`kvferry controller` on a Ray cluster that outlives it, with a router of its own."""

import contextlib
import json
import signal

import pytest

from tests.support.ray_nodes import HEAD, RAY_ADDRESS, ray_nodes
from tests.support.serving import Server, alive, environment, kvferry, the_one_error, wait_for
from tests.support.streams import under_load

CONTROL = ("--control-address", "127.0.0.1:7000")
SECRET = {"KVFERRY_SECRET": "sixteen letters!"}
SECOND = "127.0.0.3"
# A sitecustomize.py that gives a node four cards, and its ranks a Worker that names its own.
FAKE_GPUS = """
import os, sys, time, types

gate = os.path.join(os.path.dirname(__file__), "gate")  # While it exists, Ray's workers wait.
if any(word.endswith("default_worker.py") for word in sys.orig_argv) and os.path.exists(gate):
    with open(gate, "a") as file:
        file.write("waiting")
    while os.path.exists(gate):
        time.sleep(0.1)

if "HIP_VISIBLE_DEVICES" in os.environ:  # how Ray finds out that they are AMD's
    smi = sys.modules["ray._private.thirdparty.pyamdsmi"] = types.ModuleType("smi")
    smi.smi_initialize = smi.smi_shutdown = lambda: None
    smi.smi_get_device_count = lambda: 4

if "deploy.runtime.rank" in sys.orig_argv and "FAKE" in os.environ:
    from hardware import platform
    from protocol.status import WorkerStatus

    platform.gpu_count, platform.free_memory = lambda device: 4, lambda gpu: 1000

    class Worker:
        def __init__(self, config, secret):
            self.config = config
            visible = os.environ.get("HIP_VISIBLE_DEVICES") or os.environ["CUDA_VISIBLE_DEVICES"]
            print(f"took card {visible.split(',')[config.engine.gpu]} of {visible}", flush=True)
        def status(self):
            return WorkerStatus(id=self.config.id, role=self.config.role, state="ready")
        run = set_peers = evacuate = stop = lambda *_: None

    sys.modules["worker.worker"] = types.SimpleNamespace(Worker=Worker)
"""
CARDS = {HEAD: ("CUDA_VISIBLE_DEVICES", "7,5,3,1"), SECOND: ("HIP_VISIBLE_DEVICES", "2,4,6,0")}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    site = tmp_path_factory.mktemp("gpus")
    (site / "sitecustomize.py").write_text(FAKE_GPUS)
    with ray_nodes() as cluster:
        cluster.env |= SECRET
        cluster.gate = site / "gate"
        path = {"PYTHONPATH": environment(site)["PYTHONPATH"]}
        for address, (variable, cards) in CARDS.items():
            cluster.add(address, "--num-gpus=4", env=path | {variable: cards})
        yield cluster


class Program(Server):
    def __init__(self, cluster, *arguments):
        self._start(*arguments, env=cluster.env)


@pytest.fixture
def controller(cluster, tiny_model):
    common = ("controller", tiny_model(), "--ray-address", RAY_ADDRESS)
    with contextlib.ExitStack() as stack:

        def start(*flags, control=CONTROL):
            program = stack.enter_context(Program(cluster, *common, *control, *flags))
            program.wait_for_log("listening on")
            return program

        yield start
    kvferry(*common, "--remove-workers", env=cluster.env, check=True)


def ask(cluster, *arguments):
    return kvferry(*arguments, *CONTROL, env=cluster.env)


def told(cluster, *arguments):
    result = ask(cluster, *arguments)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def gpus_of(ranks):
    took = (rank["output"].split() for rank in ranks)
    return [cards.split(",").index(card) for *_, card, _, cards in took]


@pytest.mark.slow
def test_successors_adopt_and_renew_the_workers_and_a_node_is_drained(
    cluster, controller, tiny_model
):
    def ready(count):
        workers = router.workers()
        return [w["state"] for w in workers] == ["ready"] * count and workers

    def cached_tokens():
        with router.client() as client:
            reply = client.completions.create(model=router.model, prompt=[7] * 401, max_tokens=1)
        return reply.usage.prompt_tokens_details.cached_tokens

    flags = ("--prefill", 0, "--device", "cpu")
    first = controller(*flags)
    with Program(cluster, "router", tiny_model(), *CONTROL, "--port", 8000) as router:
        router.model, router.url = str(tiny_model()), "http://127.0.0.1:8000"
        told(cluster, "scale", "--decode", 2)
        before = wait_for(lambda: ready(2), "the router to hear of both")
        assert {worker["node"] for worker in before} == {HEAD, SECOND}
        with under_load(router, tiny_model()):
            first.stop(signal.SIGKILL)
        with under_load(router, tiny_model()):
            second = controller(*flags)
            turns = router.total("turns")
            wait_for(lambda: router.total("turns") > turns, "the router to reconnect")
            assert [w["pid"] for w in ready(2)] == [w["pid"] for w in before]

            assert "has drained" in told(cluster, "drain", "--node", SECOND)
            assert [w["node"] for w in wait_for(lambda: ready(2), "its successor")] == [HEAD] * 2
            assert second.stop(signal.SIGTERM) == 0

            assert cached_tokens() == 0
            controller(*flags, "--max-num-seqs", 5)

            def renewed():
                workers = router.workers()
                assert any(worker["state"] == "ready" for worker in workers)
                return all(w["state"] == "ready" and w["max_num_seqs"] == 5 for w in workers)

            wait_for(renewed, "both to be renewed, one at a time")
        assert [(w["node"], w["restarts"]) for w in router.workers()] == [(HEAD, 0)] * 2
        assert cached_tokens() == 400


def test_each_rank_takes_the_gpu_that_ray_reserved_and_more_are_asked_of_ray(cluster, controller):
    flags = ("--prefill", 0, "--decode", 4, "--decode-tp", 2, "--device", "cuda", "--env", "FAKE=1")
    first = controller(*flags)
    first.wait_for_log("all 4 workers are ready")
    groups = json.loads(told(cluster, "status", "--bundle"))["ranks"].values()
    assert all(len({rank["host"] for rank in group}) == 1 for group in groups)
    assert sorted(map(gpus_of, groups)) == [[0, 1], [0, 1], [2, 3], [2, 3]]
    taken = sorted((rank["host"], rank["output"]) for group in groups for rank in group)
    assert taken == sorted(
        (address, f"took card {card} of {cards}")
        for address, (_, cards) in CARDS.items()
        for card in cards.split(",")
    )
    refusal = the_one_error(ask(cluster, "scale", "--decode", 5))
    assert "have 2 CPU, 8 GPU" in refusal and "room for --prefill 0 --decode 4" in refusal

    elsewhere = ("--control-address", "127.0.0.1:7001")
    controller(*flags, "--max-workers", 5, control=elsewhere)
    assert first.process.wait(60) == 1 and "another controller has taken over" in first.log
    waited = kvferry("scale", "--decode", 5, "--timeout", 6, *elsewhere, env=cluster.env)
    assert "waiting for Ray to find or add a node with 1 GPU for each of 2" in the_one_error(waited)
    assert cluster.leftovers().count("/decode-") == 5


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "together"), [(1, 1), (4, 2)])
def test_a_worker_outlasts_its_starting_controller_and_takes_its_gpus_in_order(
    cluster, controller, ranks, together
):
    """The actors' arguments die with the controller that owns them."""
    flags = ("--prefill", 0, "--device", "cuda", "--env", "FAKE=1")
    flags += ("--decode-tp", ranks, "--decode-ranks-per-node", together)
    cluster.gate.touch()
    try:
        first = controller(*flags)
        wait_for(cluster.gate.read_text, "Ray to start a process")
        first.stop(signal.SIGKILL)
    finally:
        cluster.gate.unlink()
    controller(*flags).wait_for_log("all 1 workers are ready")
    [group] = json.loads(told(cluster, "status", "--bundle"))["ranks"].values()
    assert gpus_of(group) == [rank % together for rank in range(ranks)]


@pytest.mark.slow
def test_a_pool_waits_for_its_own_node_to_join(cluster, controller):
    flags = ("--prefill", 0, "--device", "cuda", "--env", "FAKE=1", "--ray-resource", "pod")
    waiting = controller(*flags)
    waiting.wait_for_log("waiting for nodes to join.*0 pod")
    env = cluster.processes[0].environ()
    node = cluster.add("127.0.0.4", "--num-gpus=4", resources={"pod": 1}, env=env)
    waiting.wait_for_log("all 1 workers are ready")
    [worker] = json.loads(told(cluster, "status", "--json"))["workers"]
    assert worker["node"] == "127.0.0.4"

    ranks = [p for p in node.children(recursive=True) if "deploy.runtime.rank" in p.cmdline()]
    kvferry("controller", "m", "--ray-address", RAY_ADDRESS, "--remove-workers", env=cluster.env)
    assert len(ranks) == 1
    wait_for(lambda: not alive(ranks), "its worker to end")
    assert waiting.process.wait(60) == 1
    assert cluster.leftovers() == "[]"


def test_kvferry_serve_leaves_no_worker_on_ray_even_if_it_cannot_clean_up(cluster, tiny_model):
    """As when its machine is lost."""
    flags = ("--ray-address", RAY_ADDRESS, "--prefill", 0, "--device", "cuda", "--env", "FAKE=1")
    with Program(cluster, "serve", tiny_model(), "--port", 0, *flags) as server:
        server.wait_for_log("took card")
        ranks = [
            process
            for node in cluster.processes
            for process in alive(node.children(recursive=True))
            if "deploy.runtime.rank" in process.cmdline()
        ]
        [driver] = [
            p for p in alive(server.descendants()) if "deploy.runtime.driver" in p.cmdline()
        ]
        driver.kill()
        assert len(ranks) == 1
        wait_for(lambda: not alive(ranks), "its worker to end")
    assert "/decode-" not in cluster.leftovers()


@pytest.mark.slow
def test_the_loss_of_rays_head_ends_it_with_one_message(cluster, tiny_model):
    """The last test here, since it takes the cluster with it."""
    flags = ("--ray-address", RAY_ADDRESS, "--prefill", 0, "--device", "cuda", "--env", "FAKE=1")
    with Program(cluster, "controller", tiny_model(), *CONTROL, *flags) as controller:
        controller.wait_for_log("all 1 workers are ready")
        [head] = [p for p in cluster.processes[0].children() if p.name() == "gcs_server"]
        head.kill()
        assert controller.process.wait(300) == 1
        assert "Failed to connect to GCS" in controller.log.splitlines()[-1]  # Ray's own words
        assert "Traceback" not in controller.log
