"""DeepSeek-V3.2's prompts. § stands for the DSML token, and [User] for a token of that name."""

import re

import pytest

from router.config import RouterConfig
from router.text.chat import ChatFormat
from router.text.conversation import Constraint
from router.text.tokenizer import Tokenizer
from router.text.tools.formats import TOOL_FORMATS
from tests.router.text.conversations import conversation_of
from tests.router.text.writers import DSML

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("tide", "time")]
CALLS = [
    {"id": "a", "function": {"name": "tide", "arguments": '{"port": "Köln", "days": [1,2]}'}},
    {"id": "b", "function": {"name": "time", "arguments": "{}"}},
]
QUESTION = {"role": "user", "content": "When?"}
ANSWER = {"role": "assistant", "content": "Six.", "reasoning_content": "Easy."}
LOOP = [
    QUESTION,
    {"role": "assistant", "content": "So", "reasoning_content": "Hm.", "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "b", "content": "noon"},
    {"role": "tool", "tool_call_id": "a", "content": "6"},
]
CALLED = (
    'So\n\n<§function_calls>\n<§invoke name="tide">\n'
    '<§parameter name="port" string="true">Köln</§parameter>\n'
    '<§parameter name="days" string="false">[1, 2]</§parameter>\n</§invoke>\n'
    '<§invoke name="time">\n\n</§invoke>\n</§function_calls>[end]\n\n'
    "<function_results>\n<result>6</result>\n<result>noon</result>\n</function_results>\n\n"
)
ASKED = "[User]When?[Assistant]"


@pytest.fixture
def chat_with(folder, tmp_path):
    def make(encoder="TOOLS_SYSTEM_TEMPLATE = '{dsml_token}:{tool_schemas}'\nraise SystemExit"):
        (tmp_path / "config.json").write_text('{"model_type": "deepseek_v32"}')
        (tmp_path / "encoding").mkdir()
        (tmp_path / "encoding/encoding_dsv32.py").write_text(encoder)
        config = RouterConfig(folder=str(tmp_path), served_model_name="model")
        return ChatFormat(config, Tokenizer(folder))

    return make


def prompt_of(chat, messages, **fields):
    prompt = chat.render(conversation_of(messages, **fields)).replace(DSML, "§")
    return re.sub("<\uff5c([A-Za-z]+).*?\uff5c>", r"[\1]", prompt)


@pytest.mark.parametrize(
    ("messages", "fields", "expected"),
    [
        ([QUESTION], {}, f"{ASKED}</think>"),
        ([QUESTION], {"add_generation_prompt": False}, "[User]When?"),
        (LOOP, {}, f"{ASKED}</think>{CALLED}</think>"),
        (LOOP, {"thinking": True}, f"{ASKED}<think>Hm.</think>{CALLED}<think>"),
        (
            [*LOOP, ANSWER, QUESTION],
            {"reasoning_effort": "high"},
            f"{ASKED}</think>{CALLED}</think>Six.[end]{ASKED}<think>",
        ),
        ([*LOOP, QUESTION], {}, f"{ASKED}</think>{CALLED}</think>{ASKED}</think>"),
        (
            [QUESTION, ANSWER],
            {"thinking": True, "continue_final_message": True},
            f"{ASKED}<think>Easy.</think>Six.",
        ),
        (
            [QUESTION, ANSWER | {"content": ""}],
            {"thinking": True, "continue_final_message": True},
            f"{ASKED}<think>Easy.",
        ),
        (
            [{"role": "developer", "content": "Be brief."}, QUESTION],
            {"tools": TOOLS},
            f'Be brief.\n\n§:{{"name": "tide"}}\n{{"name": "time"}}{ASKED}</think>',
        ),
        (
            [QUESTION],
            {"tools": TOOLS, "tool_choice": "required", "named_tool": "time"},
            f'\n\n§:{{"name": "time"}}{ASKED}</think>',
        ),
        ([QUESTION], {"tools": TOOLS, "tool_choice": "none"}, f"{ASKED}</think>"),
        (
            [QUESTION, ANSWER, {"role": "system", "content": "Be brief."}, QUESTION],
            {},
            f"{ASKED}</think>Six.[end][User]Be brief.\n\nWhen?[Assistant]</think>",
        ),
    ],
)
def test_prompts(chat_with, messages, fields, expected):
    assert prompt_of(chat_with(), messages, **fields) == "[begin]" + expected


def test_a_schema_is_shown(chat_with):
    prompt = prompt_of(chat_with(), [QUESTION], constraint=Constraint("json", {"type": "array"}))
    assert prompt.endswith(f'to reply:\n{{"type": "array"}}{ASKED}</think>')


def test_the_parsers_are_found_and_the_encoders_texts_may_be_missing(chat_with, caplog):
    chat, conversation = chat_with(""), conversation_of(LOOP, tools=TOOLS, thinking=True)
    output = chat.output_format(conversation, chat.render(conversation))
    assert output.tool_format is TOOL_FORMATS["deepseek_v32"]
    assert output.inside_reasoning
    assert "has no tool instructions" in caplog.text
    assert '<§function_calls>\n<§invoke name="TOOL">' in prompt_of(chat, [QUESTION], tools=TOOLS)
