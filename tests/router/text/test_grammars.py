"""Grammars, as a worker follows them."""

import datetime
import decimal
import functools
import random
import uuid
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer

from router.config import RouterConfig
from router.errors import ApiError
from router.text import grammar
from router.text.chat import ChatFormat, completion_format
from router.text.conversation import Constraint
from router.text.tokenizer import Tokenizer
from tests.router.text.answers import answer_of, calling, parse
from tests.router.text.conversations import conversation_of
from tests.router.text.writers import WRITERS, to_json, write_mistral_with_args

PLACE = {
    "$defs": {"depth": {"type": "integer", "minimum": 0, "maximum": 99}},
    "properties": {
        "city": {"type": "string", "minLength": 2, "maxLength": 9},
        "code": {"type": "string", "pattern": "^[A-Z]{2}$"},
        "unit": {"anyOf": [{"enum": ["m", "ft"]}, {"type": "null"}]},
        "depths": {"type": "array", "items": {"$ref": "#/$defs/depth"}, "maxItems": 2},
        "best": {"$ref": "#/properties/depths/items"},
    },
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "tide", "parameters": PLACE}},
    {"type": "function", "function": {"name": "time"}},
]
TIDE = ("tide", {"city": "東京 </a", "code": "JP", "unit": None, "depths": [1, 20], "best": 3})
TIME = ("time", {})
FORMS = pytest.mark.parametrize("form", WRITERS)


@pytest.fixture(autouse=True)
def no_trial(monkeypatch):
    """The trial in a child process is slow and has its own tests. This checks the same."""
    monkeypatch.setattr(grammar, "_problem_with", LLMatcher.validate_grammar)


