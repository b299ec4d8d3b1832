"""Reading traces and ShareGPT, and making prompts from block ids."""

import json
import random
import tarfile
from itertools import islice

import numpy as np
import pytest

from kvferry import text_file
from kvferry.bench.sharegpt import Chat, read_sharegpt
from kvferry.bench.traces import BestHit, files, prompt_tokens, read_trace
from protocol.errors import ConfigError
from tests.kvferry.bench.recordings import (
    arrival,
    growing,
    published,
    recording,
    request,
    save,
    shared_prefix,
    sharegpt,
    subagent,
)

VOCABULARY = np.arange(100, 1_000_000)


@pytest.fixture
def read(tmp_path):
    return lambda *records, **options: read_trace(save(tmp_path / "t.jsonl", *records), **options)


def prompts(conversation, seed=0, instance=0, vocabulary=VOCABULARY):
    scope = conversation.scope(seed, instance)
    return [prompt_tokens(turn, scope, vocabulary).tolist() for turn in conversation.all_turns()]


def test_prompts_share_exactly_the_blocks_that_the_trace_names(read):
    turns = request(20, [1, 2]), request(35, [1, 2, 3, 4]), request(35, [1, 2, 3, 4])
    [conversation] = read(recording(*turns, request(16, [1, 5]))).conversations
    first, second, again, rewound = prompts(conversation)
    assert [len(p) for p in (first, second, again, rewound)] == [20, 35, 35, 16]
    assert [shared_prefix(second, p) for p in (first, again, rewound)] == [16, 32, 8]
    assert prompts(conversation)[0] == first
    assert shared_prefix(first, prompts(conversation, seed=1)[0]) == 0
    assert shared_prefix(first, prompts(conversation, instance=1)[0]) == 0


def test_replays_share_no_prefix_when_each_block_is_one_token(read):
    trace = read(recording(request(800, [*range(100)]))).scaled(input_scale=1 / 8)
    [turn] = trace.conversations[0].turns
    scopes = [trace.conversations[0].scope(0, instance) for instance in range(101)]
    replays = [prompt_tokens(turn, scope, np.arange(100)).tolist() for scope in scopes]
    assert len(turn.spans()[0]) == turn.prompt_len == 100
    assert len({tuple(tokens[:5]) for tokens in replays}) == len(replays)


def test_blocks_differ_from_their_first_token_even_in_a_small_vocabulary(read):
    [conversation] = read(recording(*(request(8, [i]) for i in range(20)))).conversations
    made = prompts(conversation, vocabulary=np.arange(50, 70))
    assert sorted(prompt[0] for prompt in made) == list(range(50, 70))
    assert set().union(*made) == set(range(50, 70))


@pytest.mark.parametrize(
    ("scope", "with_subagent", "with_other_file"),
    [("global", 8, 8), ("local", 8, 0), ("per_context", 0, 0)],
)
def test_the_scope_says_who_shares_an_id(read, scope, with_subagent, with_other_file):
    entries = request(8, [1]), subagent(request(8, [1]))
    a, b = read(*(recording(*entries, name=name, scope=scope) for name in "ab")).conversations
    parent, child = prompts(a)
    assert shared_prefix(parent, child) == with_subagent
    assert shared_prefix(parent, prompts(b, instance=1)[0]) == with_other_file


def test_a_subagents_time_is_taken_out_of_its_parents_pause(read):
    inner = request(8, [9], t=0, api_time=1), request(8, [9], t=4, think_time=3)
    [conversation] = read(
        recording(
            request(8, [1], t=0, api_time=10, think_time=0),
            subagent(*inner, t=111, duration_ms=100_000),
            subagent(*inner, t=12, duration_ms=None, status="async_launched"),
            subagent(),
            request(8, [1], t=115, api_time=5, think_time=105),
            request(8, [1], out=0, t=127),
        )
    ).conversations
    assert [turn.pause_s for turn in conversation.turns] == [0, 4, 7]
    launched = conversation.turns[0].subagents
    assert [(s.delay_s, s.awaited) for s in launched] == [(1, True), (2, False)]
    assert [turn.pause_s for turn in launched[0].conversation.turns] == [0, 3]
    assert conversation.turns[2].output_len == 1


def test_mooncake_is_timed_from_its_first_arrival_and_shares_ids_across_lines(read):
    trace = read(arrival(9500, 700, [0, 2]), arrival(7000, 600, [0, 1]), arrival(9500, 600, [0, 1]))
    assert trace.timed and [c.start_s for c in trace.conversations] == [0, 2.5, 2.5]
    first, other, same = (prompts(c, instance=i)[0] for i, c in enumerate(trace.conversations))
    assert (shared_prefix(first, other), first) == (512, same)


