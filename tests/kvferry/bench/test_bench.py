import json
import statistics
import threading
from collections import Counter
from itertools import pairwise

import msgspec
import pytest

from kvferry.bench.results import Latency, Load, summarise
from kvferry.client import Event, TimedRequest
from tests.kvferry.bench.scripted import answer
from tests.support.serving import ROOT, kvferry, the_one_error

CHAT = ("--endpoint", "/v1/chat/completions")
SAVED_V1 = ROOT / "tests/kvferry/bench/results-v1.json"


@pytest.fixture
def bench(scripted, tmp_path):
    def run(*flags, status=0):
        saved = tmp_path / "result.json"
        sizes = ("--input-len", 8, "--output-len", 3, "--num-warmups", 0)
        result = kvferry("bench", "--url", scripted.url, "--result-filename", saved, *sizes, *flags)
        assert result.returncode == status and "Traceback" not in result.stderr, result.stderr
        return json.loads(saved.read_text())["runs"], result.stdout

    return run


def exchange(sent, arrivals, **fields):
    counts = {"input_tokens": 10, "output_tokens": len(arrivals), "has_usage": True}
    return TimedRequest(sent=sent, ended=arrivals[-1], arrivals=arrivals, **counts | fields)


def test_the_figures_of_known_timings():
    exchanges = [
        exchange(1, [2, 3, 6]),
        exchange(2, [5, 6], output_tokens=5),  # several tokens in one event
        exchange(3, [5]),
        exchange(4, [11], error="broke"),
    ]
    run = summarise(exchanges, Load(), {"ttft": 2500, "tpot": 1000})
    assert (run.duration_s, run.completed, run.failed, run.errors) == (10, 3, 1, {"broke": 1})
    assert (run.request_throughput, run.output_throughput) == (0.3, 0.9)
    assert (run.total_token_throughput, run.request_goodput) == (3.9, 0.1)
    assert run.ttft_ms == Latency(mean=2000, p50=2000, p90=2800, p95=2900, p99=2980, max=3000)
    assert (run.tpot_ms.mean, run.tpot_ms.max) == (1125, 2000)
    assert (run.itl_ms.p50, run.itl_ms.max, run.e2el_ms.p50) == (1000, 3000, 4000)


@pytest.mark.parametrize("body", [{"prompt": "a"}, {"messages": []}])
def test_only_events_with_tokens_are_timed(body):
    received, events = TimedRequest(), answer(body, ["a", "", "b"])
    for now, event in enumerate(events, start=-("messages" in body)):
        received.receive(msgspec.convert(event, Event), now)
    assert (received.arrivals, received.text) == ([0, 1, 2], "ab")


def test_a_sweep_holds_each_concurrency_with_new_prompts_of_exact_length(scripted, bench):
    together = threading.Barrier(4, timeout=120)

    def script(number, body):
        if number >= 8:
            together.wait()
        return answer(body)

    scripted.script = script
    runs, printed = bench("--max-concurrency", "1,4", "--num-prompts", 8, "--goodput", "ttft:9e6")
    assert scripted.most_in_flight == 4
    assert [run["load"]["max_concurrency"] for run in runs] == [1, 4]
    assert [(run["input_tokens"], run["output_tokens"]) for run in runs] == [(64, 24)] * 2
    prompts = {tuple(request["prompt"]) for request in scripted.requests}
    assert len(prompts) == 16 and set().union(*prompts) <= set(scripted.ids)
    assert all(request["ignore_eos"] for request in scripted.requests)
    assert printed.count("100% of those sent") == printed.count("TTFT") == 2


def test_arrivals_are_spread_at_random_and_wait_for_no_answer(scripted, bench):
    everyone = threading.Barrier(40, timeout=120)
    scripted.script = lambda number, body: (everyone.wait(), answer(body))[1]
    bench("--request-rate", 20, "--num-prompts", 40, "--seed", 0)
    gaps = [later - earlier for earlier, later in pairwise(scripted.times)]
    assert sum(gaps) > 0.5
    assert statistics.stdev(gaps) > 0.5 * statistics.mean(gaps)


