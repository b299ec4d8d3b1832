"""Tells a model of its tools, where its template does not: DeepSeek-V3's, R1's and V3.1's."""

from msgspec.structs import replace

from router.text.conversation import Conversation, Message
from router.text.tools.json_text import to_json
from router.text.tools.rules import Layout


def with_tools_described(conversation: Conversation, layout: Layout) -> Conversation:
    """Add the tools to the system prompt, under the headings that DeepSeek-V3.1's card shows."""
    sections = [
        f"### {function['name']}\nDescription: {function.get('description') or ''}\n\n"
        f"Parameters: {to_json(function.get('parameters') or {})}"
        for function in conversation.callable_functions()
    ]
    if not sections:
        return conversation
    call = f"{layout.before_name}NAME{layout.before_arguments}ARGUMENTS{layout.after_arguments}"
    usage = (
        "To call tools, end your reply in exactly this form, with one call or more:\n"
        f"{layout.before_calls}{call}{layout.between_calls}{call}{layout.after_calls}\n\n"
        "NAME is one of the tools above, and ARGUMENTS is a JSON object that fits its parameters."
    )
    parts, messages = ["## Tools", *sections, usage], conversation.messages
    if messages and messages[0].role in ("system", "developer"):
        parts, messages = [messages[0].text("\n"), *parts], messages[1:]
    return replace(conversation, messages=[Message("system", "\n\n".join(parts)), *messages])