class Model:
    """A model's folder, as the router and a worker see it."""

    def __init__(self, folder, eos=2):
        self.folder, self.eos = folder, eos
        self.tokenizer = Tokenizer(folder)
        self.vocabulary = LLTokenizer(f"{folder}/tokenizer.json", eos_token=eos)

    def output(self, form="auto", template=None, messages=None, **fields):
        settings = {
            "tool_call_parser": form,
            "reasoning_parser": "think",
            "chat_template": template,
        }
        config = RouterConfig(folder=self.folder, served_model_name="model", **settings)
        chat = ChatFormat(config, self.tokenizer)
        conversation = conversation_of(messages or [{"role": "user", "content": "Hi"}], **fields)
        return chat.output_format(conversation, chat.render(conversation))

    def matcher(self, output):
        matcher = LLMatcher(self.vocabulary, output.grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def allows(self, output, text):
        """Whether each token is in the mask, and the answer may end there."""
        matcher = self.matcher(output)
        tokens = [*self.tokenizer.encode(text, False), self.eos]
        return all(matcher.compute_logit_bias()[i] and matcher.consume_token(i) for i in tokens)


@pytest.fixture(scope="module")
def model(with_call_tokens):
    return Model(with_call_tokens)


@pytest.fixture(scope="module")
def without_marker_tokens(tiny_model):
    return Model(tiny_model(), eos=1)


@FORMS
@pytest.mark.parametrize("vocabulary", ["model", "without_marker_tokens"])
def test_forced_calls_are_in_the_models_own_format(request, vocabulary, form):
    model, write = request.getfixturevalue(vocabulary), WRITERS[form]
    output = model.output(form, tools=TOOLS, tool_choice="required")
    allows = functools.partial(model.allows, output)
    text = f"<think>a < b\n</think>\n\n{write([TIDE, TIME]).lstrip()}"
    assert allows(text)
    assert parse(text, output) == calling(TIDE, TIME, reasoning="a < b\n")
    assert allows(write([("tide", {"city": "Oslo"})]))
    faults = (
        {"city": "O"},
        {"code": "jp"},
        {"unit": "km"},
        {"depths": [100]},
        {"best": -1},
        {"x": 1},
    )
    for fault in faults:
        assert not allows(write([("tide", TIDE[1] | fault)])), fault
    for wrong in (
        "",
        "Hello",
        write([("tide", {})]),
        write([("tides", {})]),
        write([TIME]) + "Done.",
    ):
        assert not allows(wrong), wrong
    named = model.output(form, tools=TOOLS, tool_choice="required", named_tool="time")
    answers = [TIME], [TIDE], [TIME, TIME]
    assert [model.allows(named, write(calls)) for calls in answers] == [True, False, False]


@FORMS
def test_whatever_a_forced_model_writes_is_a_call_that_fits_its_schema(model, form):
    output = model.output(form, tools=TOOLS[:1], tool_choice="required", parallel_tool_calls=False)
    think, pieces = model.tokenizer.token_id("<think>"), model.tokenizer.pieces
    for seed in range(20):
        draws, matcher, tokens = random.Random(seed), model.matcher(output), []
        while not matcher.is_accepting():
            mask = matcher.compute_logit_bias()
            tokens.append(draws.choice([i for i, on in enumerate(mask) if on and i != think]))
            matcher.consume_token(tokens[-1])
        answer = answer_of([b"".join(pieces[i] for i in tokens).decode()], output)
        ((name, arguments),) = answer.calls
        assert (name, answer.text, answer.called) == ("tide", "", True), seed
        jsonschema.validate(arguments, PLACE)


@pytest.fixture(scope="module")
def v4_model(deepseek_v4):
    return Model(deepseek_v4, eos=1)


@pytest.mark.parametrize("form", ["deepseek_v3", "deepseek_v31", "deepseek_v32"])
def test_deepseeks_tokenizer_spells_its_earlier_formats_as_the_grammar_does(v4_model, form):
    output = v4_model.output(form, tools=TOOLS, tool_choice="required")
    assert v4_model.allows(output, WRITERS[form]([TIDE, TIME]))


def test_deepseeks_own_tokens_follow_the_grammar(v4_model):
    model = v4_model
    text = {"type": "string"}
    tools = [*TOOLS, {"function": {"name": "save", "parameters": {"properties": {"text": text}}}}]
    calls = WRITERS["deepseek_v4"]([TIDE, ("save", {"text": "<p>\n  a</p>."}), TIME])
    forced = functools.partial(model.output, tools=tools, tool_choice="required")
    assert model.allows(forced(), calls)
    assert not model.allows(forced(), "<think>Hm.</think>" + calls)
    assert model.allows(forced(thinking=True), "Hm.</think>" + calls)
    assert not model.allows(forced(thinking=True), calls)


@pytest.mark.parametrize("form", ["deepseek_v4", "qwen3_coder", "glm47"])
@pytest.mark.parametrize(
    ("limits", "right", "wrong"),
    [
        ({"maxLength": 255}, "<p>a</p>\n" * 28, "a" * 256),
        ({"minLength": 200}, "a" * 200, "a" * 199),
        ({"pattern": "^.{1,2000}$"}, "a </b", "a\nb"),
        ({"pattern": "^(a|b)|c$"}, "ax", "xa"),
    ],
)
def test_an_elements_text_keeps_to_its_limits(v4_model, form, limits, right, wrong):
    schema = {"properties": {"x": {"type": "string", **limits}, "y": {"type": "string"}}}
    tools = [{"function": {"name": "f", "parameters": schema}}]
    output = v4_model.output(form, tools=tools, tool_choice="required")
    assert v4_model.allows(output, WRITERS[form]([("f", {"x": right, "y": "b"})]))
    assert not v4_model.allows(output, WRITERS[form]([("f", {"x": wrong})]))


def test_later_mistral_models_and_unknown_ones_are_forced_too(model, tmp_path):
    (template := tmp_path / "template.jinja").write_text("{# [TOOL_CALLS] [ARGS] #}")
    later = model.output(template=str(template), tools=TOOLS, tool_choice="required")
    unknown = model.output(tools=TOOLS, tool_choice="required")
    for output, text in [
        (later, write_mistral_with_args([TIDE, TIME])),
        (unknown, WRITERS["mistral"]([TIDE, TIME]).removeprefix("[TOOL_CALLS]")),
    ]:
        assert model.allows(output, text)
        assert parse(text, output) == calling(TIDE, TIME)


@FORMS
def test_a_format_constrains_text_and_leaves_calls_possible(model, form):
    output = model.output(
        form, tools=TOOLS, constraint=Constraint("json", PLACE | {"type": "object"})
    )
    calls = WRITERS[form]([TIDE, ("time", {"free": "text"})])
    for thought in "", "<think>Hm.</think>\n\n":
        answers = calls, '{"city": "Oslo"}', '{"town": "Oslo"}', "Oslo", '{"city": "Oslo"}' + calls
        allowed = [model.allows(output, thought + answer) for answer in answers]
        assert allowed == [True, True, False, False, False]
    assert len(parse(calls, output).calls) == 2
    assert parse('{"city": "Oslo"}', output).text == '{"city": "Oslo"}'


@pytest.mark.parametrize(
    ("constraint", "right", "wrong"),
    [
        (Constraint("json_object"), '{"a": [1, null]}', "[1]"),
        (Constraint("choice", ["yes", 'n"ö', "🛳"]), "🛳", "no"),
        (Constraint("regex", r"^\d+/[a-c^$]$"), "12/$", "12/d"),
        (Constraint("grammar", 'start: "a" rest\nrest: /[0-9]+/'), "a12", "a"),
        (Constraint("grammar", 'root ::= "a" rest\nrest ::= [0-9]+'), "a12", "a"),
    ],
)
def test_each_kind_of_constraint_holds_after_reasoning(model, constraint, right, wrong):
    chat = model.output(constraint=constraint)
    for output, thought in (completion_format(constraint), ""), (chat, "<think>Hm.</think>\n"):
        assert model.allows(output, thought + right)
        assert not model.allows(output, thought + wrong)


class Ferry(pydantic.BaseModel):
    kind: Literal["ferry"]


class Barge(pydantic.BaseModel):
    kind: Literal["barge"]


class Voyage(pydantic.BaseModel):
    chart: Path
    key: uuid.UUID
    site: pydantic.AnyUrl
    secret: pydantic.SecretStr
    network: pydantic.IPvAnyNetwork
    raw: bytes
    start: datetime.datetime
    length: datetime.timedelta
    fare: Annotated[decimal.Decimal, pydantic.Field(max_digits=5, decimal_places=2)]
    ports: set[str]
    position: tuple[float, float]
    depths: dict[Literal["low", "high"], float]
    crew: Annotated[
        dict[Annotated[str, pydantic.Field(pattern="^[a-z]+$")], int], pydantic.Field(min_length=1)
    ]
    seats: dict[uuid.UUID, int]
    ship: Annotated[Ferry | Barge, pydantic.Field(discriminator="kind")]
    extra: pydantic.Json[list[int]]
    back: "Voyage | None" = None


VOYAGE = {
    "chart": "/a",
    "key": "123e4567-e89b-12d3-a456-426614174000",
    "site": "http://example.com/a",
    "secret": "s",
    "network": "10.0.0.0/8",
    "raw": "r",
    "start": "2026-01-02T03:04:05Z",
    "length": "P1D",
    "fare": "12.50",
    "ports": ["Oslo"],
    "position": [1.5, 2],
    "depths": {"low": 1},
    "crew": {"deck": 2},
    "seats": {},
    "ship": {"kind": "barge"},
    "extra": "[1]",
    "back": None,
}
# These have the keywords that zod 3 and 4 emit.
TEXT = {"type": "string"}
ZOD = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "type": "object",
    "properties": {
        "mail": TEXT | {"format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[\w.+-]+@[a-z]+\.[a-z]+$"},
        "id": TEXT | {"format": "cuid", "pattern": r"^[cC][^\s-]{8,}$"},
        "word": TEXT | {"pattern": r"\bsea\b"},
        "slug": TEXT | {"pattern": r"^[\w-.[]+[^]$"},
        "clock": TEXT | {"format": "time", "pattern": r"^\d\d:\d\d$"},
        "count": {"type": "integer", "minimum": -(2**53) + 1, "maximum": 2**53 - 1},
        "size": {"type": "number", "maximum": 1.7976931348623157e308},
        "maybe": {"anyOf": [{"not": {}}, TEXT]},
        "never": {"not": {}},
        "record": {"type": "object", "propertyNames": TEXT, "additionalProperties": TEXT},
        "pair": {"type": "array", "items": [TEXT, {"$ref": "#/properties/count"}], "maxItems": 2},
        "either": {"oneOf": [{"type": "object"}, {"type": "object", "required": ["a"]}]},
        "format": {"type": ["string", "null"]},
    },
    "additionalProperties": False,
}
FROM_ZOD = {"mail": "a@example.com", "id": "c12345678", "word": "a sea"}
FROM_ZOD |= {"slug": "a-[.!", "clock": "06:10", "count": 3, "size": 1.5}
FROM_ZOD |= {"maybe": "m", "record": {"a": "b"}, "pair": ["a", 1], "either": {}, "format": None}


