import json
from pathlib import Path

import msgspec
import pytest

from kvferry.matrix.command import CONFIGURATIONS, settings
from kvferry.matrix.results import Matrix
from protocol.cluster import parse_cluster_config
from tests.engine.deepseek_v4.official import save_servable
from tests.kvferry.bench.scripted import answer
from tests.kvferry.bench.test_gsm8k import SUMS
from tests.support.serving import kvferry, the_one_error

SMALL = ("--num-shots", 1, "--input-len", 150, "--output-len", 4, "--max-concurrency", 2)


@pytest.fixture
def matrix(tmp_path):
    (tmp_path / "sums").write_text("\n".join(map(json.dumps, SUMS[:5])))
    files = ("--dataset-path", tmp_path / "sums", "--result-filename", tmp_path / "saved")

    def run(*flags):
        result = kvferry("matrix", *SMALL, *files, *flags, timeout=550)
        return msgspec.json.decode((tmp_path / "saved").read_bytes(), type=Matrix).rows, result

    return run


def adding(_, body):
    """Right but for 4 + 4."""
    if isinstance(body["prompt"], list):
        return answer(body)
    return answer(body, [str(min(6, 2 * int(body["prompt"].split()[-4])))])


@pytest.mark.parametrize(
    ("least", "failures"), [(0.75, []), (0.8, ["accuracy 0.750 is below 0.8"])]
)
def test_any_server_is_held_to_the_accuracy(scripted, matrix, least, failures):
    scripted.script = adding
    (row,), result = matrix("--url", scripted.url, "--min-accuracy", least)
    assert (row.model, row.accuracy, row.failures) == ("scripted", 0.75, failures)
    assert (row.benchmark.input_tokens, row.benchmark.output_tokens) == (8 * 150, 8 * 4)
    assert result.returncode == len(failures)
    cells = result.stdout.splitlines()[1].split()
    assert cells[:3] == ["scripted", "deployed", "0.750"]
    assert cells[-1] == ("FAIL" if failures else "pass")


def test_faults_that_the_router_hid_fail_the_row(scripted, matrix):
    def worker(name, role, **counters):
        return {"id": name, "role": role, "state": "ready"} | counters

    def script(number, body):
        counters = {"handoff_failures": 3, "drafted_steps": 14, "accepted_drafts": 16}
        scripted.workers = [worker("p-new", "prefill"), worker("d", "decode", **counters)]
        return adding(number, body)

    earlier = {"handoff_failures": 1, "drafted_steps": 10, "accepted_drafts": 10}
    scripted.workers = [worker("p", "prefill"), worker("d", "decode", **earlier)]
    scripted.script = script
    (row,), result = matrix("--url", scripted.url, "--min-accuracy", 0)
    assert row.accepted_length == 2.5
    assert row.failures == [
        "p did not stay ready",
        "2 of the handoffs failed",
        "no KV page crossed between the pools",
    ]
    assert the_one_error(result) == "1 of 1 failed" and row.failures[0] in result.stdout


def test_a_cluster_that_stops_reporting_its_workers_does_not_pass(scripted, matrix):
    def script(number, body):
        scripted.workers = ["unreadable"]
        return adding(number, body)

    scripted.workers, scripted.script = [{"id": "d", "role": "decode", "state": "ready"}], script
    (row,), result = matrix("--url", scripted.url, "--min-accuracy", 0)
    assert result.returncode == 1 and "is not a kvferry router" in row.failures[0]


def test_the_configurations_are_those_of_the_docs():
    configs = [parse_cluster_config({"model": "m"} | settings(n, 8, 3)) for n in CONFIGURATIONS]
    assert all(config.prefill == config.decode for config in configs)
    shapes = [(c.decode.tp, c.decode.dp, c.speculative_tokens) for c in configs]
    assert shapes == [(8, 1, 0), (8, 1, 3), (1, 8, 0), (1, 8, 3)]


def test_a_checkpoint_that_cannot_start_does_not_stop_the_next(matrix, tmp_path):
    (tmp_path / "v4").mkdir()
    folder = save_servable(tmp_path / "v4", "fp4", head=True)
    (tmp_path / "config.yaml").write_text(
        "device: cpu\napi_key: key\nmax_model_len: 512\ndecode: {max_num_seqs: 4}"
    )
    flags = ("--ranks", 2, "--configurations", "dp-ep-mtp", "--config", tmp_path / "config.yaml")
    (absent, v4), result = matrix(
        tmp_path / "absent", folder, *flags, "--min-accuracy", 0, "--max-tokens", 4
    )
    assert "absent" in absent.failures[0] and absent.accuracy is None
    assert not v4.failures and v4.benchmark.completed == 8 and v4.accepted_length >= 1
    assert result.returncode == 1 and result.stderr.endswith("Error: 1 of 2 failed\n")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ((), "give either"),
        (("m", "--url", "u"), "give either"),
        (("m", "--configurations", "tp"), "'tp'"),
        (("m", "--config", "absent.yaml"), "cannot read absent.yaml"),
        (("--url", "u", "--config", "c"), "--config is for checkpoints"),
    ],
)
def test_bad_input_is_named(flags, cause):
    assert cause in the_one_error(kvferry("matrix", *flags))


def test_a_saved_result_of_version_1_opens_whole():
    saved = Path(__file__).with_name("matrix-v1.json").read_bytes()
    opened = msgspec.to_builtins(msgspec.json.decode(saved, type=Matrix))

    def within(old, new):
        if isinstance(old, dict):
            return all(within(value, new[key]) for key, value in old.items())
        if isinstance(old, list):
            return len(old) == len(new) and all(map(within, old, new))
        return old == new

    assert within(json.loads(saved), opened)
