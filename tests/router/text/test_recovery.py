"""What models write when they slip, and what becomes of it. § stands for the DSML token."""

import random

import pytest

from tests.router.text.answers import Answer, calling, output_format, parse
from tests.router.text.writers import (
    DEEPSEEK_TOKENS,
    DSML,
    KIMI_TOKENS,
    WRITERS,
    write_deepseek,
    write_glm,
    write_qwen_coder,
)

OSLO = ("tide", {"port": "Oslo"})
SAVE = ("save", {"path": "a", "text": "b"})
PORT = '<§parameter name="port" string="true">Oslo</§parameter>'
INVOKE = f'<§invoke name="tide">\n{PORT}\n</§invoke>'
PATH, TEXT = (f'<§parameter name="{name}" string="true">' for name in ("path", "text"))
JSON = '{"name": "tide", "arguments": {"port": "Oslo"}}'


def read(form, text, **fields):
    return parse(text.replace("§", DSML), output_format(form, **fields))


def block(name, body):
    return f'<§tool_calls>\n<§invoke name="{name}">\n{body}\n</§invoke>\n</§tool_calls>'


@pytest.mark.parametrize(
    ("text", "call"),
    [
        (INVOKE, OSLO),
        (f"<§toolcalls>\n{INVOKE}\n</§tool_calls>", OSLO),
        (f"<§function_calls>\n{INVOKE}\n</§function_calls>", OSLO),
        (f"<§tool_calls\n{INVOKE}\n</§tool_calls", OSLO),
        (f"<§tool_calls>\n<§tool_calls>{INVOKE}</§invoke></§tool_calls>", OSLO),
        (block("tide", PORT).replace("§", "\uff5c§\uff5c "), OSLO),
        (block("tide", PORT).replace("§", "|DSML|"), OSLO),
        (block("tide", PORT).replace('"tide">', '"tide"'), OSLO),
        (block("tide", PORT.replace(' string="true"', "")), OSLO),
        (block("tide", PORT.replace('"true">', '"true"')), OSLO),
        (block("tide", PORT.replace('"port"', '"port')), OSLO),
        (block("tide", "<§parameter string=true name='port'>Oslo</§parameter>"), OSLO),
        (block("tide", PORT.replace("true", "false")), OSLO),
        (block("tide", '{"port": "Oslo"}'), OSLO),
        (block("tide", '{"arguments": {"port": "Oslo"}}'), OSLO),
        (
            block("tide", '<§parameter name="input" string="false">{"port": "Oslo"}</§parameter>'),
            OSLO,
        ),
        (
            block("shell", '<§parameter name="arguments">ls</§parameter>'),
            ("shell", {"command": "ls"}),
        ),
        (f'<§tool_calls><§invoke name="tide">{PORT[: -len("</§parameter>")]}', OSLO),
        ('<§tool_calls><§invoke name="tide"/></§tool_calls>', ("tide", {})),
        ('<§tool_calls><§invoke name="tides"></§tool_calls>', ("tides", {})),
        *(
            (block("save", f"{PATH}a{closer}{TEXT}b{closer}"), SAVE)
            for closer in ("</§parameter\n", "</§param>", "</§>\n", "</parameter>")
        ),
        (block("save", f"{PATH}a{TEXT}b"), SAVE),
        (block("tide", '<§parameter="port">Oslo</§parameter>'), OSLO),
        *(
            (f"{opener}\n{INVOKE}\n</§tool_calls>", OSLO)
            for opener in (
                "§tool_calls>",
                "<§ tool calls>",
                "<DSML tool_calls>",
                "<function_calls>",
            )
        ),
        *(
            (block("save", f"{PATH}a{closer}\n{TEXT}b{closer}"), SAVE)
            for closer in (
                "<§/parameter>",
                "§parameter>",
                "</\uff5cparameter>",
                "</DSML parameter>",
            )
        ),
        (block("save", f"{PATH}a</§parameter> and\n{TEXT}b</§parameter>"), SAVE),
    ],
)
def test_damaged_dsml_is_a_call(text, call):
    assert read("deepseek_v4", text) == calling(call)


def test_any_of_dsmls_tags_may_lack_the_token():
    first, *parts = write_deepseek([SAVE, OSLO]).split(DSML)
    for seed in range(200):
        draws = random.Random(seed)
        text = first + "".join(draws.choice([DSML, ""]) + part for part in parts)
        assert read("deepseek_v4", text) == calling(SAVE, OSLO), text


@pytest.mark.parametrize("closer", ["</§invoke>", "</§tool_calls>"])
def test_an_unclosed_value_takes_neither_markup_nor_the_text_after_it(closer):
    text = f'<§tool_calls><§invoke name="save">{PATH}a{closer} Done.'
    assert read("deepseek_v4", text) == calling(("save", {"path": "a"}), text=" Done.")


