"""DeepSeek-V4's chat format, for which its checkpoints ship no template.

The effect of each field of a request:

- No setting: chat mode. For thinking by default, pass `--default-chat-template-kwargs
  '{"reasoning_effort": "high"}'`.
- `reasoning_effort`: `none` is chat mode. `minimal` and `low` think at `low`; `medium`, `high` and
  `xhigh` at `high`; `max` and `ultra` at `max`. Any other is a 400.
- `thinking: {"type": "enabled"}` or `disabled`: turns thinking on or off, whatever the effort. The
  default effort is `high`, as in DeepSeek's API.
- `chat_template_kwargs`: `thinking` or `enable_thinking`: the same, but the default effort is
  `low`, as in the checkpoint's encoder.
- `tool_choice`: `none` leaves the tools out of the prompt, and a named tool leaves the others out.
- `response_format`: adds DeepSeek's instruction to the system prompt, beside the grammar.
- a message's role `latest_reminder`, its `task` or its `tools`: as in the checkpoint's encoder.

Earlier turns lose their reasoning, unless the request has tools. The tool instructions and the
texts for efforts come from `encoding/encoding_dsv4.py` in the model's folder, which is parsed and
never run. Without those texts the router logs a warning, uses shorter instructions of its own, and
refuses `max`.

DeepSeek has two statements of the format: that encoder, and the library `deepseek-recipe`. The
tests compare prompts with version 0.2 of the library on over 2,000 generated conversations, and
send the encoder's four test vectors through the API. Where the two disagree:

- Several system messages, or a later one: All go to the front, with a blank line between them. So a
  new one costs the cached prefix. This follows the library.
- A reminder after the question: comes before the assistant's token. This follows the library.
- A tool's definition: has `name`, `description` and `parameters`, in that order. This follows the
  library.
- A past call without arguments: has no empty line. This follows the library.
- Parallel calls in the history: keep the model's order, and so do their results. The library sorts
  both by id. This follows the encoder.
- The schema of a `strict` tool: is printed as sent. The library rewrites it. This follows the
  encoder.
- A `developer` message: is a turn if it has `tools`. The library has no such role. This follows the
  encoder.
- A `developer` message without `tools`: is a system message, as OpenAI's clients mean it. This
  follows neither.
- No thinking setting: chat mode. The library thinks at `high`. This follows neither.
- A required call: The grammar has the model open the block, also after thinking. The library opens
  it in the prompt, and refuses to think. This follows neither.
"""

import itertools
import logging
from pathlib import Path
from typing import Any

import msgspec

from router.errors import invalid
from router.text import deepseek
from router.text.conversation import Constraint, Conversation, JsonObject, Message, PastCall
from router.text.deepseek import ASSISTANT, BEGIN, END, USER
from router.text.reasoning import END_THINK, THINK
from router.text.tools.tags import DSML

logger = logging.getLogger(__name__)

# ruff: noqa: RUF001
LATEST_REMINDER = "<｜latest_reminder｜>"
TASKS = {
    task: f"<｜{task}｜>"
    for task in ("action", "query", "authority", "domain", "title", "read_url")
}
# The model knows three efforts, and DeepSeek's API has further names for them.
EFFORTS = {"minimal": "low", "low": "low", "max": "max", "ultra": "max"}
EFFORTS |= dict.fromkeys(("medium", "high", "xhigh"), "high")
# The model was trained on these exact words.
ANY_JSON = (
    "\n\nYou are a helpful assistant designed to output JSON.\n"
    "## Response Format:\n\nReply with JSON object ONLY."
)
# This is the checkpoint's own encoder. It is never run: only its string constants are read.
ENCODER = "encoding/encoding_dsv4.py"


