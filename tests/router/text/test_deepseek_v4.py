import json

import pytest

from router.config import RouterConfig
from router.errors import ApiError
from router.text.chat import ChatFormat
from router.text.template import ChatTemplate
from router.text.tokenizer import Tokenizer
from router.text.tools.formats import TOOL_FORMATS
from tests.router.text.conversations import conversation_of
from tests.support.tiny_models import save_byte_tokenizer

# ruff: noqa: RUF001
BEGIN, END = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "One?"},
    {"role": "assistant", "content": "1", "reasoning_content": "Hm."},
    {"role": "user", "content": "Two?"},
]
HISTORY = f"Be brief.<｜User｜>One?<｜Assistant｜></think>1{END}<｜User｜>Two?<｜Assistant｜>"
TOOLS = [{"type": "function", "function": {"name": "go", "parameters": {"type": "object"}}}]
ENCODER = """
raise SystemExit("this file must not be run")
TOOLS_TEMPLATE = "[{dsml_token} {thinking_end_token} {tool_schemas}]"
REASONING_EFFORT_MAX = ("Try " "hard.")
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "deepseek_v4"}')
    (tmp_path / "encoding").mkdir()
    (tmp_path / "encoding/encoding_dsv4.py").write_text(ENCODER)
    return tmp_path


def render(folder, messages, **fields):
    return ChatTemplate(str(folder)).render(conversation_of(messages, **fields))


@pytest.mark.parametrize(
    ("fields", "prefix", "ending"),
    [
        ({}, "", "</think>"),
        ({"reasoning_effort": "none"}, "", "</think>"),
        ({"chat_template_kwargs": {"thinking": True}}, "", "<think>"),
        ({"chat_template_kwargs": {"enable_thinking": True}}, "", "<think>"),
        ({"reasoning_effort": "high"}, "", "<think>"),
        ({"reasoning_effort": "max"}, "Try hard.", "<think>"),
        ({"reasoning_effort": "max", "chat_template_kwargs": {"thinking": False}}, "", "</think>"),
    ],
)
def test_modes_differ_at_the_ends_and_drop_earlier_reasoning(folder, fields, prefix, ending):
    assert render(folder, CHAT, **fields) == BEGIN + prefix + HISTORY + ending


@pytest.mark.parametrize(("effort", "prefix"), [("low", ""), ("xhigh", "Try."), ("max", "More.")])
def test_later_checkpoints_have_a_text_for_each_effort(folder, effort, prefix):
    (folder / "encoding/encoding_dsv4.py").write_text(
        'REASONING_EFFORT_PROMPTS: Dict[str, str] = {"low": "", "high": "Try.", "max": "More."}'
    )
    assert render(folder, CHAT, reasoning_effort=effort) == f"{BEGIN}{prefix}{HISTORY}<think>"


def test_a_mistyped_effort_or_task_is_refused(folder):
    with pytest.raises(ApiError, match="reasoning_effort: must be none or one of"):
        render(folder, CHAT, reasoning_effort="hihg")
    with pytest.raises(ApiError, match="a task must be one of"):
        render(folder, [CHAT[1] | {"task": "titel"}])


def test_a_developers_message_is_a_system_message_unless_it_brings_tools(folder):
    assert render(folder, [CHAT[0] | {"role": "developer"}, *CHAT[1:]]) == render(folder, CHAT)


def test_tools_keep_reasoning_and_results_follow_the_order_of_calls(folder):
    calls = [
        {"id": key, "type": "function", "function": {"name": "go", "arguments": json.dumps(given)}}
        for key, given in {"a": {"to": "Köln", "by": [1, True]}, "b": {}}.items()
    ]
    messages = [
        {"role": "user", "content": "Go."},
        {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "b", "content": "second"},
        {"role": "tool", "tool_call_id": "a", "content": "first"},
        {"role": "user", "content": "Well?"},
    ]
    assert render(folder, messages, tools=TOOLS, reasoning_effort="high") == (
        f'{BEGIN}\n\n[｜DSML｜ </think> {{"name": "go", "description": "", '
        '"parameters": {"type": "object"}}]'
        "<｜User｜>Go.<｜Assistant｜><think>Hm.</think>\n\n<｜DSML｜tool_calls>\n"
        '<｜DSML｜invoke name="go">\n'
        '<｜DSML｜parameter name="to" string="true">Köln</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="by" string="false">[1, true]</｜DSML｜parameter>\n'
        '</｜DSML｜invoke>\n<｜DSML｜invoke name="go">\n</｜DSML｜invoke>\n'
        f"</｜DSML｜tool_calls>{END}<｜User｜><tool_result>first</tool_result>\n\n"
        "<tool_result>second</tool_result>\n\nWell?<｜Assistant｜><think>"
    )


def test_a_final_message_can_be_continued(folder):
    messages = [*CHAT, {"role": "assistant", "content": "It is"}]
    assert render(folder, messages, continue_final_message=True) == f"{BEGIN}{HISTORY}</think>It is"


def test_without_the_checkpoints_encoder_its_texts_are_missed_aloud(folder, caplog):
    (folder / "encoding/encoding_dsv4.py").unlink()
    assert '<｜DSML｜invoke name="TOOL">' in render(folder, CHAT, tools=TOOLS)
    assert "has no tool instructions" in caplog.text
    with pytest.raises(ApiError, match=r"reasoning_effort: .* no text for max"):
        render(folder, CHAT, reasoning_effort="max")


def test_a_template_in_the_folder_wins(folder):
    (folder / "chat_template.jinja").write_text("{{ messages | length }}")
    assert render(folder, CHAT) == "4"


def test_the_router_expects_reasoning_and_tool_calls_of_this_format(folder):
    save_byte_tokenizer(folder)
    (folder / "chat_template.jinja").unlink()
    chat = ChatFormat(RouterConfig(folder=str(folder), served_model_name="v4"), Tokenizer(folder))

    def output(**fields):
        conversation = conversation_of(CHAT, **fields)
        return chat.output_format(conversation, chat.render(conversation))

    form = output(tools=TOOLS, reasoning_effort="high")
    assert form.inside_reasoning
    assert form.tool_format is TOOL_FORMATS["deepseek_v4"]
    assert not output().inside_reasoning