def closed(*names, keyword="additionalProperties"):
    properties = dict.fromkeys(names, TEXT)
    return {"type": "object", "properties": properties, "required": list(names), keyword: False}


NEWER = {
    "type": "object",
    "properties": {
        "sealed": closed("a", keyword="unevaluatedProperties"),
        "joined": {"allOf": [{"required": ["a"]}], "unevaluatedProperties": False},
        "both": {"allOf": [closed("a"), closed("b")]},
        "single": {"type": "array", "prefixItems": [TEXT], "unevaluatedItems": False},
        "braces": TEXT | {"pattern": r"\A{[^\0]{1,3}\p{L}}\Z"},
        "astral": TEXT | {"pattern": r"^[\ud800-\udfff]+$"},
    },
}
FROM_NEWER = {"sealed": {"a": ""}, "joined": {"a": 1}, "both": {"a": "", "b": ""}}
FROM_NEWER |= {"single": ["a"], "braces": "{1a}", "astral": "🛳"}
NOT_NEWER = [{"sealed": {"a": "", "b": ""}}, {"both": {"a": ""}}, {"single": ["a", "b"]}]
NOT_NEWER += [{"both": {"a": "", "b": "", "c": ""}}, {"braces": "{1234a}"}]


@pytest.mark.parametrize(
    ("schema", "value", "faults"),
    [
        (Voyage.model_json_schema(), VOYAGE, [{"depths": {"mid": 1}}, {"crew": {}}]),
        (ZOD, FROM_ZOD, [{"mail": "nobody"}, {"pair": ["a", "b"]}]),
        (NEWER, FROM_NEWER, NOT_NEWER),
    ],
    ids=["pydantic", "zod", "newer keywords"],
)
def test_the_schemas_of_pydantic_and_zod_are_enforced(model, schema, value, faults):
    tools = [{"function": {"name": "f", "parameters": schema}}]
    outputs = [(model.output(constraint=Constraint("json", schema)), lambda c: to_json(c[0][1]))]
    for form in "hermes", "deepseek_v4", "qwen3_coder":
        outputs.append((model.output(form, tools=tools, tool_choice="required"), WRITERS[form]))
    for output, write in outputs:
        assert model.allows(output, write([("f", value)]))
        for fault in faults:
            assert not model.allows(output, write([("f", value | fault)])), fault


@pytest.mark.parametrize("form", ["hermes", "deepseek_v4"])
@pytest.mark.parametrize(
    "member",
    [
        {"type": "array", "contains": TEXT},
        {"type": "string", "maxLength": "long"},
        {"type": "string", "pattern": "("},
        {"type": "text"},
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(model, form, member):
    tools = [{"function": {"name": "f", "parameters": {"properties": {"x": member}}}}]
    with pytest.raises(ApiError, match="tools: the schema cannot be enforced"):
        model.output(form, tools=tools, tool_choice="required")