@pytest.mark.parametrize(
    ("form", "text", "arguments"),
    [
        ("hermes", f"<tool_call>{JSON}", OSLO[1]),
        ("hermes", f"<tool_call>{JSON[:-1]}</tool_call>", OSLO[1]),
        ("hermes", f"<tool_call>[{JSON}}}]</tool_call></tool_call>", OSLO[1]),
        ("hermes", '<tool_call>{"arguments": {"name": "x"}, "name": "tide"}', {"name": "x"}),
        ("hermes", '<tool_call>{"name": "tide", "arguments": "{\\"a\\": 1}"}', {"a": 1}),
        ("hermes", '<tool_call>{"name": "tide", "arguments": null}', {}),
        ("hermes", '<tool_call>{"name": "tide"}\n', {}),
        ("hermes", '<tool_call>{"name":"tide","arguments":{"a":[True,],}}', {"a": [True]}),
        (
            "hermes",
            '<tool_call>{"name":"tide","arguments":{"a":"\n\\d\\u\\u00e9"}}',
            {"a": "\n\\d\\ué"},
        ),
        ("hermes", "<tool_call>{'name': 'tide', 'arguments': {'port': 'Oslo'}}", OSLO[1]),
        (
            "hermes",
            r"""<tool_call>{'name':'tide','arguments':{'a': '"\'\"\\', "b": "'\'"}}""",
            {"a": '"\'"\\', "b": "'\\'"},
        ),
        ("hermes", f"<tool_call>\n```json\n{JSON}\n```\n</tool_call>", OSLO[1]),
        ("hermes", f"<tool_call>```{JSON}```", OSLO[1]),
        (
            "hermes",
            r'<tool_call>{"name":"tide","arguments":{"a":"\ud83d\u00e9\uDEF3\ud83d\uDEF3\ud83d"}}',
            {"a": "\ufffdé\ufffd🛳\ufffd"},
        ),
        ("hermes", f"<tool_call>\n{{{JSON}}}\n</tool_call>", OSLO[1]),
        ("hermes", f'<tool_call>{{"type": "function", "function": {JSON}}}</tool_call>', OSLO[1]),
        ("hermes", '<tool_call>{"name": "tide", "port": "Oslo", "id": "a"}', OSLO[1]),
        ("hermes", '<tool_call>{"name": "tide", "args": {"port": "Oslo"}}', OSLO[1]),
        ("hermes", '<tool_call>{"name": "tide", "port": {"a": 1}}', {"port": {"a": 1}}),
        ("llama3_json", "{'name': 'tide', 'parameters': {'port': 'Oslo'}}", OSLO[1]),
        ("mistral", f"[TOOL_CALLS]```json\n[{JSON}]\n```", OSLO[1]),
        ("qwen3_coder", f"<tool_call>\n```json\n{JSON}\n```\n</tool_call>", OSLO[1]),
        ("llama3_json", '<|python_tag|>{"type": "function", "name": "tide", "parameters": {}}', {}),
        ("mistral", f'[TOOL_CALLS] [TOOL_CALLS] [{JSON[:-1]}, "id": "abcdefghi"}}]', OSLO[1]),
        ("mistral", f"[{JSON}]", OSLO[1]),
        ("mistral", '[TOOL_CALLS]tide{"port": "Oslo"}', OSLO[1]),
        ("mistral", '[TOOL_CALLS]tide {"port": "Oslo"}', OSLO[1]),
        ("mistral", '[TOOL_CALLS]tide[CALL_ID]abcdefghi[ARGS]{"port": "Oslo"}', OSLO[1]),
        ("qwen3_coder", "<function=tide><parameter=port>Oslo</parameter></function>", OSLO[1]),
        ("qwen3_coder", "<tool_call><function=tide><parameter=port>Oslo</tool_call>", OSLO[1]),
        ("qwen3_coder", f"<tool_call>\n{JSON}\n</tool_call>", OSLO[1]),
    ],
)
def test_other_slips_are_mended(form, text, arguments):
    assert read(form, text) == calling(("tide", arguments))


