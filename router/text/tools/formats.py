"""How each family of models writes a tool call.

- `deepseek_v32`: DSML `invoke` and `parameter` elements, inside `function_calls`. `auto` picks it
  if the template holds the DSML token and `function_calls`, or the model is V3.2 and has no
  template.
- `deepseek_v4`: The same, inside `tool_calls`. `auto` picks it if the template holds the DSML
  token, or the model is V4 and has no template.
- `deepseek_v3` (V3, R1): `function`, the token `tool▁sep`, the name and fenced JSON, between tokens
  for a call. `auto` picks it if the template holds `tool▁sep` and a fence, if the tokenizer has
  that token.
- `deepseek_v31`: The name, `tool▁sep` and JSON, between the same tokens. `auto` picks it if the
  template holds `tool▁sep`, likewise.
- `kimi_k2`:
  `<|tool_call_begin|>functions.NAME:0<|tool_call_argument_begin|>{...}<|tool_call_end|>`. `auto`
  picks it if the template holds `<|tool_call_begin|>`.
- `glm47` (GLM-5.x):
  `<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>`. `auto` picks it
  if the template holds `<tool_call>` and `<arg_key>`.
- `qwen3_coder`:
  `<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>`. `auto` picks
  it if the template holds `<tool_call>` and `<function=`.
- `hermes` (Hermes, Qwen): `<tool_call>{"name": ..., "arguments": ...}</tool_call>`. `auto` picks it
  if the template holds `<tool_call>`.
- `mistral`: `[TOOL_CALLS][{"name": ..., "arguments": ...}]`, or `[TOOL_CALLS]NAME[ARGS]{...}`.
  `auto` picks it if the template holds `[TOOL_CALLS]` or `[AVAILABLE_TOOLS]`.
- `llama3_json`: `{"name": ..., "parameters": ...}` at the start of its answer, or after
  `<|python_tag|>`. `auto` picks it if the template holds `ipython`.

DSML, `glm47` and `qwen3_coder` write arguments as elements. There a value takes its type from the
tool's schema: `3` is a string for a parameter of type `string`, and a number for an `integer`.
DSML's `string` attribute decides only where the schema allows both. A value that fits none of its
types is passed on as it is.

The templates of DeepSeek-V3, R1 and V3.1 do not show tools. If a template for these formats shows
none, the router adds them to the system prompt, under the headings of V3.1's model card and with
instructions of its own.

Kimi-K2.5's own code describes tools in TypeScript. That code is not run, so its template shows them
as JSON.

In elements, the grammar puts parameters in the schema's order, and does not enforce `format` on a
parameter that is a string. With `parallel_tool_calls` false, only the first call is kept.
"""

from collections.abc import Container
from typing import Protocol

from router.text.tools import rules
from router.text.tools.json_calls import ARGS, CALL_ID, JsonCalls
from router.text.tools.scanner import END, Markers, Parse, Scanner
from router.text.tools.tags import DSML, DsmlSyntax, GlmSyntax, QwenSyntax
from router.text.tools.token_calls import DEEPSEEK_TOKENS, KIMI_TOKENS, CallTokens, TokenCalls
from router.text.tools.writer import CallWriter
from router.text.tools.xml_calls import XmlCalls

TOOL_CALL, END_TOOL_CALL = "<tool_call>", "</tool_call>"
PYTHON_TAG = "<|python_tag|>"
TOOL_CALLS = "[TOOL_CALLS]"
_GLM_TAGS = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"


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


def _dsml(layout: rules.Layout) -> ToolFormat:
    syntax = DsmlSyntax()
    return ToolFormat(
        XmlCalls(syntax), layout, syntax.openers, after_call=("<invoke",), tokens=(DSML,)
    )


def _framed(tokens: CallTokens, layout: rules.Layout) -> ToolFormat:
    reader = TokenCalls(tokens, named_by_id=layout.numbered)
    return ToolFormat(reader, layout, reader.openers, tokens=tokens)


_HERMES_CALLS = JsonCalls(TOOL_CALL, END_TOOL_CALL)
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
    "deepseek_v3": _framed(DEEPSEEK_TOKENS, rules.DEEPSEEK_V3),
    "deepseek_v31": _framed(DEEPSEEK_TOKENS, rules.DEEPSEEK_V31),
    "deepseek_v32": _dsml(rules.DEEPSEEK_V32),
    "deepseek_v4": _dsml(rules.DEEPSEEK),
    "kimi_k2": _framed(KIMI_TOKENS, rules.KIMI),
    "glm47": ToolFormat(
        XmlCalls(GlmSyntax(), _HERMES_CALLS),
        rules.GLM,
        (TOOL_CALL,),
        tokens=(TOOL_CALL, END_TOOL_CALL, *_GLM_TAGS),
    ),
    "qwen3_coder": ToolFormat(
        XmlCalls(QwenSyntax(), _HERMES_CALLS),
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


def choose_tool_format(
    name: str, template: str, added_tokens: Container[str] = ()
) -> ToolFormat | None:
    if name == "auto":
        # R1's distilled models have its template, but not its tokens for calls.
        is_deepseek = all(DEEPSEEK_TOKENS.separator in place for place in (template, added_tokens))
        signs = {
            "deepseek_v32": DSML in template and "function_calls" in template,
            "deepseek_v4": DSML in template,
            "deepseek_v3": is_deepseek and "```" in template,
            "deepseek_v31": is_deepseek,
            "kimi_k2": KIMI_TOKENS.begin_call in template,
            "glm47": TOOL_CALL in template and "<arg_key>" in template,
            "qwen3_coder": TOOL_CALL in template and "<function=" in template,
            "hermes": TOOL_CALL in template,
            "mistral": is_mistral(template),
            "llama3_json": "ipython" in template,
        }
        name = next((candidate for candidate, found in signs.items() if found), name)
    return _MISTRAL_WITH_ARGS if name == "mistral" and ARGS in template else TOOL_FORMATS.get(name)
