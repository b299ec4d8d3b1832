"""Replays against a scripted server, whose requests are known, and against a real one."""

import asyncio
import json
import threading

import msgspec
import pytest

from kvferry.bench.replay import replay
from kvferry.bench.results import Load, Workload, load_results
from kvferry.client import CHAT, connect
from protocol.errors import ConfigError, KvferryError
from tests.kvferry.bench.recordings import (
    arrival,
    growing,
    recording,
    request,
    save,
    shared_prefix,
    sharegpt,
    subagent,
)
from tests.kvferry.bench.scripted import answer
from tests.support.serving import ROOT, kvferry, serve, the_one_error

SAVED_V1 = ROOT / "tests/kvferry/bench/results-v1.json"
CHAT_OF_THREE = sharegpt(*((who, f"{who} {i} " * 4) for i in range(3) for who in ("human", "gpt")))


@pytest.fixture
def play(scripted, tmp_path):
    def run(*records, url=scripted.url, concurrency=None, rate=None, **settings):
        path = save(tmp_path / "data.jsonl", *records)
        workload = Workload(**{"dataset_name": "trace", "dataset_path": str(path)} | settings)
        load = Load(max_concurrency=concurrency, request_rate=rate)

        async def main():
            async with connect(url, None, None, 120) as client:
                return await replay(client, workload, load)

        return asyncio.run(main())

    return run


def lengths(scripted):
    return [len(body["prompt"]) for body in scripted.requests]


def with_perfect_cache(scripted):
    """The server then hits all that an earlier prompt shares, whatever the salt."""

    def script(number, body):
        earlier = [shared_prefix(body["prompt"], r["prompt"]) for r in scripted.requests[:number]]
        events = answer(body)
        events[-1]["usage"]["prompt_tokens_details"] = {"cached_tokens": max(earlier, default=0)}
        return events

    scripted.script = script


def test_a_perfect_cache_reaches_the_best_hit_in_every_group_of_turns(scripted, play):
    with_perfect_cache(scripted)
    run = play(growing("a", 6), concurrency=1)
    assert lengths(scripted) == [32, 64, 96, 128, 160, 192]
    assert all(set(r["prompt"]) <= set(scripted.ids) and r["ignore_eos"] for r in scripted.requests)
    assert run.hit_rate == run.best_hit_rate == 480 / 672
    groups = [(str(g), g.completed, g.hit_rate, g.best_hit_rate) for g in run.by_turn]
    assert groups == [
        ("1", 1, 0, 0),
        ("2", 1, 1 / 2, 1 / 2),
        ("3-4", 2, 160 / 224, 160 / 224),
        ("5-6", 2, 288 / 352, 288 / 352),
    ]
    assert run.user_throughput == 1e3 / run.tpot_ms.p50


def test_a_conversation_keeps_its_place_through_its_pauses(scripted, play):
    turns = request(8, [1]), request(16, [1, 2], think_time=1e6)
    run = play(recording(*turns), concurrency=1, num_prompts=2, max_pause_s=20, time_scale=0.01)
    assert lengths(scripted) == [8, 16, 8, 16]
    assert scripted.times[1] - scripted.times[0] >= 0.2
    assert scripted.requests[0]["prompt"] != scripted.requests[2]["prompt"]
    assert (run.conversations, run.hit_rate, run.best_hit_rate) == (2, None, 1 / 3)


def test_a_concurrency_above_the_number_of_recordings_is_still_reached(scripted, play):
    together = threading.Barrier(5, timeout=120)
    scripted.script = lambda number, body: (together.wait(), answer(body))[1]
    run = play(growing("a", 2), growing("b", 2), concurrency=5)
    assert (run.completed, scripted.most_in_flight) == (10, 5)


def test_a_parent_waits_for_its_subagents_but_not_for_one_in_the_background(scripted, play):
    side_by_side, parent_went_on = threading.Barrier(2, timeout=120), threading.Event()

    def script(_, body):
        if (length := len(body["prompt"])) == 16:
            side_by_side.wait()
        elif length == 32:
            assert parent_went_on.wait(120)
        elif length == 40:
            parent_went_on.set()
        return answer(body)

    scripted.script = script
    awaited = subagent(request(16, [5, 6]), request(24, [5, 6, 7], think_time=0.05))
    background = subagent(request(32, range(10, 14)), status="async_launched")
    entries = request(8, [0]), awaited, awaited, background, request(40, range(5))
    run = play(recording(*entries), concurrency=1)
    assert [n for n in lengths(scripted) if n != 32] == [8, 16, 16, 24, 24, 40]
    assert (run.completed, run.failed, run.conversations) == (7, 0, 1)