NO_CALLS = [
    ("hermes", "I will use a <tool_call> tag now."),
    ("hermes", "<tool_call>tide</tool_call>"),
    ("hermes", '<tool_call>{"name": "tide", "arguments": [1]}</tool_call>'),
    ("hermes", '<tool_call>{"name": "tide", "arguments": {...}} is the form.'),
    ("hermes", f"<tool_call>{JSON} is the form."),
    ("hermes", '<tool_call>{"name": "ti'),
    ("hermes", "Write ```<tool_call>``` and then {'name': ...}."),
    ("hermes", '<tool_call>{"arguments": ' + "[" * 2000),
    ("llama3_json", '{"name": "Ada", "age": 36}'),
    ("llama3_json", f"Call it as {JSON}"),
    ("llama3_json", '{"name": "tide", "parameters": {"x": NaN}}'),
    ("mistral", "[1] says that [TOOL_CALLS] is a token."),
    ("deepseek_v4", 'Write <§invoke name="tide"> to call it, inside <§tool_calls> tags.'),
    ("deepseek_v4", f'Write <§invoke name="tide">{PORT} and close it.'),
    ("deepseek_v4", '<§tool_calls>\n<§invoke name="tide {\nport: Oslo'),
    ("deepseek_v4", block("$TOOL_NAME", PORT)),
    ("qwen3_coder", "Put <function=tide> inside <tool_call> tags."),
]


@pytest.mark.parametrize(("form", "text"), NO_CALLS, ids=range(len(NO_CALLS)))
def test_what_is_no_call_stays_text_and_hides_no_call(form, text):
    text = text.replace("§", DSML)
    assert read(form, text) == Answer(text=text)
    good = "<|python_tag|>" * (form == "llama3_json") + WRITERS[form]([OSLO])
    assert read(form, f"{text}\n{good}") == calling(OSLO, text=text)


@pytest.mark.parametrize("fault", ['"port": }}', '"port": "Os', "port: 1}}"])
@pytest.mark.parametrize("gap", ["", "\n"])
def test_a_call_beyond_repair_is_passed_on_unless_a_good_one_follows(fault, gap):
    bad = f'<tool_call>{gap}{{"name": "tide", "arguments": {{{fault}{gap}</tool_call>'
    good = f"{gap}<tool_call>{gap}{JSON}{gap}</tool_call>"
    assert read("hermes", bad) == calling(("tide", "{" + fault))
    assert read("hermes", bad + good) == calling(OSLO, text=bad)
    # This one has begun to stream before it breaks.
    long = bad.replace(fault, f'"text": "{"a" * 99}", {fault}')
    answer = read("hermes", long + good)
    assert answer.calls[0][1].rstrip().endswith(fault)
    assert (answer.text, answer.calls[1:]) == ("", (OSLO,))


@pytest.mark.parametrize("bad", ['{"name": "tide", "arguments": {port}}', '{"nom": 1}', "{tide"])
def test_a_bad_entry_of_a_list_hides_no_good_one(bad):
    assert read("mistral", f"[TOOL_CALLS][{bad}, {JSON}]").calls == (OSLO,)
    assert read("mistral", f"[TOOL_CALLS][{JSON}, {bad}, {JSON}]").calls == (OSLO, OSLO)


@pytest.mark.parametrize("form", WRITERS)
@pytest.mark.parametrize("name", ["tides", "get tide()"])
def test_a_call_of_an_unknown_tool_is_passed_on(form, name):
    call = (name, {"port": "Oslo", "days": 3})
    assert read(form, WRITERS[form]([call])) == calling(call)


def test_a_constrained_answer_is_not_mistaken_for_a_call():
    person = '{"name": "Ada", "parameters": {}}'
    assert read("llama3_json", person, grammar="any") == Answer(text=person)
    quoting = '{"example": "<function=tide></function>"}'
    assert read("qwen3_coder", quoting, grammar="any") == Answer(text=quoting)


@pytest.mark.parametrize(
    ("form", "value"),
    [
        ("qwen3_coder", "<a>\n  <parameter>1</parameter>\n  <function>f</function>\n</a>\n"),
        ("qwen3_coder", "\nEnd with </parameter> or <parameter=x>, then </function>"),
        ("qwen3_coder", '<a>\n<parameter name="path">1</parameter>\n</a>'),
        ("qwen3_coder", '<parameter name="x">1</parameter>\n<parameter name="y">2</parameter>\n.'),
        ("qwen3_coder", "<parameter>\n1\n</parameter>\n<other/>"),
        ("deepseek_v4", '<invoke>\n<parameter name="path">1</parameter>\n</invoke>\n'),
        ("deepseek_v4", f'USER, SIGN = "<\uff5cUser\uff5c>", "{DSML}"\n'),
        ("deepseek_v4", f"\n<parameter>1</parameter>\nA block ends at </{DSML}tool_calls>.\n"),
    ],
)
def test_a_value_may_quote_tags(form, value):
    call = ("save", {"text": value, "path": "a"})
    assert read(form, WRITERS[form]([call])) == calling(call)


