"""The autoscaler in a real controller, reading real workers' counters."""

import re

import pytest

from protocol.cluster import flag_name
from tests.deploy.autoscaler.traffic import SETTINGS, long_prompts
from tests.support.serving import serve, wait_for
from tests.support.streams import under_load

FLAGS = [
    *("--prefill", 1, "--decode", 2, "--device", "cpu", "--autoscale", "--max-workers", 3),
    *(word for name, value in SETTINGS.items() for word in (flag_name(name), value)),
]


@pytest.mark.slow
def test_long_prompts_switch_a_role_and_then_add_a_worker_until_they_stop(tiny_model):
    with serve(tiny_model(), *FLAGS) as server:
        founders = {worker["pid"] for worker in server.workers()}
        with long_prompts(server.client(), server.model, tiny_model()):
            wait_for(
                lambda: sum(w["kv_bytes_sent"] > 0 for w in server.workers("prefill")) == 3,
                "work for three prefill workers",
            )
            grown = server.workers()
        assert len(grown) == 4 and founders < {worker["pid"] for worker in grown}
        with under_load(server, tiny_model()):
            wait_for(lambda: len(server.workers()) == 2, "the idle workers to leave")
        assert not server.total("restarts")
        steps = re.findall(r"scaling to .*?(switches to \w+|more for \w+|leaves)", server.log)
        assert steps == ["switches to prefill", "more for prefill", "leaves", "leaves"]