def test_mooncake_follows_its_clock_and_waits_for_no_answer(scripted, play):
    everyone = threading.Barrier(3, timeout=120)
    scripted.script = lambda number, body: (everyone.wait(), answer(body))[1]
    lines = [arrival(100_000 * i, 1024, [0, i + 1], out=40) for i in range(4)]
    run = play(*lines, num_prompts=3, time_scale=0.002, length_scale=0.125, output_scale=0.1)
    assert [(len(r["prompt"]), r["max_tokens"]) for r in scripted.requests] == [(128, 4)] * 3
    assert run.duration_s + run.send_lag_ms.max / 1e3 >= 0.4
    assert (run.title, run.best_hit_rate) == ("by timestamps", 1 / 3)
    with pytest.raises(ConfigError, match="use --time-scale, not --request-rate"):
        play(*lines, rate=1)


def test_published_workloads_are_recognised_as_custom_files(scripted, tmp_path):
    def send(*records):
        scripted.requests.clear()
        flags = "--dataset-name", "custom", "--dataset-path", save(tmp_path / "a.json", *records)
        once = "--num-warmups", 0, "--num-prompts", len(records)
        kvferry("bench", "--url", scripted.url, *flags, *once, check=True)
        return scripted.requests

    first, second = send(arrival(0, 600, [0, 1], out=4), arrival(900, 700, [0, 2], out=3))
    assert (lengths(scripted), first["max_tokens"], second["max_tokens"]) == ([600, 700], 4, 3)
    assert shared_prefix(first["prompt"], second["prompt"]) == 512
    assert [len(body["messages"]) for body in send(CHAT_OF_THREE)] == [1, 3, 5]


def test_turns_are_chosen_by_where_to_start_and_how_many(scripted, play):
    play(growing("a", 8), start_range=(0.5, 0.5), max_turns=2)
    assert lengths(scripted) == [160, 192]


def test_the_duration_ends_a_pause(scripted, play):
    turns = request(8, [1]), request(16, [1, 2], think_time=1e6)
    run = play(recording(*turns), concurrency=2, duration_s=1.5, max_pause_s=None)
    assert lengths(scripted) == [8, 8] and (run.completed, run.failed) == (2, 0)


def test_a_run_without_end_gives_up_on_a_server_that_only_fails(scripted, play):
    scripted.script = lambda number, body: 503
    run = play(growing("a", 2), concurrency=1, duration_s=1e6)
    assert run.errors == {"HTTP 503: as scripted": 100}


def test_turns_beyond_the_context_are_left_out_and_counted(scripted, play):
    scripted.max_model_len = 100
    run = play(growing("a", 5))
    assert lengths(scripted) == [32, 64, 96] and (run.turns_left_out, run.failed) == (2, 0)
    with pytest.raises(ConfigError, match=r"context of 20 tokens.* has 162: lower --length-scale"):
        play(growing("a", 5), max_model_len=20)


def test_a_server_that_hides_its_context_is_believed_when_it_refuses(scripted, play):
    scripted.refusal = "this model's maximum context length is 50 tokens"
    scripted.script = lambda number, body: 400 if len(body["prompt"]) > 50 else answer(body)
    run = play(growing("a", 5))
    assert lengths(scripted) == [32, 64] and (run.turns_too_long, run.failed) == (4, 0)
    with pytest.raises(KvferryError, match="refused every turn as too long"):
        play(growing("a", 2, step=64))


def test_a_trace_is_sent_as_words_to_the_chat_route_and_the_salt_can_be_dropped(scripted, play):
    play(growing("a", 2), endpoint=CHAT, extra_body={"cache_salt": None})
    first, second = (r["messages"][0]["content"].split() for r in scripted.requests)
    assert (len(first), len(second), shared_prefix(first, second)) == (32, 64, 32)
    assert not any("cache_salt" in r for r in scripted.requests)


