"""How each family of models writes a tool call."""

from typing import Protocol

from router.text.tools import rules
from router.text.tools.json_calls import ARGS, CALL_ID, JsonCalls
from router.text.tools.scanner import END, Markers, Parse, Scanner
from router.text.tools.tags import DSML, DsmlSyntax, QwenSyntax
from router.text.tools.writer import CallWriter
from router.text.tools.xml_calls import XmlCalls

TOOL_CALL, END_TOOL_CALL = "<tool_call>", "</tool_call>"
PYTHON_TAG = "<|python_tag|>"
TOOL_CALLS = "[TOOL_CALLS]"


class CallReader(Protocol):
    """Reads one format's calls."""

    def read(self, scanner: Scanner, calls: CallWriter) -> Parse[bool]:
        """Take the opener that comes next and what belongs to it. Return whether it was a call."""


class ToolFormat:
    """Where a format's calls may begin, how they are read, and how a grammar spells them."""

    def __init__(
        self,
        reader: CallReader,
        layout: rules.Layout,
        openers: tuple[str, ...],
        *,
        at_start: tuple[str, ...] = (),
        after_call: tuple[str, ...] = (),
        tokens: tuple[str, ...] = (),
    ) -> None:
        """`openers` begin a call anywhere. The others do so only at the place that they name."""
        self.reader = reader
        self.layout = layout
        self.in_prose = Markers(*openers, END)
        self.at_start = Markers(*openers, *at_start, END)
        self.after_call = Markers(*openers, *after_call, END)
        self.tokens = tokens  # A tokenizer may have these as special tokens, which must be kept.


def _mistral(layout: rules.Layout) -> ToolFormat:
    return ToolFormat(
        JsonCalls(TOOL_CALLS),
        layout,
        (TOOL_CALLS,),
        at_start=("[",),
        after_call=("{",),
        tokens=(TOOL_CALLS, ARGS, CALL_ID),
    )


_HERMES_CALLS = JsonCalls(TOOL_CALL, END_TOOL_CALL)
_DSML_SYNTAX, _QWEN_SYNTAX = DsmlSyntax(), QwenSyntax()
TOOL_FORMATS = {
    "hermes": ToolFormat(
        _HERMES_CALLS,
        rules.HERMES,
        (TOOL_CALL,),
        after_call=("{",),
        tokens=(TOOL_CALL, END_TOOL_CALL),
    ),
    "llama3_json": ToolFormat(
        JsonCalls(PYTHON_TAG),
        rules.LLAMA,
        (PYTHON_TAG,),
        at_start=("{",),
        after_call=("{",),
        tokens=(PYTHON_TAG,),
    ),
    "mistral": _mistral(rules.MISTRAL_LIST),
    "deepseek_v4": ToolFormat(
        XmlCalls(_DSML_SYNTAX),
        rules.DEEPSEEK,
        _DSML_SYNTAX.openers,
        after_call=("<invoke",),
        tokens=(DSML,),
    ),
    "qwen3_coder": ToolFormat(
        XmlCalls(_QWEN_SYNTAX, _HERMES_CALLS),
        rules.QWEN_CODER,
        (TOOL_CALL, "<function="),
        tokens=(TOOL_CALL, END_TOOL_CALL),
    ),
}
# A grammar makes a model of no known format write this, when tool_choice demands a call.
JSON_LIST = _mistral(rules.JSON_LIST)
_MISTRAL_WITH_ARGS = _mistral(rules.MISTRAL_ARGS)


def is_mistral(template: str) -> bool:
    return TOOL_CALLS in template or "[AVAILABLE_TOOLS]" in template


def choose_tool_format(name: str, template: str) -> ToolFormat | None:
    if name == "auto":
        signs = {
            "deepseek_v4": DSML in template,
            "qwen3_coder": TOOL_CALL in template and "<function=" in template,
            "hermes": TOOL_CALL in template,
            "mistral": is_mistral(template),
            "llama3_json": "ipython" in template,
        }
        name = next((candidate for candidate, found in signs.items() if found), name)
    return _MISTRAL_WITH_ARGS if name == "mistral" and ARGS in template else TOOL_FORMATS.get(name)