OPTIONAL_TEXT = {"anyOf": [{"type": "string"}, {"type": "null"}]}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, '{"a": 1}', '{"a": 1}'),
        ({"type": "string"}, "3", "3"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": [1, 2]}, "1", 1),
        ({"type": "integer"}, " 3.0 ", 3),
        ({"type": "integer"}, "three", "three"),
        ({"type": "number"}, "3", 3),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["integer", "null"]}, "None", None),
        ({"$ref": "#/$defs/days"}, "3", 3),
        ({"allOf": [{"$ref": "#/$defs/days"}]}, "3", 3),
        ({"$ref": "#/properties/x"}, "calm", "calm"),
        ({"type": "array"}, "[1,\n 2,]", [1, 2]),
        ({"type": "array"}, "[broken", "[broken"),
        ({"type": "array"}, "[1] or so", "[1] or so"),
        ({"type": "object"}, "{'a': [True, None]}", {"a": [True, None]}),
        (OPTIONAL_TEXT, "12", "12"),
        (OPTIONAL_TEXT, "[calm] " * 20, "[calm] " * 20),
    ],
)
def test_values_fit_the_schema_whatever_the_model_says_of_them(schema, text, value):
    tools = {"f": {"properties": {"x": schema}, "$defs": {"days": {"type": "integer"}}}}
    dsml = write_deepseek([("f", {"x": text})])
    for form, written in [
        ("qwen3_coder", write_qwen_coder([("f", {"x": text})])),
        ("deepseek_v4", dsml),
        ("deepseek_v4", dsml.replace('"true"', '"false"')),
        ("deepseek_v4", dsml.replace(' string="true"', "")),
    ]:
        ((_, arguments),) = read(form, written, tools=tools).calls
        assert repr(arguments) == repr({"x": value}), written


def test_the_string_attribute_decides_where_the_schema_does_not():
    tools = {"f": {"properties": {"x": OPTIONAL_TEXT, "y": OPTIONAL_TEXT}}}
    call = ("f", {"x": "null", "y": None, "z": "3", "n": 3})
    assert read("deepseek_v4", write_deepseek([call]), tools=tools) == calling(call)


def framed(tokens, text):
    """Writes a call's tokens for `(`, `|` and `)`, and its block's for `«` and `»`."""
    return text.translate(dict(zip(map(ord, "«(|)»"), tokens, strict=True)))


@pytest.mark.parametrize(
    ("form", "text", "call"),
    [
        ("kimi_k2", '« ( functions.tide:12 | {"port": "Oslo"} ) »', OSLO),
        ("kimi_k2", '«(tide:0|{"port": "Oslo"})»', OSLO),
        ("kimi_k2", "«(functions.sea.tide-2:0|{})»", ("sea.tide-2", {})),
        ("kimi_k2", "«(functions.tide:0|)»", ("tide", {})),
        ("kimi_k2", '«(functions.tide:0|{"port": "Oslo)»', ("tide", '{"port": "Oslo')),
        ("deepseek_v3", "«(tide|{'port': 'Oslo',})»", OSLO),
        ("deepseek_v3", '«(function|tide\n```json\n{"port": "O\n```)»', ("tide", '{"port": "O')),
        ("deepseek_v31", '«(function|tide\n```json\n{"port": "Oslo"}\n```)»', OSLO),
        ("deepseek_v31", "«(function|{})»", ("function", {})),
    ],
)
def test_slips_between_tokens(form, text, call):
    tokens = KIMI_TOKENS if form == "kimi_k2" else DEEPSEEK_TOKENS
    assert read(form, framed(tokens, text)) == calling(call)


@pytest.mark.parametrize(
    ("text", "call"),
    [
        (write_glm([SAVE], gap="\n"), SAVE),
        ("<tool_call>tide</tool_call>", ("tide", {})),
        ('<tool_call>tide{"port": "Oslo"}</tool_call>', OSLO),
        (f"<tool_call>\n{JSON}\n</tool_call>", OSLO),
        *(
            (write_glm([call]), call)
            for call in [("tide", {"port": "3", "days": 3}), ("save", {"text": "\n a \n"})]
        ),
    ],
)
def test_glms_other_spellings(text, call):
    assert read("glm47", text) == calling(call)


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("glm47", "Put it between <tool_call> and </tool_call>."),
        ("glm47", "Write <tool_call>tide, and then its arguments."),
        ("kimi_k2", framed(KIMI_TOKENS, "Write (NAME|ARGUMENTS) for it.")),
        ("deepseek_v31", framed(DEEPSEEK_TOKENS, "After (tide|{} comes the end.")),
    ],
)
def test_a_sentence_about_tokens_is_text(form, text):
    assert read(form, text) == Answer(text=text)
