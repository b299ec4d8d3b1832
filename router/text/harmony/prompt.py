"""Writes a conversation in Harmony.

gpt-oss's own template cannot show an agent's history: it drops all calls of a turn but the first,
and later system messages, and refuses a turn that has reasoning, text and a call.
"""

import contextlib
import itertools
from collections.abc import Iterator
from datetime import date
from pathlib import Path

import msgspec

from router.errors import invalid
from router.text.conversation import Constraint, Conversation, JsonObject, Message, PastCall
from router.text.harmony import (
    ANALYSIS,
    ASSISTANT,
    BEFORE_ARGUMENTS,
    BEFORE_NAME,
    CALL,
    COMMENTARY,
    END,
    FINAL,
    FUNCTIONS,
    MESSAGE,
    START,
)
from router.text.harmony.typescript import compact_json, declare_functions
from router.text.history import INSTRUCTING, with_single_calls

# The model knows three efforts, and always reasons.
EFFORTS = {"none": "low", "minimal": "low", "low": "low", "medium": "medium"}
EFFORTS |= dict.fromkeys(("high", "xhigh", "max"), "high")
# The model was trained on these exact words.
IDENTITY = "You are ChatGPT, a large language model trained by OpenAI."
CHANNELS = (
    "# Valid channels: analysis, commentary, final. Channel must be included for every message."
)
WHERE_CALLS_GO = "\nCalls to these tools must go to the commentary channel: 'functions'."
INSTRUCTIONS = "# Instructions\n\n"


class HarmonyFormat:
    """Stands in for gpt-oss's Jinja chat template."""

    markers = ANALYSIS  # The parser is detected from this, as from a template's source.

    def __init__(self, folder: Path) -> None:
        """It needs none of the checkpoint's files."""

    def render(self, conversation: Conversation, variables: JsonObject) -> str:
        messages, functions = conversation.messages, conversation.callable_functions()
        leading = list(itertools.takewhile(lambda m: m.role in INSTRUCTING, messages))
        instructions = "\n\n".join(filter(None, map(_text, leading)))
        sections = [
            instructions and INSTRUCTIONS + instructions,
            declare_functions(functions) if functions else "",
            _response_format(conversation.constraint),
        ]
        parts = [_message("system", _system_text(variables, bool(functions)))]
        if developer := "\n\n".join(filter(None, sections)):
            parts.append(_message("developer", developer))
        turns = with_single_calls(messages[len(leading) :])
        continued = conversation.continue_final_message and bool(turns)
        if continued and turns[-1].tool_calls:
            raise invalid("continue_final_message", "cannot continue a message that has calls")
        parts += _history(turns, continued)
        if continued:
            parts[-1] = parts[-1].removesuffix(END)
        elif conversation.add_generation_prompt:
            parts.append(ASSISTANT)
        return "".join(parts)


def _message(header: str, body: str) -> str:
    return f"{START}{header}{MESSAGE}{body}{END}"


def _text(message: Message) -> str:
    return message.text("\n")


def _system_text(variables: JsonObject, has_functions: bool) -> str:
    usual = "low" if variables.get("thinking") is False else "medium"
    effort = variables.get("reasoning_effort") or usual
    if not isinstance(effort, str) or effort not in EFFORTS:
        raise invalid("reasoning_effort", f"must be one of {', '.join(EFFORTS)}")
    return (
        f"{IDENTITY}\nKnowledge cutoff: 2024-06\n"
        f"Current date: {date.today()}\n\nReasoning: {EFFORTS[effort]}\n\n"
        f"{CHANNELS}{WHERE_CALLS_GO if has_functions else ''}"
    )


def _response_format(constraint: Constraint | None) -> str:
    if constraint is None or constraint.kind not in ("json", "json_object"):
        return ""
    schema = constraint.value if constraint.kind == "json" else {"type": "object"}
    return f"# Response Formats\n\n## response\n\n{compact_json(schema)}"


def _history(turns: list[Message], continued: bool) -> Iterator[str]:
    """Each turn has one call at most. Reasoning is dropped once a final answer has followed it."""
    finished = turns[:-1] if continued else turns
    answers = (i for i, m in enumerate(finished) if m.role == "assistant" and not m.tool_calls)
    last_answer = max(answers, default=-1)
    names: dict[str | None, str] = {}  # These are the tools that were called, by the calls' ids.
    latest = "unknown"
    for index, turn in enumerate(turns):
        text = _text(turn)
        if turn.role == "user":
            yield _message("user", text)
        elif turn.role == "tool":
            name = names.get(turn.tool_call_id) or turn.name or latest
            yield _message(f"{FUNCTIONS}{name} to=assistant{COMMENTARY}", text)
        elif turn.role != "assistant":
            yield _message("developer", INSTRUCTIONS + text)
        else:
            if reasons := bool(turn.reasoning) and index > last_answer:
                yield _message(f"assistant{ANALYSIS}", turn.reasoning or "")
            if text or not (turn.tool_calls or reasons):
                yield _message(f"assistant{COMMENTARY if turn.tool_calls else FINAL}", text)
            for call in turn.tool_calls:
                names[call.id] = latest = call.name
                header = f"{ASSISTANT}{BEFORE_NAME}{call.name}{BEFORE_ARGUMENTS}"
                yield f"{header}{_arguments(call)}{CALL}"


def _arguments(call: PastCall) -> str:
    """The model writes JSON without spaces. Spelling it alike lets the cache hold its last turn."""
    if not isinstance(call.arguments, str):
        return compact_json(call.arguments or {})
    with contextlib.suppress(ValueError, RecursionError):
        return msgspec.json.format(call.arguments or "{}", indent=-1)
    return call.arguments