def test_scaling_keeps_the_shared_part_and_caps_pauses_first(read):
    turns = request(80, range(10), out=40), request(160, range(20), out=1, think_time=1000)
    trace = read(recording(*turns))
    scaled = trace.scaled(input_scale=0.25, output_scale=0.1, time_scale=0.5, max_pause_s=300)
    figures = [(t.prompt_len, t.output_len, t.pause_s) for t in scaled.all_turns()]
    assert figures == [(20, 4, 0), (40, 1, 150)]
    assert shared_prefix(*prompts(scaled.conversations[0])) == 20


@pytest.mark.parametrize("scale", [1, 0.37, 0.05])
@pytest.mark.parametrize("page_size", [1, 4])
def test_the_best_hit_is_the_longest_prefix_of_any_earlier_prompt(read, scale, page_size):
    draws, lines = random.Random(0), []
    for i in range(60):
        # The same id follows different prefixes, and ends prompts at different lengths.
        ids = draws.choices(range(2), k=draws.randint(1, 9))
        lines.append(arrival(i, 8 * len(ids) - draws.randrange(8), ids))
    trace = read(*lines, block_size=8).scaled(input_scale=scale)
    best, sent, expected = BestHit(page_size), [[]], []
    for conversation in trace.conversations:
        [prompt] = prompts(conversation)
        longest = min(max(shared_prefix(prompt, earlier) for earlier in sent), len(prompt) - 1)
        expected.append(longest - longest % page_size)
        assert best.add(conversation.turns[0], conversation.scope(0, 0)) == expected[-1]
        sent.append(prompt)
    assert best.rate == sum(expected) / sum(map(len, sent))


def test_a_conversation_ends_before_the_turn_that_outgrows_the_context(read):
    child = subagent(request(8, [7]), request(80, range(10)), request(8, [7]))
    long = recording(request(8, [1]), child, request(40, range(5)), request(8, [1]))
    trace = read(long, recording(request(80, range(10)), name="b"))
    assert [t.prompt_len for t in trace.within(41).all_turns()] == [8, 8]
    assert [t.prompt_len for t in trace.within(42).all_turns()] == [8, 8, 40, 8]
    assert len(trace.within(42).conversations) == 1


def test_a_closed_loop_takes_every_conversation_in_each_lap_from_part_way_through(read):
    trace = read(*(growing(name, 20) for name in "abc"))
    drawn = list(islice(trace.instances(1, (0.25, 0.75)), 60))
    assert all({c.name for c, _ in drawn[i : i + 3]} == set("abc") for i in range(0, 60, 3))
    assert {c.turns[0].index for c, _ in drawn} == set(range(5, 15))
    assert len({scope for _, scope in drawn}) == 60


def test_every_container_and_way_of_saving_gives_the_same_trace(tmp_path):
    def content(path):
        return [prompts(conversation) for conversation in read_trace(path).conversations]

    records = [growing("a", 2), growing("b", 3)]
    folder = tmp_path / "traces"
    folder.mkdir()
    (folder / "a.json").write_text(json.dumps(records[0], indent=1), "utf-8-sig", newline="\r\n")
    (folder / "b.JSON").write_text(json.dumps(records[1]) + "\n\n", "utf-16")
    (folder / "._a.json").write_bytes(b"\0\5\26\7")
    (folder / "README.md").write_text("Not a trace.")
    with tarfile.open(tmp_path / "traces.tar.xz", "w:xz") as archive:
        for file in sorted(folder.iterdir(), reverse=True):
            archive.add(file, f"traces/{file.name}")
    expected = content(save(tmp_path / "all.jsonl", *records))
    assert content(folder) == content(tmp_path / "traces.tar.xz") == expected
    assert [len(turns) for turns in expected] == [2, 3]


def nested(depth):
    return subagent(request(8, [1]), *([nested(depth - 1)] if depth else []))


