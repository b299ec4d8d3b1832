"""Seeded properties of the output parser. `parse` also checks each text at several cuts."""

import random
import re
import sys

import pytest

from router.text.events import CallArguments, CallStart, Text
from router.text.tools.scanner import Scanner
from tests.router.text.answers import Answer, calling, output_format, parse, steps_of
from tests.router.text.random_calls import NOISE, TAGS, WORDS, random_calls, text_of
from tests.router.text.writers import DSML, READERS, WRITERS, write_mistral_with_args

FORMS = pytest.mark.parametrize(
    ("form", "write"), [*READERS.items(), ("mistral", write_mistral_with_args)]
)


@pytest.mark.parametrize(
    ("form", "write"), [*WRITERS.items(), ("mistral", write_mistral_with_args)]
)
def test_written_calls_are_read_back(form, write):
    plain = [*WORDS, *(f" {tag} x" for tag in TAGS if DSML not in tag)]
    for seed in range(100):
        draws = random.Random(seed)
        calls = random_calls(draws, plain)
        thought = text_of(draws, WORDS)
        before = "" if form == "llama3_json" else text_of(draws, WORDS[:8]).lstrip()
        after = draws.choice(["", "\nDone."])
        text = f"<think>{thought}</think>\n{before}{write(calls)}{after or chr(10)}"
        expected = calling(*calls, text=before.rstrip() + after, reasoning=thought)
        assert parse(text, output_format(form)) == expected, seed


@FORMS
def test_damaged_text_parses_the_same_at_any_cut_and_is_not_lost(form, write):
    for seed in range(200):
        draws = random.Random(seed)
        text = write(random_calls(draws))
        for _ in range(draws.randint(1, 4)):
            at = draws.randrange(len(text) + 1)
            text = text[:at] + text_of(draws, NOISE, 5) + text[at + draws.randrange(40) :]
        text = "So " * draws.randrange(2) + text
        inside, cut_off = draws.random() < 0.2, draws.random() < 0.2
        answer = parse(text, output_format(form, inside_reasoning=inside), cut_off=cut_off)
        if not answer.calls and "think>" not in text:
            assert answer.reasoning + answer.text == text, seed


@pytest.mark.parametrize("form", ["deepseek_v3", "deepseek_v31", "kimi_k2", "glm47"])
def test_any_one_wrapping_or_closing_token_may_be_missing(form):
    calls = [("tide", {"port": "Oslo", "days": 2}), ("save", {"lines": [1], "path": "a"})]
    text = WRITERS[form](calls)
    tokens = "<.tool.(calls|call.end).+?>|```(json)?|</(arg_key|arg_value|tool_call)>|<arg_value>"
    for token in re.finditer(tokens, text):
        damaged = text[: token.start()] + text[token.end() :]
        assert parse(damaged, output_format(form)) == calling(*calls), damaged


@pytest.mark.parametrize("form", ["deepseek_v4", "qwen3_coder"])
def test_any_one_wrapping_or_closing_tag_may_be_missing(form):
    for seed in range(30):
        calls = random_calls(random.Random(seed), ["a", " b", "\nc", "<", "船"])
        text = WRITERS[form](calls)
        for tag in re.finditer(
            rf"</(?:{DSML})?(?:par|inv|fun|tool)\w+>|<(?:{DSML})?tool_calls?>", text
        ):
            damaged = text[: tag.start()] + text[tag.end() :]
            if form == "qwen3_coder":
                damaged = text[: tag.start()] + text[tag.end() + 1 :]
            assert parse(damaged, output_format(form)) == calling(*calls), damaged


@FORMS
def test_a_call_that_is_cut_off_is_never_passed_off_as_whole(form, write):
    arguments = {"path": "a.txt", "lines": ["calm"] * 9, "text": "Calm sea. " * 9}
    text, output = write([("save", arguments)]), output_format(form)
    whole = "".join(
        e.text for s in steps_of([text], output)[1] for e in s if isinstance(e, CallArguments)
    )
    for length in range(len(text)):
        answer = parse(text[:length], output, cut_off=True)
        if answer.called:
            assert answer == calling(("save", arguments))
        elif answer.calls:
            assert whole.startswith(answer.calls[0][1])
            assert not answer.text
        else:
            assert answer.text == text[:length]


@FORMS
@pytest.mark.parametrize("arguments", [{"text": "Calm sea. " * 99}, {"lines": ["Calm sea."] * 99}])
def test_arguments_stream_as_they_are_written(form, write, arguments):
    parts = re.findall(r".{1,5}", write([("save", arguments)]), re.S)
    _, steps = steps_of(parts, output_format(form))
    first = next(i for i, step in enumerate(steps) if step)
    assert steps[first][0] == CallStart("save")
    assert first < (30 if form == "kimi_k2" else 25)  # Its tokens have long names.
    assert sum(map(bool, steps)) > 0.8 * len(parts)


@pytest.mark.parametrize("form", WRITERS)
def test_plain_text_is_not_held_back(form):
    parts = ["a", " < b", " [1]", " {"]
    assert steps_of(parts, output_format(form))[1] == [*([Text(part)] for part in parts), []]


@FORMS
def test_only_the_first_call_is_kept_if_calls_may_not_be_parallel(form, write):
    calls = [("tide", {"port": "Oslo" * 20}), ("tide", {"port": "Kiel" * 20})]
    assert parse(write(calls), output_format(form, parallel_tool_calls=False)) == calling(calls[0])