def test_prompts_share_prefixes_and_fall_back_to_words_aloud(scripted, bench):
    scripted.ids = []
    _, printed = bench(
        *("--dataset-name", "prefix_repetition", "--num-prompts", 12),
        *("--prefix-repetition-prefix-len", 20, "--prefix-repetition-num-prefixes", 3),
    )
    prompts = [tuple(request["prompt"].split()) for request in scripted.requests]
    assert len(set(prompts)) == 12 and {len(prompt) for prompt in prompts} == {28}
    assert list(Counter(prompt[:20] for prompt in prompts).values()) == [4, 4, 4]
    assert "words" in printed


def test_each_turn_carries_the_real_answers_before_it(scripted, bench):
    scripted.script = lambda number, body: 500 if number == 3 else answer(body, [f"#{number}"])
    turns = ("--dataset-name", "multi_turn", "--num-turns", 3, "--max-concurrency", 1)
    [run], _ = bench(*CHAT, *turns, "--num-prompts", 2, status=1)
    first, _, third = (request["messages"] for request in scripted.requests[:3])
    assert third[0] == first[0]
    assert [m["content"] for m in third if m["role"] == "assistant"] == ["#0", "#1"]
    assert (run["completed"], run["failed"]) == (3, 3)


def test_every_kind_of_failure_is_counted(scripted, bench):
    scripts = [
        answer,
        lambda body: 429,
        lambda body: answer(body)[:2],
        lambda body: [*answer(body)[:1], {"error": {"message": "a worker died"}}],
        lambda body: [{"choices": "nonsense"}],
    ]
    scripted.script = lambda number, body: scripts[number](body)
    [run], printed = bench("--num-prompts", 5, "--max-concurrency", 1, status=1)
    assert (run["completed"], run["failed"], run["output_tokens"]) == (1, 4, 3)
    for cause in ("HTTP 429: as scripted", "ended before", "a worker died", "Expected `array"):
        assert cause in printed


def test_a_file_of_prompts_is_sent_as_it_is(scripted, bench, tmp_path):
    path = tmp_path / "prompts.jsonl"
    path.write_text('{"prompt": "one", "output_tokens": 2, "id": 7}\n{"prompt": [5, 6]}\n')
    bench("--dataset-path", path, "--max-concurrency", 1, "--extra-body", '{"top_k": 4}')
    sent = [
        (r["prompt"], r["max_tokens"], r["top_k"], "ignore_eos" in r) for r in scripted.requests
    ]
    assert sent == [("one", 2, 4, False), ([5, 6], 3, 4, False)]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max-concurrency", "1,0"], "--max-concurrency takes whole numbers above 0"),
        (["--goodput", "speed:1"], "--goodput limits ttft, tpot, e2el"),
        (["--timeout", "inf"], "--timeout"),
        (["--api-key", "two\rlines"], "--api-key must be printable"),
        (["--result-filename", "/no/such/folder.json"], "cannot write"),
        ([], "the warm-up request failed: HTTP 400: as scripted"),
    ],
)
def test_bad_input_ends_before_the_load_begins(scripted, flags, message):
    scripted.script = lambda number, body: 400
    assert message in the_one_error(kvferry("bench", "--url", scripted.url, *flags))
    assert len(scripted.requests) <= 1


def test_a_plot_compares_a_new_result_with_one_saved_as_version_1(bench, tmp_path):
    [run], _ = bench("--num-prompts", 2, "--label", "today")
    old = json.loads(SAVED_V1.read_text())
    assert set(old["runs"][0]) <= set(run)
    picture = tmp_path / "both.svg"
    kvferry("bench", "plot", SAVED_V1, tmp_path / "result.json", "-o", picture, check=True)
    assert "today" in picture.read_text() and old["label"] in picture.read_text()

    (tmp_path / "future.json").write_text(json.dumps(old | {"version": 2}))
    assert "version 2" in the_one_error(kvferry("bench", "plot", tmp_path / "future.json"))
