"""OpenAI's /v1/chat/completions."""

import secrets
from typing import Literal

from msgspec import field

from protocol.requests import LOWEST_LOGPROB, Count
from router.api.answer import Answer, Choice
from router.api.dialects.base import Dialect, Reply
from router.api.dialects.chat_messages import (
    ChatMessages,
    Function,
    Tool,
    read_messages,
    read_tools,
)
from router.api.dialects.choices import (
    Alternatives,
    ChoicesBody,
    ChoicesReply,
    alternatives,
    ranked_prompt_logprobs,
    token_text,
)
from router.api.request import InferenceRequest
from router.api.schema import Level, Strict, Thinking, Tools, parse_body
from router.errors import invalid
from router.text.conversation import Conversation, JsonObject
from router.text.events import CallArguments, CallStart, Reasoning, Text


class ReasoningOptions(Strict):
    """OpenRouter's spelling of reasoning_effort, thinking and include_reasoning."""

    effort: Level | None = None
    enabled: bool | None = None
    exclude: bool = False
    summary: str | None = None  # The reasoning is sent whole.


class AllowedTools(Strict):
    """The only tools that the model may call."""

    tools: list[Tool]
    mode: Literal["auto", "required"] = "auto"


class ToolChoice(Strict):
    """Names the function to call, or leaves the model only some. `type` says which field is set."""

    type: Literal["function", "allowed_tools"] = "function"
    function: Function | None = None
    allowed_tools: AllowedTools | None = None
    strict: bool | None = None  # Some clients send the tool's whole definition.


class ChatBody(ChoicesBody, kw_only=True):
    """The body of /v1/chat/completions."""

    messages: ChatMessages
    add_special_tokens: bool = False
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: JsonObject = {}
    reasoning_effort: Level | None = None
    thinking: Thinking | None = None
    reasoning: ReasoningOptions = field(default_factory=ReasoningOptions)
    verbosity: Level | None = None
    include_reasoning: bool = True
    tools: Tools = []
    tool_choice: Literal["none", "auto", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0


class ChatDialect(Dialect):
    """A request to /v1/chat/completions."""

    def __init__(self, raw: bytes) -> None:
        self._body = body = parse_body(raw, ChatBody)
        if body.top_logprobs and not body.logprobs:
            raise invalid("top_logprobs", "needs logprobs to be true")
        limit = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
        if getattr(body, limit) == 0:
            raise invalid(limit, "must be at least 1")
        self.request = InferenceRequest(
            body,
            _conversation(body),
            add_special_tokens=body.add_special_tokens,
            n=body.n,
            max_tokens=getattr(body, limit),
            max_tokens_field=limit,
            logprobs=body.top_logprobs if body.logprobs else None,
            prompt_logprobs=body.prompt_logprobs,
        )

    def reply(self, answer: Answer) -> Reply:
        return ChatReply(answer, self._body)


class ChatReply(ChoicesReply):
    """The reply of /v1/chat/completions, with reasoning, content and tool calls."""

    def __init__(self, answer: Answer, body: ChatBody) -> None:
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        super().__init__(answer, body, "chatcmpl", kind)
        self._body = body
        self._message_key = "delta" if body.stream else "message"
        self._shows_reasoning = body.include_reasoning and not body.reasoning.exclude
        self._calls = [0] * len(answer.choices)  # Each choice has begun this many calls.

    def _render(self, choice: Choice) -> JsonObject:
        events = choice.events
        # Nearly every step of a stream is one more piece of text, reasoning or arguments.
        event = events[0] if len(events) == 1 and not choice.is_first else None
        message: JsonObject
        if type(event) is Text:
            message = {"content": event.text}
        elif type(event) is Reasoning and self._shows_reasoning:
            message = {"reasoning_content": event.text}
        elif type(event) is CallArguments:
            message = {"tool_calls": [self._call(choice, None, [event.text])]}
        else:
            message = self._message(choice)
        in_calls = choice.finish_reason and choice.ended_in_calls
        return {
            "index": choice.index,
            self._message_key: message,
            "logprobs": _logprobs(choice) if self._body.logprobs else None,
            "finish_reason": "tool_calls" if in_calls else choice.finish_reason,
        }

    def _message(self, choice: Choice) -> JsonObject:
        content, reasoning = [], []
        calls: list[tuple[str | None, list[str]]] = []  # One with no name began in an earlier step.
        for event in choice.events:
            if type(event) is CallArguments:
                calls = calls or [(None, [])]
                calls[-1][1].append(event.text)
            elif type(event) is Reasoning:
                reasoning.append(event.text)
            elif type(event) is Text:
                content.append(event.text)
            elif type(event) is CallStart:
                calls.append((event.name, []))
        message: JsonObject = {"role": "assistant"} if choice.is_first else {}
        if reasoning and self._shows_reasoning:
            message["reasoning_content"] = "".join(reasoning)
        if calls:
            message["tool_calls"] = [self._call(choice, *call) for call in calls]
        if content or choice.is_first:
            message["content"] = "".join(content) or (None if calls else "")
        return message

    def _call(self, choice: Choice, name: str | None, arguments: list[str]) -> JsonObject:
        if name is None:
            call: JsonObject = {"function": {"arguments": "".join(arguments)}}
        else:
            self._calls[choice.index] += 1
            call = {"id": f"call_{secrets.token_hex(12)}", "type": "function"}
            call["function"] = {"name": name, "arguments": "".join(arguments)}
        if self._body.stream:
            call["index"] = self._calls[choice.index] - 1
        return call

    def _about_prompt(self) -> JsonObject:
        fields: JsonObject = {}
        choice, count = self._answer.choices[0], self._body.prompt_logprobs
        if self._body.return_token_ids:
            fields["prompt_token_ids"] = iter(choice.prompt.token_ids)
        if count is not None:
            fields["prompt_logprobs"] = ranked_prompt_logprobs(choice, count)
        return fields


def _conversation(body: ChatBody) -> Conversation:
    verbosity = {"verbosity": body.verbosity} if body.verbosity else {}
    conversation = Conversation(
        read_messages(body.messages),
        read_tools(body.tools),
        parallel_tool_calls=body.parallel_tool_calls,
        constraint=body.constraint(),
        reasoning_effort=body.reasoning_effort or body.reasoning.effort,
        thinking=body.thinking.enabled if body.thinking else body.reasoning.enabled,
        chat_template_kwargs=verbosity | body.chat_template_kwargs,
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
    )
    if isinstance(choice := body.tool_choice, str):
        conversation.tool_choice = choice
    elif choice.type == "allowed_tools" and (allowed := choice.allowed_tools):
        conversation.tool_choice = allowed.mode
        conversation.allow_only({tool.function.name for tool in allowed.tools})
    elif choice.type == "function" and choice.function:
        conversation.tool_choice, conversation.named_tool = "required", choice.function.name
    else:
        raise invalid(f"tool_choice.{choice.type}", "is required")
    return conversation


def _logprobs(choice: Choice) -> JsonObject:
    def spell(token_id: int, logprob: float) -> JsonObject:
        return {
            "token": token_text(choice, token_id),
            "logprob": max(logprob, LOWEST_LOGPROB),
            "bytes": list(choice.parsed.all_pieces[token_id]),
        }

    content = (
        spell(token_id, entry.logprob)
        | {"top_logprobs": [spell(*other) for other in alternatives(entry)]}
        for token_id, entry in zip(choice.token_ids, choice.logprobs(), strict=True)
    )
    return {"content": content, "refusal": None}