@FORMS
def test_a_call_in_reasoning_counts_only_if_it_ends_the_turn(form, write):
    calls = [("tide", {"port": "Oslo" * 20}), ("save", {})]
    thought = "Look it up.\n" + "<|python_tag|>" * (form == "llama3_json") + write(calls)
    output = output_format(form, inside_reasoning=True)
    assert parse(thought + "\n", output) == calling(*calls, reasoning="Look it up.")
    assert parse(thought + "</think>Six.", output) == Answer(thought, "Six.")
    assert parse(thought + "</think>", output) == Answer(thought)
    assert parse(thought + "\nOr not.", output) == Answer(thought + "\nOr not.")
    assert parse(thought, output, cut_off=True) == Answer(thought)
    assert parse(f"{thought}</think>{write(calls[1:])}", output) == calling(
        calls[1], reasoning=thought
    )


@FORMS
def test_a_call_in_code_is_an_example_unless_it_ends_the_turn(form, write):
    call, output = ("tide", {"port": "Oslo" * 20}), output_format(form)
    written = "<|python_tag|>" * (form == "llama3_json") + write([call]).strip()
    fenced = f"Like so:\n````xml\n```\n{written}\n````"
    for example in fenced, f"~~~\n{written}\n~~~", f"Write `{written}` to call it.":
        assert parse(example, output) == Answer(text=example)
        assert parse(f"{example}\n{written}\nSent.", output) == calling(
            call, text=example + "\nSent."
        )
    assert parse(f"```sh\nls\n{written}", output) == calling(call, text="```sh\nls")


@pytest.mark.parametrize("inside", [False, True])
def test_reasoning_is_split_off_at_any_cut(inside):
    for seed in range(300):
        draws = random.Random(seed)
        text = draws.choice(["", "<think>", "\n<think>"]) + text_of(draws, WORDS + ["</think>"] * 3)
        expected = Answer(text=text)
        tagged = text.lstrip().startswith(("<think>", "</think>"))
        if inside or tagged:
            rest = text.lstrip().removeprefix("<think>") if tagged else text
            thought, _, rest = rest.partition("</think>")
            expected = Answer(thought, rest.lstrip())
        for form in None, "hermes":
            assert parse(text, output_format(form, inside_reasoning=inside)) == expected, seed


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        ("Captain:", Answer("The Captain: asks.\n\n", "At six.\n")),
        ("\n\n", Answer("The Captain: asks.\n\n", "At six.\nCaptain: thanks")),
        ("</think>", Answer("The Captain: asks.\n\n")),
    ],
)
def test_stop_strings_spare_the_reasoning(stop, expected):
    text = "<think>The Captain: asks.\n\n</think>\n\nAt six.\nCaptain: thanks"
    assert parse(text, output_format("hermes"), stops=[stop]) == expected


def test_a_stop_string_cuts_a_call_off_unless_its_arguments_have_ended():
    text, output = WRITERS["hermes"]([("tide", {"port": "Oslo"})] * 2), output_format("hermes")
    assert parse(text, output, stops=["</tool_call>"]) == calling(("tide", {"port": "Oslo"}))
    assert parse(text, output, stops=["lo"]) == Answer(calls=(("tide", '{"port": "Os'),))


@pytest.mark.parametrize(
    ("parts", "count"),
    [
        (["<think>", "add", " six", "</think>", "\n", "At", " noon"], 4),
        (["<th", "ink>", "add", "</th", "ink>At", " noon"], 5),
        (["<think>", "add", " <"], 3),
        (["<think>", "add", "<tool_call>", '{"name": "tide"}', "</tool_call>"], 2),
        (["At", " noon"], 0),
    ],
)
def test_reasoning_tokens_are_counted(parts, count):
    assert steps_of(parts, output_format("hermes"))[0].reasoning_tokens == count


def work_on(text, output, monkeypatch):
    """Counts the lines of Python that run, and the characters that each step finds unread."""
    work, feed = 0, Scanner.feed

    def trace(frame, event, argument):
        nonlocal work
        work += 1
        return trace

    def counted_feed(scanner, text):
        nonlocal work
        feed(scanner, text)
        work += len(scanner.unread)

    monkeypatch.setattr(Scanner, "feed", counted_feed)
    parts, outer = re.findall(r".{1,4}", text, re.S), sys.gettrace()
    sys.settrace(trace)
    try:
        steps_of(parts, output)
    finally:
        sys.settrace(outer)
        monkeypatch.undo()
    return work


@FORMS
def test_work_is_linear_in_the_length(form, write, monkeypatch):
    call = write([("save", {"text": "TEXT"})])
    head, tail = call.split("TEXT")
    shapes = [
        lambda n: head + "calm sea " * n + tail,
        lambda n: head + f" {tail[1:]} x" * (n // 4),
        lambda n: head * (n // 4),
        lambda n: head + "</invoke>\n" * n + "x" + tail,
        lambda n: head + f"</{DSML}invoke> x" * n + tail,
        lambda n: head + "\n</parameter>\nx" * n + tail,
        lambda n: (head[:-24] + " ") * (n // 4),
        lambda n: "<think>" + f"{call} or " * (n // 8),
        lambda n: "```\n" + call * (n // 8) + "```",
        lambda n: call + "\n" * (9 * n) + "x",
        lambda n: write([("save", {"lines": [[1]] * n})]),
    ]
    for index, shape in enumerate(shapes):
        short, long = (work_on(shape(n), output_format(form), monkeypatch) for n in (64, 512))
        assert long < 9 * short, index
