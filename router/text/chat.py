"""Writes a conversation as a model's prompt, and says how its answer is to be read."""

from router.config import RouterConfig
from router.errors import invalid
from router.text import grammar
from router.text.conversation import Constraint, Conversation, JsonObject
from router.text.output import OutputFormat
from router.text.parsers import END_THINK, THINK
from router.text.template import ChatTemplate
from router.text.tokenizer import Tokenizer
from router.text.tool_formats import FORCED_FORMAT, TOOL_FORMATS, detect_tool_format


class ChatFormat:
    """One model's way of chatting. It is safe to call from several threads."""

    def __init__(self, config: RouterConfig, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._template = ChatTemplate(config.folder, config.chat_template)
        source = self._template.source
        self._tool_format = TOOL_FORMATS.get(config.tool_call_parser) or detect_tool_format(source)
        parser = config.reasoning_parser
        self._has_reasoning = parser == "think" or (parser == "auto" and END_THINK in source)

    def render(self, conversation: Conversation) -> str:
        return self._template.render(conversation)

    def output_format(self, conversation: Conversation, prompt: str) -> OutputFormat:
        """This can take seconds if the conversation needs a grammar."""
        ending = prompt.rstrip()
        output = OutputFormat(self._has_reasoning and not ending.endswith(END_THINK))
        output.inside_reasoning = output.reasoning and ending.endswith(THINK)
        output.tools = _callable_tools(conversation)
        output.parallel_tool_calls = conversation.parallel_tool_calls
        start = None
        if output.reasoning:
            start = grammar.reasoning_rules(self._tokenizer, output.inside_reasoning)
        if conversation.tool_choice == "required":
            several = conversation.parallel_tool_calls and not conversation.named_tool
            answer = grammar.calls_answer(output.tools, several)
            output.grammar = grammar.build_grammar(answer, "tools", start)
            output.tool_format, output.grammar_field = FORCED_FORMAT, "tools"
        elif constraint := conversation.constraint:
            answer = grammar.text_answer(constraint)
            output.grammar = grammar.build_grammar(answer, constraint.field, start)
            output.grammar_field = constraint.field
        elif output.tools:
            if self._tool_format is None:
                problem = "this model's tool format is unknown; pass --tool-call-parser"
                raise invalid("tools", problem)
            output.tool_format = self._tool_format
        return output


def completion_format(constraint: Constraint | None) -> OutputFormat:
    """A completion's text is not parsed, but may have a grammar."""
    if constraint is None:
        return OutputFormat()
    lark = grammar.build_grammar(grammar.text_answer(constraint), constraint.field)
    return OutputFormat(grammar=lark, grammar_field=constraint.field)


def _callable_tools(conversation: Conversation) -> dict[str, JsonObject]:
    functions = (tool["function"] for tool in conversation.tools)
    tools = {
        function["name"]: function.get("parameters") or {}
        for function in functions
        if conversation.named_tool in (None, function["name"])
    }
    if not tools and conversation.tool_choice == "required":
        raise invalid("tool_choice", "asks for a tool that is not in tools")
    return {} if conversation.tool_choice == "none" else tools
