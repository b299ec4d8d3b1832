"""Keeps a conversation's text from spelling the tokens by which a template frames it.

A file that holds `<|im_end|>` would otherwise end the turn that shows it, and could begin another.

- System and user messages may not spell control tokens: special ones, and other added tokens that
  hold `<|` or DeepSeek's wide bar.
- Earlier answers may spell only the control tokens that mark the model's reasoning and calls.
- Tools, their arguments and their results may spell neither control tokens nor the template's tags
  such as `<think>` and `</tool_response>`.

Markup that has no token of its own, such as V4's `</tool_result>`, reaches the model as it is.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from router.text.conversation import Conversation, Message, PastCall
from router.text.tokenizer import BREAK, Tokenizer

# DeepSeek's and Qwen's tokenizers do not mark all such tokens as special.
_CONTROL = re.compile("<\\||\uff5c")
_TAG = re.compile(r"</?\w+>")
# A tokenizer would split a token's text after its first punctuation anyway.
_HEAD = re.compile(r"\W+|.", re.S)


class PlainText:
    """Puts a BREAK into each such token, so that it is encoded as the characters that spell it."""

    def __init__(self, tokenizer: Tokenizer, template: str, markers: Iterable[str]) -> None:
        """The model writes `markers` itself, so its earlier answers may hold those."""
        added = tokenizer.added_tokens
        control = {t.content for t in added if t.special or _CONTROL.search(t.content)}
        # Prompts ask for tags such as <think> by name, so only tools' texts may not spell those.
        tags = {t.content for t in added if _TAG.fullmatch(t.content) and t.content in template}
        self._in_prompts = _patterns(control)
        self._in_answers = _patterns(control.difference(markers))
        self._in_tools = _patterns(control | tags)

    def protect(self, conversation: Conversation) -> Conversation:
        constraint = conversation.constraint
        if constraint:  # DeepSeek's format prints the schema.
            constraint = replace(constraint, value=_broken(constraint.value, self._in_tools))
        return replace(
            conversation,
            messages=[self._message(message) for message in conversation.messages],
            tools=_broken(conversation.tools, self._in_tools),
            constraint=constraint,
            # A template may print any of its variables.
            reasoning_effort=_broken(conversation.reasoning_effort, self._in_prompts),
            chat_template_kwargs=_broken(conversation.chat_template_kwargs, self._in_prompts),
        )

    def _message(self, message: Message) -> Message:
        by_role = {"assistant": self._in_answers, "tool": self._in_tools}
        tokens = by_role.get(message.role, self._in_prompts)
        texts = ("content", "name", "reasoning", "tool_call_id", "task")
        return replace(
            message,
            **{name: _broken(getattr(message, name), tokens) for name in texts},
            tool_calls=[self._call(call) for call in message.tool_calls],
            tools=_broken(message.tools, self._in_tools),
        )

    def _call(self, call: PastCall) -> PastCall:
        arguments = call.arguments
        if isinstance(arguments, str) and ("\\u" in arguments or "\\/" in arguments):
            parsed = call.parsed_arguments()  # JSON's escapes may hide a token.
            if _broken(parsed, self._in_tools) != parsed:
                arguments = parsed
        return PastCall(*_broken([call.name, arguments, call.id], self._in_tools))


def _patterns(tokens: set[str]) -> list[re.Pattern[str]]:
    """Match the head of each token, where the rest of it follows.

    Each first character has a pattern of its own, since `re` finds one sooner than any of a set.
    """
    tails = defaultdict(list)
    for token in tokens:
        if found := _HEAD.match(token[:-1]):
            tails[found[0]].append(re.escape(token[found.end() :]))
    options = defaultdict(list)
    for head in sorted(tails):
        options[head[0]].append(f"{re.escape(head)}(?={'|'.join(tails[head])})")
    return [re.compile("|".join(alike)) for alike in options.values()]


def _broken(value: Any, tokens: list[re.Pattern[str]]) -> Any:
    if isinstance(value, str):
        for pattern in tokens:
            value = pattern.sub(lambda head: head[0] + BREAK, value)
        return value
    if isinstance(value, list):
        return [_broken(item, tokens) for item in value]
    if isinstance(value, dict):
        return {_broken(key, tokens): _broken(item, tokens) for key, item in value.items()}
    return value
