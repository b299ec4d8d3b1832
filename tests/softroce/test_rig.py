"""The real MORI wheel over software RDMA, in a virtual machine. setup.sh installs the rig.

`tests/softroce` boots Debian's kernel under QEMU with a soft-RoCE device, and runs the unmodified
MORI wheel in it. Stand-ins replace the ROCm libraries, and a wrapper around `ibv_reg_mr` injects a
NIC's refusals. It needs Debian 12 on x86-64, and says nothing about speed.

    tests/softroce/setup.sh && pytest tests/softroce
    tests/softroce/setup.sh --engine && pytest -m slow tests/softroce

The first line is part of CI. It runs the contract suite of the other back ends, with a different
size limit on each side, and shows that the same pool as one region aborts the process. It covers
the fence, a killed peer, `auto`, and each cause but `gpu_direct` and `sub_range`, which are tested
on a simulated NIC.

The second runs the slow tests. One moves a pool of 7,345,537,024 bytes under a 4 GiB region limit,
and needs 17 GB of disk. Another compares a tiny model's tokens through two workers with
transformers', for a decode worker of one rank and of two. A third has a prefill worker fetch two
conversations back from its decode worker. The last cuts one path among three ranks for 20 retries,
and counts their queue pairs.
"""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.support.oracle import assert_greedy, random_prompt
from tests.support.serving import ROOT

CACHE = Path(os.environ.get("SOFTROCE_CACHE", Path.home() / ".cache/kvferry/softroce"))
LARGE_POOL_BYTES = 7_345_537_024


def in_guest(env, arguments, timeout_s, variables=(), **settings):
    if not (CACHE / env / "built-from").exists():
        pytest.skip(f"run tests/softroce/setup.sh{' --engine' * (env == 'engine-env')} first")
    result = subprocess.run(
        [ROOT / "tests/softroce/run.sh", "env", *variables, CACHE / env / "python", *arguments],
        cwd=ROOT,
        env=os.environ | {"SOFTROCE_TIMEOUT": str(timeout_s)} | settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    print(result.stdout)
    assert result.returncode == 0
    return result.stdout.splitlines()[-1]


def pass_in_guest(tests, timeout_s):
    arguments = ["-m", "pytest", "-v", "-p", "no:cacheprovider", "--durations=8", "--timeout=0"]
    summary = in_guest("env", [*arguments, f"tests/softroce/{tests}"], timeout_s)
    assert re.search(r"= \d+ passed in ", summary)


@pytest.mark.timeout(1300)
def test_mori():
    pass_in_guest("guest_transport.py", 1200)


@pytest.mark.slow
@pytest.mark.timeout(2500)
def test_a_dead_path():
    pass_in_guest("guest_fabric.py", 2400)


@pytest.mark.slow
@pytest.mark.timeout(7300)
def test_a_pool_beyond_the_nics_region_limit_moves(tmp_path):
    check = ["-m", "transport.check", "--backend=mori", f"--pool-bytes={LARGE_POOL_BYTES}"]
    last_line = in_guest(
        "env",
        [*check, "--json"],
        7200,
        [f"FAULT_MAX_MR_BYTES={4 << 30}"],
        SOFTROCE_MEM="17G",
        SOFTROCE_MEM_FOLDER=str(tmp_path),
    )
    report = json.loads(last_line)
    assert (report["ok"], report["regions"], report["region_bytes"]) == (True, 7, 1 << 30)


@pytest.mark.slow
@pytest.mark.timeout(7300)
@pytest.mark.parametrize("decode_tp", [1, 2])
def test_two_workers_give_the_oracles_tokens_over_mori(tiny_model, decode_tp):
    prompts = [random_prompt(length) for length in (2, 17, 101)]
    arguments = ["-m", "tests.softroce.guest_workers", tiny_model(), json.dumps(prompts)]
    arguments.append(str(decode_tp))
    small_regions = ["FAULT_MAX_MR_BYTES=20480"]  # so that pages straddle their edges
    report = json.loads(
        in_guest("engine-env", arguments, 7200, [*small_regions, "TEST_PATIENCE_S=3600"])
    )
    for prompt, answer in zip(prompts, report["answers"], strict=True):
        assert_greedy(tiny_model(), prompt, answer)
    decode = report["decode"]
    assert decode["transport"] == "mori"
    assert decode["prompt_tokens_computed"] == decode["grants"] == len(prompts)
    assert decode["kv_bytes_received"] > 0


@pytest.mark.slow
@pytest.mark.timeout(7300)
def test_second_turns_are_fetched_from_the_decode_worker_over_mori(tiny_model):
    prompts = [random_prompt(350, seed) for seed in range(2)]
    arguments = ["-m", "tests.softroce.guest_reuse", tiny_model(), "mori", json.dumps(prompts)]
    report = json.loads(in_guest("engine-env", arguments, 7200, ["TEST_PATIENCE_S=3600"]))
    for turn, cached_tokens, answer in report["turns"]:
        assert_greedy(tiny_model(), turn, answer)
        assert cached_tokens >= 0.85 * len(turn)
    assert (report["prefill"]["fetches"], report["prefill"]["fetch_failures"]) == (2, 0)
    assert list(report["decode"]["bytes_by_transport"]) == ["mori"]
