"""DeepSeek-V4's chat format, for which its checkpoints ship no template."""

import ast
import contextlib
import itertools
import json
import logging
from pathlib import Path
from typing import Any

from router.text.conversation import JsonObject
from router.text.parsers import END_THINK, THINK
from router.text.tool_formats import DSML

logger = logging.getLogger(__name__)

# ruff: noqa: RUF001
BEGIN, END = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
USER, ASSISTANT = "<｜User｜>", "<｜Assistant｜>"
# This is the checkpoint's own encoder. It is never run: only its string constants are read.
ENCODER = "encoding/encoding_dsv4.py"
PLAIN_TOOL_INSTRUCTIONS = """## Tools

To call tools, end your reply with one block of this form, with an invoke element for each call:

<{dsml_token}tool_calls>
<{dsml_token}invoke name="TOOL">
<{dsml_token}parameter name="PARAMETER" string="true">VALUE</{dsml_token}parameter>
</{dsml_token}invoke>
</{dsml_token}tool_calls>

Write a string as it is. Write any other value as JSON, with string="false". These are the tools:

{tool_schemas}
"""
_to_json = json.JSONEncoder(ensure_ascii=False).encode


class DeepseekV4Format:
    """Stands in for a Jinja chat template, and renders the same variables."""

    # The tool and reasoning parsers are detected from this, as from a template's source.
    markers = f"{DSML} {END_THINK}"

    def __init__(self, folder: Path) -> None:
        texts = _literals(encoder := folder / ENCODER)
        # The first checkpoints have a text only for max. Later ones have one for each effort.
        only_max = {"max": texts.get("REASONING_EFFORT_MAX")}
        self._efforts: dict[Any, str | None] = texts.get("REASONING_EFFORT_PROMPTS") or only_max
        self._tool_instructions = texts.get("TOOLS_TEMPLATE", PLAIN_TOOL_INSTRUCTIONS)
        if "TOOLS_TEMPLATE" not in texts:
            logger.warning("%s has no tool instructions, so kvferry's own are used", encoder)

    def render(self, variables: JsonObject) -> str:
        effort, tools = variables.get("reasoning_effort"), variables["tools"]
        thinking = variables.get("enable_thinking", effort not in (None, "none"))
        thinking = variables.get("thinking", thinking)
        turns = _turns(variables["messages"])
        text = BEGIN
        if thinking:
            if (prefix := self._efforts.get(effort, "")) is None:
                raise ValueError(f"the model's {ENCODER} has no text for reasoning_effort {effort}")
            text += prefix
        if turns[0]["role"] == "system":
            text += turns.pop(0)["content"]
        if tools:
            text += "\n\n" + self._tool_instructions.format(
                tool_schemas="\n".join(_to_json(tool["function"]) for tool in tools),
                dsml_token=DSML,
                thinking_start_token=THINK,
                thinking_end_token=END_THINK,
            )
        last_question = max((i for i, t in enumerate(turns) if t["role"] == "user"), default=0)
        parts = [text]  # These are joined once, since adding to a long text may copy all of it.
        for index, turn in enumerate(turns):
            if turn["role"] != "assistant":
                parts += USER if turn["role"] == "user" else "", turn["content"]
                continue
            # Without tools, a new question drops the reasoning before it.
            keeps_reasoning = thinking and (tools or index >= last_question)
            reasoning = THINK + turn.get("reasoning_content", "") if keeps_reasoning else ""
            parts += ASSISTANT, reasoning, END_THINK, turn["content"], _calls(turn), END
        if variables["add_generation_prompt"]:
            parts += ASSISTANT, THINK if thinking else END_THINK
        return "".join(parts)


def _turns(messages: list[JsonObject]) -> list[JsonObject]:
    """Merge each run of user and tool messages into one turn, with results in call order."""
    turns: list[JsonObject] = []
    for from_user, run in itertools.groupby(messages, lambda m: m["role"] in ("user", "tool")):
        if not from_user:
            turns += run
            continue
        calls = turns[-1].get("tool_calls", []) if turns else []
        rank = {call.get("id"): index for index, call in enumerate(calls)}
        members = list(run)
        results = (message for message in members if message["role"] == "tool")
        ordered = iter(sorted(results, key=lambda result: rank.get(result.get("tool_call_id"), 0)))
        parts = [
            message["content"]
            if message["role"] == "user"
            else f"<tool_result>{next(ordered)['content']}</tool_result>"
            for message in members
        ]
        turns.append({"role": "user", "content": "\n\n".join(parts)})
    return turns


def _calls(turn: JsonObject) -> str:
    def parameter(name: str, value: Any) -> str:
        is_string = isinstance(value, str)
        opening = f'<{DSML}parameter name="{name}" string="{str(is_string).lower()}">'
        return f"{opening}{value if is_string else _to_json(value)}</{DSML}parameter>"

    invokes = ""
    for function in (call["function"] for call in turn.get("tool_calls", ())):
        parameters = "\n".join(itertools.starmap(parameter, function["arguments"].items()))
        invokes += f'<{DSML}invoke name="{function["name"]}">\n{parameters}\n</{DSML}invoke>\n'
    return invokes and f"\n\n<{DSML}tool_calls>\n{invokes}</{DSML}tool_calls>"


def _literals(path: Path) -> JsonObject:
    try:
        statements = ast.parse(path.read_bytes()).body if path.is_file() else []
    except SyntaxError as error:
        raise ValueError(f"{path} is not Python: {error}") from error
    constants = {}
    for statement in statements:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value) if (
                value
            ):
                with contextlib.suppress(ValueError):  # The value is not a literal.
                    constants[name] = ast.literal_eval(value)
    return constants