class DeepseekV4Format:
    """Stands in for a Jinja chat template."""

    # The tool and reasoning parsers are detected from this, as from a template's source.
    markers = f"{DSML} {END_THINK}"

    def __init__(self, folder: Path) -> None:
        texts = deepseek.encoder_literals(encoder := folder / ENCODER)
        # The first checkpoints have a text only for max. Later ones have one for each effort.
        only_max = {"max": texts.get("REASONING_EFFORT_MAX")}
        self._efforts: dict[Any, str | None] = texts.get("REASONING_EFFORT_PROMPTS") or only_max
        self._tool_instructions = texts.get("TOOLS_TEMPLATE", deepseek.PLAIN_TOOL_INSTRUCTIONS)
        if "TOOLS_TEMPLATE" not in texts:
            logger.warning("%s has no tool instructions, so kvferry's own are used", encoder)

    def render(self, conversation: Conversation, variables: JsonObject) -> str:
        messages, tools = conversation.messages, _offered_tools(conversation)
        thinking = bool(variables.get("thinking"))
        effort = self._effort_text(variables.get("reasoning_effort"), conversation, thinking)
        system = "\n\n".join(filter(None, (_text(m) for m in messages if _is_system(m))))
        # The parts are joined once, since adding to a long text may copy all of it.
        parts = [BEGIN, effort, system, self._tools(tools), _format_text(conversation.constraint)]
        turns = _turns([message for message in messages if not _is_system(message)])
        has_tools = bool(tools) or any(turn.tools for turn in turns)
        continued = conversation.continue_final_message
        new_turn = conversation.add_generation_prompt and not continued
        # Without tools, only the last answer keeps its reasoning.
        last_answer = len(turns) if new_turn else len(turns) - 1
        task = None
        for index, turn in enumerate(turns):
            is_open = continued and index == len(turns) - 1
            if turn.role != "assistant":
                speaker = LATEST_REMINDER if turn.role == "latest_reminder" else USER
                parts += speaker, _text(turn), self._tools(turn.tools)
                task = turn.task
                continue
            reasons = thinking and (has_tools or index == last_answer)
            parts.append(_opening(reasons, task))
            answer = _text(turn) + _calls(turn.tool_calls)
            if reasons and not task:
                parts += turn.reasoning or "", "" if is_open and not answer else END_THINK
            parts += answer, "" if is_open else END
            task = None
        if new_turn:
            parts.append(_opening(thinking, task))
        return "".join(parts)

    def _effort_text(self, effort: Any, conversation: Conversation, thinking: bool) -> str:
        if effort in (None, "none"):
            # The API's switch and the encoder's have different defaults.
            effort = "high" if conversation.thinking else "low"
        if not isinstance(effort, str) or effort not in EFFORTS:
            raise invalid("reasoning_effort", f"must be none or one of {', '.join(EFFORTS)}")
        text = self._efforts.get(EFFORTS[effort], "") if thinking else ""
        if text is None:
            raise invalid("reasoning_effort", f"the model's {ENCODER} has no text for {effort}")
        return text

    def _tools(self, tools: list[JsonObject]) -> str:
        if not tools:
            return ""
        described = [
            {
                "name": function["name"],
                "description": function.get("description") or "",
                "parameters": function.get("parameters") or {},
            }
            for function in (tool["function"] for tool in tools)
        ]
        return deepseek.tools_text(self._tool_instructions, list(map(_to_json, described)))


def _to_json(value: Any) -> str:
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()


def _text(message: Message) -> str:
    return message.text("\n\n")


def _is_system(message: Message) -> bool:
    """A developer's message that brings its own tools is a turn, as in the checkpoint's encoder."""
    return message.role == "system" or (message.role == "developer" and not message.tools)


def _offered_tools(conversation: Conversation) -> list[JsonObject]:
    """Return the tools that go after the system prompt."""
    if conversation.tool_choice == "none":
        return []
    declared = [tool for m in conversation.messages if m.role == "system" for tool in m.tools]
    named = conversation.named_tool
    return [t for t in conversation.tools + declared if named in (None, t["function"]["name"])]


def _format_text(constraint: Constraint | None) -> str:
    match constraint:
        case Constraint("json_object"):
            return ANY_JSON
        case Constraint("json", schema):
            return deepseek.JSON_OF_SCHEMA + _to_json(schema)
    return ""


def _opening(thinking: bool, task: str | None) -> str:
    """Return the tokens that hand the turn to the model."""
    usual = ASSISTANT + (THINK if thinking else END_THINK)
    if task is None:
        return usual
    if task not in TASKS:
        raise invalid("messages", f"a task must be one of {', '.join(TASKS)}")
    return (usual if task == "action" else "") + TASKS[task]


def _turns(messages: list[Message]) -> list[Message]:
    """Merge each run of user and tool messages into one turn, with results in call order."""
    turns: list[Message] = []
    for from_user, run in itertools.groupby(messages, lambda m: m.role in ("user", "tool")):
        if not from_user:
            turns += run
            continue
        rank = {call.id: index for index, call in enumerate(turns[-1].tool_calls if turns else ())}
        members = list(run)
        results = (message for message in members if message.role == "tool")
        ordered = iter(sorted(results, key=lambda result: rank.get(result.tool_call_id, 0)))
        parts = []
        for role, same in itertools.groupby(members, lambda message: message.role):
            if role == "user":
                parts.append("\n\n".join(filter(None, map(_text, same))))
            else:
                parts += (f"<tool_result>{_text(next(ordered))}</tool_result>" for _ in same)
        turns.append(Message("user", parts, task=members[-1].task))
    return turns


def _calls(calls: list[PastCall]) -> str:
    lines = []
    for call in calls:
        lines.append(f'<{DSML}invoke name="{call.name}">')
        lines += deepseek.parameter_elements(call, _to_json)
        lines.append(f"</{DSML}invoke>")
    return "\n".join([f"\n\n<{DSML}tool_calls>", *lines, f"</{DSML}tool_calls>"]) if calls else ""
