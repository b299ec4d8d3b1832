"""A request that crashes the process of every worker that takes it, under the real controller."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from deploy.controller.watchdog import WorkerFailedError, WorkerLostError, check_alive
from deploy.runtime.messages import VANISHED, ProcessStatus
from protocol.cluster import ClusterConfig
from tests.support.serving import environment, serve, wait_for
from tests.support.streams import under_load

# A sitecustomize.py for the ranks.
FAULT = """
import ctypes, sys

if "deploy.runtime.rank" in sys.orig_argv:
    from engine.core.scheduler import Scheduler

    def add(scheduler, sequence, real=Scheduler.add):
        if sequence.cache_salt == "poison" and bool(sequence.sampling) == {in_decode}:
            ctypes.string_at(0)
        real(scheduler, sequence)

    Scheduler.add = add
"""


@pytest.mark.parametrize(
    ("ranks", "verdict"),
    [
        ([ProcessStatus(ending="SIGSEGV"), ProcessStatus()], WorkerFailedError),
        ([ProcessStatus(ending="exit status 1: an error")], WorkerFailedError),
        ([ProcessStatus(ending="SIGABRT"), ProcessStatus(ending="SIGKILL")], WorkerLostError),
        ([ProcessStatus(ending=VANISHED)], WorkerLostError),
        ([ProcessStatus(stopped_s=11)], WorkerLostError),
    ],
)
def test_a_crash_is_told_from_an_end_from_outside(ranks, verdict):
    with pytest.raises(WorkerFailedError) as raised:
        check_alive(ranks, ClusterConfig(model="any"))
    assert raised.type is verdict


@pytest.mark.slow
@pytest.mark.parametrize(("role", "decode"), [("decode", 2), ("prefill", 1)])
def test_one_decode_worker_serves_throughout(tiny_model, tmp_path, role, decode):
    (tmp_path / "sitecustomize.py").write_text(FAULT.format(in_decode=role == "decode"))
    env = environment(tmp_path)
    with (
        serve(tiny_model(), "--device", "cpu", "--decode", decode, env=env) as server,
        ThreadPoolExecutor(1) as thread,
        under_load(server, tiny_model()),
    ):
        poison = thread.submit(
            server.client().completions.create,
            model=server.model,
            prompt=[1, 2, 3],
            extra_body={"cache_salt": "poison"},
        )

        def is_over():
            assert "ready" in [worker["state"] for worker in server.workers("decode")]
            return poison.done() and server.total("restarts") >= 4

        wait_for(is_over, "the poisonous request to end")
        with pytest.raises(openai.InternalServerError, match="gave up after 4 attempts"):
            poison.result()
        assert server.total("restarts", role) == server.total("restarts") == 4