@pytest.mark.parametrize(
    ("good", "bad", "message"),
    [
        (arrival(0, 5, [0]), {"timestamp": 1}, "missing required field `input_length`"),
        (arrival(0, 5, [0]), arrival(0, 0, []), r">= 1 - at `\$.input_length`"),
        (arrival(0, 5, [0]), arrival(0, 2**30, []), "<= 16777216"),
        (arrival(0, 5, [0]), arrival(float("nan"), 5, [0]), "timestamp"),
        (arrival(0, 5, [0]), arrival(0, 5, [2**64]), r"hash_ids\[0\]"),
        (arrival(0, 5, [0]), arrival(0, 64, range(4)), "4 hash_ids do not fit 64 .*-hash-size"),
        (arrival(0, 5, [0]), growing("a", 1), "cannot be mixed"),
        (arrival(0, 5, [0]), {"prompt": "a"}, "expected a conversation"),
        (growing("a", 1), sharegpt(), "use --dataset-name sharegpt"),
        (growing("a", 1), recording(request(80, [1])), r"requests\[0\]: 1 hash_ids do not fit"),
        (growing("a", 1), recording(subagent(request(8, [1]))), "no request that launches"),
        (growing("a", 1), recording(request(8, [1]), nested(8)), "nested more than 8 deep"),
        (
            growing("a", 1),
            recording(request(8, [1]), subagent(request("many", []))),
            r"requests\[1\].requests\[0\]: Expected `int`",
        ),
    ],
)
def test_a_bad_line_is_named_with_its_number(read, good, bad, message):
    with pytest.raises(ConfigError, match=f"t.jsonl, line 3: .*{message}"):
        read(good, good, bad)


def test_a_bad_container_is_told_why(tmp_path, monkeypatch):
    def refused(path, message):
        with pytest.raises(ConfigError, match=message):
            read_trace(path)

    refused(tmp_path / "absent.tar.xz", "cannot read .*absent.tar.xz")
    refused(tmp_path, "holds no .json or .jsonl file")
    refused(save(tmp_path / "empty.json", recording()), "holds no requests")
    for name in "ab":
        save(tmp_path / f"{name}.jsonl", arrival(0, 5, [0]))
    refused(tmp_path, "b.jsonl, line 1: .*a.jsonl has a clock and ids too")
    (tmp_path / "a.jsonl").write_text('\n{"timestamp": 0, "input')
    with tarfile.open(packed := tmp_path / "t.tar.xz", "w:xz") as archive:
        archive.add(tmp_path / "a.jsonl", "a.jsonl")
    refused(packed, "t.tar.xz:a.jsonl, line 2: not JSON")
    monkeypatch.setattr(files, "MAX_TRACE_BYTES", 10)
    refused(packed, "holds more than")
    monkeypatch.setattr(text_file, "MAX_FILE_BYTES", 10)
    refused(packed, "a.jsonl has 24 bytes, and the limit is")
    refused(tmp_path / "a.jsonl", "a.jsonl has 24 bytes, and the limit is")
    packed.write_bytes(packed.read_bytes()[:60])
    refused(packed, "cut short")


def test_sharegpts_irregular_conversations_become_questions_and_answers(tmp_path, caplog):
    records = [
        sharegpt(),
        sharegpt(("human", "never answered")),
        sharegpt(("gpt", "from the part before"), ("human", "a"), ("bing", "b"), ("user", "c")),
        sharegpt(("system", "s"), ("human", "d"), ("gpt", ""), ("user", "e"), ("chatgpt", "f")),
        sharegpt(("human", "\ud83d"), ("tool", "g"), ("gpt", None), ("bard", "h")),
    ]
    path = tmp_path / "sharegpt.json"
    path.write_text(json.dumps(records, indent=2))
    expected = [Chat("", [("a", "b")]), Chat("s", [("d\n\ne", "f")]), Chat("", [("?", "h")])]
    assert read_sharegpt(path) == expected
    assert caplog.messages == [f"{path}, record 5: messages from 'tool' are left out"]

    path.write_text(json.dumps([*records, {"conversations": [{"value": "who?"}]}]))
    with pytest.raises(ConfigError, match="record 6: Object missing required field `from`"):
        read_sharegpt(path)
    with pytest.raises(ConfigError, match="no conversation with a question and its answer"):
        read_sharegpt(save(path, *records[:2]))


@pytest.mark.slow  # the data is not in the repository
@pytest.mark.parametrize(
    ("name", "conversations", "turns", "rate"),
    [
        ("coding-agents.tar.xz", 64, 4326, 0.9509),
        ("mooncake-conversation-first1000.jsonl", 1000, 1000, 0.2157),
    ],
)
def test_the_published_traces_keep_their_best_hit_when_scaled(name, conversations, turns, rate):
    trace = read_trace(published(name))
    assert (len(trace.conversations), len(list(trace.all_turns()))) == (conversations, turns)
    for scale in (1, 0.01):
        best = BestHit()
        for conversation in trace.scaled(input_scale=scale).conversations:
            for turn in conversation.all_turns():
                best.add(turn, conversation.scope(0, 0))
        assert best.rate == pytest.approx(rate, abs=0.002)
