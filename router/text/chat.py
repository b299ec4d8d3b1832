"""Writes a conversation as a model's prompt, and says how its answer is to be read."""

from msgspec.structs import replace

from protocol.errors import ConfigError
from router.config import RouterConfig
from router.errors import invalid
from router.text import grammar, harmony
from router.text.conversation import Constraint, Conversation, JsonObject
from router.text.harmony.grammar import CALL_LAYOUT, answer_rule
from router.text.lark import Rules
from router.text.output import OutputFormat
from router.text.plain_text import PlainText
from router.text.reasoning import END_THINK, THINK
from router.text.template import ChatTemplate
from router.text.tokenizer import BREAK, Tokenizer
from router.text.tool_prompt import with_tools_described
from router.text.tools.formats import JSON_LIST, choose_tool_format
from router.text.tools.rules import ANY_ARGUMENTS, DEEPSEEK_V3, DEEPSEEK_V31, calls_rule


class ChatFormat:
    """One model's way of chatting. It is safe to call from several threads."""

    def __init__(self, config: RouterConfig, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._template = ChatTemplate(
            config.folder,
            config.chat_template,
            config.default_chat_template_kwargs,
            config.tokenizer,
        )
        source = self._template.source
        added = {token.content for token in tokenizer.added_tokens}
        self._is_harmony = harmony.is_harmony(source) and added.issuperset(harmony.TOKENS)
        if self._is_harmony and {config.tool_call_parser, config.reasoning_parser} != {"auto"}:
            raise ConfigError(
                "this model writes its calls and reasoning in Harmony, so leave "
                "--tool-call-parser and --reasoning-parser at auto"
            )
        self._tool_format = choose_tool_format(config.tool_call_parser, source, added)
        layout = self._tool_format.layout if self._tool_format else None
        # DeepSeek's templates leave it to their caller to describe the tools.
        untold = layout in (DEEPSEEK_V3, DEEPSEEK_V31) and not self._template.shows_tools()
        self._layout_to_describe = layout if untold else None
        parser = config.reasoning_parser
        self._has_reasoning = parser == "think" or (parser == "auto" and END_THINK in source)
        markers = OutputFormat(self._has_reasoning, tool_format=self._tool_format).markers
        self._plain_text = PlainText(tokenizer, source, markers)

    def render(self, conversation: Conversation) -> str:
        """Return the text to encode, which may hold BREAKs."""
        conversation = self._plain_text.protect(conversation)
        if self._layout_to_describe:
            conversation = with_tools_described(conversation, self._layout_to_describe)
        return self._template.render(conversation)

    def output_format(
        self, conversation: Conversation, prompt: str, tenant_salt: str = ""
    ) -> OutputFormat:
        """This can take seconds if the conversation needs a grammar."""
        output = OutputFormat(parallel_tool_calls=conversation.parallel_tool_calls)
        if self._is_harmony:
            output.is_harmony, output.open_header = True, harmony.open_header(prompt)
            output.tools = _callable_tools(conversation)
            if conversation.needs_grammar:
                self._constrain(output, conversation, tenant_salt, may_reason=True)
            return output
        if self._has_reasoning:
            output.inside_reasoning = self._ends_in_reasoning(conversation, prompt)
            has_begun = conversation.continue_final_message and conversation.messages[-1].text("")
            output.reasoning = output.inside_reasoning or not has_begun
        output.tools = _callable_tools(conversation)
        if conversation.tool_choice == "required":
            output.tool_format = self._tool_format or JSON_LIST
        elif output.tools:
            output.tool_format = self._tool_format
            if self._tool_format is None and not conversation.constraint:
                problem = "this model's tool format is unknown; pass --tool-call-parser"
                raise invalid("tools", problem)
        if conversation.needs_grammar:
            may_reason = output.reasoning and not prompt.rstrip().endswith(END_THINK)
            self._constrain(output, conversation, tenant_salt, may_reason)
        return output

    def _ends_in_reasoning(self, conversation: Conversation, prompt: str) -> bool:
        """Whether the last turn has an open tag. One that a message mentions does not count."""
        _, opened, thought = prompt.rpartition(THINK)
        if not opened or END_THINK in thought:
            return False
        if conversation.continue_final_message:
            final = conversation.messages[-1]
            written = final.text("") or final.reasoning or ""
            words = written.lstrip().removeprefix(THINK).split()
            return thought.replace(BREAK, "").split() == words
        if not thought.strip():
            return True
        before_turn = self.render(replace(conversation, add_generation_prompt=False))
        return len(prompt) - len(thought) > len(before_turn)

    def _constrain(
        self, output: OutputFormat, conversation: Conversation, tenant_salt: str, may_reason: bool
    ) -> None:
        ids = {marker: self._tokenizer.token_id(marker) for marker in output.markers}
        rules = Rules({marker: i for marker, i in ids.items() if i is not None})
        field, tools, text, calls = "tools", output.tools, "", ""
        if conversation.constraint and conversation.tool_choice != "required":
            # Calls stay possible, and their arguments are as free as they are without a constraint.
            field, tools = conversation.constraint.field, dict.fromkeys(tools, ANY_ARGUMENTS)
            text = grammar.text_rule(rules, conversation.constraint)
        try:
            if output.is_harmony and tools:
                calls = calls_rule(rules, CALL_LAYOUT, tools, several=False)
            elif output.tool_format:
                several = conversation.parallel_tool_calls and not conversation.named_tool
                calls = calls_rule(rules, output.tool_format.layout, tools, several)
        except (ValueError, TypeError) as error:
            raise invalid("tools", f"the schema cannot be enforced: {error}") from None
        if output.is_harmony:
            start = answer_rule(rules, text, calls, output.open_header)
        else:
            thought = grammar.reasoning_rule(rules, output.inside_reasoning) if may_reason else ""
            start = f"{thought} {rules.one_of(filter(None, (text, calls)))}"
        output.grammar = grammar.build_grammar(rules.source(start), field, tenant_salt)
        output.grammar_field = field


def completion_format(constraint: Constraint | None, tenant_salt: str = "") -> OutputFormat:
    """A completion's text is not parsed, but may have a grammar."""
    if constraint is None:
        return OutputFormat()
    rules = Rules({})
    source = rules.source(grammar.text_rule(rules, constraint))
    lark = grammar.build_grammar(source, constraint.field, tenant_salt)
    return OutputFormat(grammar=lark, grammar_field=constraint.field)


def _callable_tools(conversation: Conversation) -> dict[str, JsonObject]:
    functions = conversation.callable_functions()
    tools = {function["name"]: function.get("parameters") or {} for function in functions}
    if not tools and conversation.tool_choice == "required":
        raise invalid("tool_choice", "asks for a tool that is not in tools")
    return tools