def test_sharegpt_is_a_chat_with_the_servers_own_answers(scripted, play):
    scripted.ids = []
    scripted.script = lambda number, body: 500 if number == 4 else answer(body, [f"#{number}"])
    run = play(CHAT_OF_THREE, dataset_name="sharegpt", num_prompts=2, concurrency=1)
    asked = [f"human {i} " * 4 for i in range(3)]
    history = [message["content"] for message in scripted.requests[2]["messages"]]
    assert history == [asked[0], "#0", asked[1], "#1", asked[2]]
    assert {r["max_tokens"] for r in scripted.requests} == {6}  # 24 characters
    salts = [r["cache_salt"] for r in scripted.requests]
    assert salts[0] == salts[2] != salts[3]
    assert (run.completed, run.failed, len(scripted.requests)) == (4, 2, 5)


def test_a_sweep_starts_each_level_cold_and_plots_beside_version_1(scripted, tmp_path):
    with_perfect_cache(scripted)
    path, saved = save(tmp_path / "a.json", growing("a", 3)), tmp_path / "result.json"
    flags = ("--dataset-name", "trace", "--dataset-path", path, "--num-warmups", 0)
    load = ("--max-concurrency", "1,2", "--num-prompts", 1, "--result-filename", saved)
    printed = kvferry("bench", "--url", scripted.url, *flags, *load, check=True).stdout
    assert printed.count("hit rate    50.0% (best possible 50.0%)") == 2
    assert "tokens/s per user" in printed and "TTFT p50" in printed
    assert len({r["cache_salt"] for r in scripted.requests}) == 2
    assert [len(run.by_turn) for run in load_results(saved).runs] == [3, 3]
    kvferry("bench", "plot", SAVED_V1, saved, "-o", tmp_path / "both.svg", check=True)
    for title in ("best possible", "for each user", "by turn", "example"):
        assert title in (tmp_path / "both.svg").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--dataset-name trace", "--dataset-name trace needs --dataset-path"),
        ("--duration 5", "--duration needs --dataset-name trace or sharegpt"),
        ("--dataset-name trace --dataset-path bad.jsonl", "bad.jsonl, line 2: "),
        ("--dataset-name sharegpt --dataset-path bad.jsonl", "use --dataset-name trace"),
        ("--dataset-name trace --dataset-path x --time-scale nan", "--time-scale"),
        ("--dataset-name trace --dataset-path x --start-range 25,75", "shares from 0 to 1"),
        ("--dataset-name sharegpt --dataset-path x --endpoint /v1/completions", "is a chat"),
    ],
)
def test_bad_input_ends_before_anything_is_sent(scripted, tmp_path, flags, message):
    save(tmp_path / "bad.jsonl", arrival(0, 5, [0]), arrival(0, -5, [0]))
    result = kvferry("bench", "--url", scripted.url, *flags.split(), cwd=tmp_path)
    assert message in the_one_error(result) and not scripted.requests


def test_a_real_server_hits_what_it_can_and_the_same_seed_starts_cold(tiny_model, play):
    with serve(tiny_model(), "--prefill", 0, "--device", "cpu") as server:
        # The model's context is 1,024 tokens, so each last turn is left out.
        turns = [request(n, range(n // 8)) for n in (64, 128, 192, 1024)]
        for _ in range(2):
            run = play(recording(*turns), recording(*turns, name="b"), url=server.url)
            assert (run.completed, run.turns_left_out, run.input_tokens) == (6, 2, 2 * 384)
            assert run.hit_rate == run.best_hit_rate == 1 / 2

        chats = {"dataset_name": "sharegpt", "num_prompts": 2, "output_scale": 0.25}
        run = play(CHAT_OF_THREE, url=server.url, concurrency=1, **chats)
        assert (run.completed, run.output_tokens) == (6, 6 * 6)
        assert run.by_turn[0].hit_rate == 0
        assert 0.2 < run.hit_rate <= run.best_hit_rate < 1


def test_nothing_in_a_result_of_version_1_is_lost():
    old, loaded = json.loads(SAVED_V1.read_text()), load_results(SAVED_V1)
    again = json.loads(msgspec.json.encode(loaded))
    assert old.pop("workload").items() <= again["workload"].items()
    assert old.pop("runs")[0].items() <= again["runs"][0].items()
    assert old.items() <= again.items()
