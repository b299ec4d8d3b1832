"""The bodies of vLLM's /tokenize and /detokenize."""

from protocol.requests import Count
from router.api.dialects.chat_messages import ChatMessages, read_messages, read_tools
from router.api.schema import Body, Level, Salt, Thinking, Tools
from router.errors import invalid
from router.text.conversation import Conversation, JsonObject


class TokenizeBody(Body, kw_only=True):
    """The body of /tokenize."""

    prompt: str | None = None
    messages: ChatMessages | None = None
    add_special_tokens: bool | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: JsonObject = {}
    reasoning_effort: Level | None = None
    thinking: Thinking | None = None
    tools: Tools = []
    return_token_strs: bool = False
    cache_salt: Salt | None = None


class DetokenizeBody(Body, kw_only=True):
    """The body of /detokenize."""

    tokens: list[Count]


def text_to_tokenize(body: TokenizeBody) -> tuple[str | Conversation, bool]:
    """Return what to encode, and whether the tokenizer is to add its special tokens."""
    if (body.prompt is None) == (body.messages is None):
        raise invalid("prompt", "give either this or messages")
    if body.prompt is not None:
        return body.prompt, body.add_special_tokens is not False
    conversation = Conversation(
        read_messages(body.messages or []),
        read_tools(body.tools),
        reasoning_effort=body.reasoning_effort,
        thinking=body.thinking.enabled if body.thinking else None,
        chat_template_kwargs=body.chat_template_kwargs,
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
    )
    return conversation, bool(body.add_special_tokens)
