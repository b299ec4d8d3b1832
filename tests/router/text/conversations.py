"""Builds conversations from messages in Chat's shape, which is also the oracles' shape."""

import msgspec

from router.text.conversation import Conversation


def conversation_of(messages, **fields):
    def neutral(message):
        calls = [
            call["function"] | {"id": call.get("id")} for call in message.get("tool_calls", ())
        ]
        content = message.get("content")
        if isinstance(content, list):
            content = [part["text"] for part in content]
        reasoning = message.get("reasoning_content")
        return message | {"content": content, "reasoning": reasoning, "tool_calls": calls}

    return msgspec.convert({"messages": list(map(neutral, messages)), **fields}, Conversation)
