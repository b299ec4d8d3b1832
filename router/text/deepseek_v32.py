"""DeepSeek-V3.2's chat format, for which its checkpoints ship no template.

- The model thinks only if the request or `--default-chat-template-kwargs` says so. It has no levels
  of effort. Answers before the last user's message lose their reasoning.
- The tool instructions come from `encoding/encoding_dsv32.py` in the model's folder, which is
  parsed and never run. Without them the router logs a warning, and uses shorter ones of its own.
- `tool_choice` of `none` leaves the tools out of the prompt, and a named tool leaves the others
  out.
- Unlike that encoder, the router puts results in the order of their calls, takes a `developer`
  message for a system message, and makes a later system message the user's text, where it stands.
"""

import itertools
import logging
from pathlib import Path

from router.text import deepseek
from router.text.conversation import Conversation, JsonObject, Message, PastCall
from router.text.deepseek import ASSISTANT, BEGIN, END, USER
from router.text.history import with_one_system_message
from router.text.reasoning import END_THINK, THINK
from router.text.tools.json_text import to_json
from router.text.tools.tags import DSML

logger = logging.getLogger(__name__)

ENCODER = "encoding/encoding_dsv32.py"
_PLAIN_INSTRUCTIONS = deepseek.PLAIN_TOOL_INSTRUCTIONS.replace("tool_calls", "function_calls")


class DeepseekV32Format:
    """Stands in for a Jinja chat template, and follows the checkpoint's encoder."""

    # The tool and reasoning parsers are detected from this, as from a template's source.
    markers = f"{DSML}function_calls {END_THINK}"

    def __init__(self, folder: Path) -> None:
        texts = deepseek.encoder_literals(encoder := folder / ENCODER)
        self._tool_instructions = texts.get("TOOLS_SYSTEM_TEMPLATE", _PLAIN_INSTRUCTIONS)
        if "TOOLS_SYSTEM_TEMPLATE" not in texts:
            logger.warning("%s has no tool instructions, so kvferry's own are used", encoder)

    def render(self, conversation: Conversation, variables: JsonObject) -> str:
        turns = _with_joined_results(with_one_system_message(conversation).messages)
        system = _text(turns.pop(0)) if turns and turns[0].role == "system" else ""
        parts = [BEGIN, system, self._tools(conversation)]
        if (constraint := conversation.constraint) and constraint.kind == "json":
            parts += deepseek.JSON_OF_SCHEMA, to_json(constraint.value)
        thinking = bool(variables.get("thinking"))
        continued = conversation.continue_final_message
        # Only the answers since the last question keep their reasoning.
        question = max((i for i, turn in enumerate(turns) if turn.role == "user"), default=-1)
        handover = ASSISTANT  # After results, the model goes on without a token for its role.
        for index, turn in enumerate(turns):
            if turn.role == "assistant":
                is_open = continued and index == len(turns) - 1
                answer = _text(turn) + _calls(turn.tool_calls)
                if thinking and index > question:
                    closer = "" if is_open and not answer else END_THINK
                    parts += handover, THINK, turn.reasoning or "", closer
                else:
                    parts += handover, END_THINK
                parts += answer, "" if is_open else END
            else:
                if index and turns[index - 1].role != "assistant":  # Its answer is empty.
                    parts += handover, END_THINK
                parts += USER if turn.role == "user" else "\n\n", _text(turn)
            handover = "\n\n" if turn.role == "tool" else ASSISTANT
        if conversation.add_generation_prompt and not continued:
            parts += handover, THINK if thinking else END_THINK
        return "".join(parts)

    def _tools(self, conversation: Conversation) -> str:
        schemas = [to_json(function) for function in conversation.callable_functions()]
        return deepseek.tools_text(self._tool_instructions, schemas) if schemas else ""


def _text(message: Message) -> str:
    return message.text("\n\n")


def _with_joined_results(messages: list[Message]) -> list[Message]:
    """Make one turn of each run of results. They show no ids, so they go in the calls' order."""
    turns: list[Message] = []
    for is_result, run in itertools.groupby(messages, lambda message: message.role == "tool"):
        if not is_result:
            turns += run
            continue
        rank = {call.id: index for index, call in enumerate(turns[-1].tool_calls if turns else ())}
        results = sorted(run, key=lambda result: rank.get(result.tool_call_id, len(rank)))
        lines = (f"<result>{_text(result)}</result>\n" for result in results)
        turns.append(Message("tool", f"<function_results>\n{''.join(lines)}</function_results>"))
    return turns


def _calls(calls: list[PastCall]) -> str:
    invokes = []
    for call in calls:
        parameters = "\n".join(deepseek.parameter_elements(call, to_json))
        invokes.append(f'<{DSML}invoke name="{call.name}">\n{parameters}\n</{DSML}invoke>\n')
    return f"\n\n<{DSML}function_calls>\n{''.join(invokes)}</{DSML}function_calls>" if calls else ""
