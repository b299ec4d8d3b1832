"""What the chat formats of DeepSeek-V3.2 and V4 have in common."""

import ast
import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from engine.model_files import is_present, read_text
from protocol.errors import ConfigError
from router.text.conversation import JsonObject, PastCall
from router.text.reasoning import END_THINK, THINK
from router.text.tools.tags import DSML

# ruff: noqa: RUF001
BEGIN, END = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
USER, ASSISTANT = "<｜User｜>", "<｜Assistant｜>"
# The models were trained on these exact words.
JSON_OF_SCHEMA = (
    "\n\n## Response Format:\n\nYou MUST strictly adhere to the following schema to reply:\n"
)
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


def tools_text(instructions: str, schemas: list[str]) -> str:
    """Fill in an encoder's instructions, as a further part of the system prompt."""
    return "\n\n" + instructions.format(
        tool_schemas="\n".join(schemas),
        dsml_token=DSML,
        thinking_start_token=THINK,
        thinking_end_token=END_THINK,
    )


def parameter_elements(call: PastCall, to_json: Callable[[Any], str]) -> Iterator[str]:
    for name, value in call.parsed_arguments().items():
        flag, text = ("true", value) if isinstance(value, str) else ("false", to_json(value))
        yield f'<{DSML}parameter name="{name}" string="{flag}">{text}</{DSML}parameter>'


def encoder_literals(path: Path) -> JsonObject:
    """Return the constants of a checkpoint's own encoder, which is parsed and never run."""
    try:
        statements = ast.parse(read_text(path)).body if is_present(path) else []
    except (SyntaxError, ValueError) as error:
        raise ConfigError(f"{path} is not Python: {error}") from error
    constants = {}
    for statement in statements:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value) if (
                value
            ):
                with contextlib.suppress(ValueError):  # The value is not a literal.
                    constants[name] = ast.literal_eval(value)
    return constants
