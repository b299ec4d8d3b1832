"""The three dialects of a conversation behind one interface, each through its official client."""

import json
from dataclasses import dataclass, field

from tests.router.simulated import MODEL

SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}


def hermes(name, arguments):
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>"


def server_events(response):
    """The data of a stream's events, each of which must be named after its type."""
    events = []
    for block in response.text.removesuffix("\n\n").split("\n\n"):
        name, data = block.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


@dataclass
class Turn:
    """What a reply says, in any dialect."""

    reasoning: str
    text: str
    calls: list
    ending: str  # stop, tool_calls or length
    reasoning_tokens: int
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int = field(compare=False)
    call_ids: list = field(compare=False)
    replay: list = field(compare=False)  # The client adds these to its conversation.


class Dialect:
    """`tools` maps names to schemas. `on_event` is called for each event of a stream."""

    def __init__(self, client, tools=None, model=MODEL):
        self.client, self.model = client, model
        self.tools = [self.tool(*tool) for tool in (tools or {}).items()]

    def ask(self, history, stream=False, on_event=lambda event: None, **options):
        options = {"model": self.model, self.history_field: history, **self.defaults} | options
        options |= {"tools": self.tools} if self.tools else {}
        if not stream:
            return self.read(self.create(**options))
        with self.stream(**options) as events:
            for event in events:
                on_event(event)
                self.last_event = event
            return self.read(self.final(events))


class Chat(Dialect):
    path, history_field, limit_field = "/v1/chat/completions", "messages", "max_tokens"
    defaults = {"stream_options": {"include_usage": True}}  # noqa: RUF012

    def tool(self, name, schema):
        return {"type": "function", "function": {"name": name, "parameters": schema}}

    def create(self, **options):
        return self.client.chat.completions.create(**options)

    def stream(self, **options):
        return self.client.chat.completions.stream(**options)

    def final(self, events):
        return events.current_completion_snapshot

    def results(self, outputs):
        return [{"role": "tool", "tool_call_id": id, "content": text} for id, text in outputs]

    def read(self, reply):
        message, usage = reply.choices[0].message, reply.usage
        calls = message.tool_calls or []
        return Turn(
            getattr(message, "reasoning_content", ""),
            message.content or "",
            [(call.function.name, json.loads(call.function.arguments)) for call in calls],
            reply.choices[0].finish_reason,
            usage.completion_tokens_details.reasoning_tokens,
            usage.prompt_tokens,
            usage.completion_tokens,
            usage.prompt_tokens_details.cached_tokens,
            [call.id for call in calls],
            [message.model_dump()],
        )


class Responses(Dialect):
    path, history_field, limit_field = "/v1/responses", "input", "max_output_tokens"
    defaults = {}  # noqa: RUF012

    def tool(self, name, schema):
        return {"type": "function", "name": name, "parameters": schema}

    def create(self, **options):
        return self.client.responses.create(**options)

    def stream(self, **options):
        return self.client.responses.stream(**options)

    def final(self, events):
        return self.last_event.response

    def results(self, outputs):
        return [{"type": "function_call_output", "call_id": i, "output": t} for i, t in outputs]

    def read(self, reply):
        thoughts = [item.content[0].text for item in reply.output if item.type == "reasoning"]
        calls = [item for item in reply.output if item.type == "function_call"]
        ending = {"completed": "tool_calls" if calls else "stop", "incomplete": "length"}
        return Turn(
            "".join(thoughts),
            reply.output_text,
            [(call.name, json.loads(call.arguments)) for call in calls],
            ending[reply.status],
            reply.usage.output_tokens_details.reasoning_tokens,
            reply.usage.input_tokens,
            reply.usage.output_tokens,
            reply.usage.input_tokens_details.cached_tokens,
            [call.call_id for call in calls],
            reply.output,
        )


class Messages(Dialect):
    path, history_field, limit_field = "/v1/messages", "messages", "max_tokens"
    defaults = {"max_tokens": 2000}  # noqa: RUF012

    def tool(self, name, schema):
        return {"name": name, "input_schema": schema}

    def create(self, **options):
        return self.client.messages.create(**options)

    def stream(self, **options):
        return self.client.messages.stream(**options)

    def final(self, events):
        return events.get_final_message()

    def results(self, outputs):
        blocks = [{"type": "tool_result", "tool_use_id": i, "content": t} for i, t in outputs]
        return [{"role": "user", "content": blocks}]

    def read(self, reply):
        calls, usage = [block for block in reply.content if block.type == "tool_use"], reply.usage
        ending = {"tool_use": "tool_calls", "max_tokens": "length"}
        ending |= dict.fromkeys(["end_turn", "stop_sequence"], "stop")
        return Turn(
            "".join(block.thinking for block in reply.content if block.type == "thinking"),
            "".join(block.text for block in reply.content if block.type == "text"),
            [(call.name, call.input) for call in calls],
            ending[reply.stop_reason],
            usage.output_tokens_details.thinking_tokens,
            usage.input_tokens + usage.cache_read_input_tokens,
            usage.output_tokens,
            usage.cache_read_input_tokens,
            [call.id for call in calls],
            [{"role": "assistant", "content": reply.content}],
        )


DIALECTS = Chat, Responses, Messages


def connect(kind, router, tools=None):
    return kind(router.anthropic if kind is Messages else router.client, tools)


def with_schema(kind, schema):
    described = {"name": "answer", "schema": schema}
    return {
        Chat: {"response_format": {"type": "json_schema", "json_schema": described}},
        Responses: {"text": {"format": {"type": "json_schema", **described}}},
        Messages: {"output_config": {"format": {"type": "json_schema", "schema": schema}}},
    }[kind]
