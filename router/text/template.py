"""Renders a conversation with the model's chat template, as transformers would."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import msgspec
from jinja2.sandbox import ImmutableSandboxedEnvironment

from protocol.errors import ConfigError
from router.errors import invalid
from router.text.conversation import Conversation, JsonObject, Message, PastCall
from router.text.deepseek_v4 import DeepseekV4Format

_END_OF_FINAL_MESSAGE = "END_OF_THE_MESSAGE_TO_CONTINUE"


class _GenerationTag(jinja2.ext.Extension):
    """Accepts and ignores {% generation %}, which marks the assistant's text for training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _compile(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment.from_string(source)


class ChatTemplate:
    """A model's Jinja chat templates, or the built-in format of a model that ships none."""

    def __init__(self, folder: str, override: str | None = None) -> None:
        try:
            settings = _read_json(Path(folder, "special_tokens_map.json"))
            settings |= _read_json(Path(folder, "tokenizer_config.json"))
            sources = _template_sources(Path(folder), settings, override)
            self._templates: dict[str, jinja2.Template | DeepseekV4Format] = {
                name: _compile(source) for name, source in sources.items()
            }
            model_type = _read_json(Path(folder, "config.json")).get("model_type")
            if model_type == "deepseek_v4" and not sources:
                self._templates["default"] = DeepseekV4Format(Path(folder))
                sources = {"default": DeepseekV4Format.markers}
        except (OSError, ValueError, jinja2.TemplateError) as error:
            raise ConfigError(f"the chat template cannot be loaded: {error}") from error
        self.source = "\n".join(sources.values())
        self._special_tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and isinstance(token, (str, dict))
        }

    def render(self, body: Conversation) -> str:
        name = "tool_use" if body.tools and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise invalid("messages", "this model has no chat template; pass --chat-template")
        messages = [self._message(m, f"messages[{i}]") for i, m in enumerate(body.messages)]
        if body.continue_final_message:
            messages[-1]["content"] += _END_OF_FINAL_MESSAGE
        fixed = {
            "messages": messages,
            "tools": body.tools or None,
            "add_generation_prompt": body.add_generation_prompt and not body.continue_final_message,
        }
        if taken := fixed.keys() & body.chat_template_kwargs.keys():
            raise invalid("chat_template_kwargs", f"cannot set {min(taken)}")
        defaults: JsonObject = {"documents": None, **self._special_tokens}
        if body.reasoning_effort:
            defaults["reasoning_effort"] = body.reasoning_effort
        if body.thinking is not None:
            defaults["thinking"] = defaults["enable_thinking"] = body.thinking
        try:
            text = self._templates[name].render(defaults | body.chat_template_kwargs | fixed)
        except Exception as error:  # A template is a program, and may raise anything.
            raise invalid("messages", f"the chat template refused them: {error}") from None
        if body.continue_final_message:
            text, found, _ = text.rpartition(_END_OF_FINAL_MESSAGE)
            if not found:
                raise invalid("continue_final_message", "the chat template drops that message")
        return text

    def _message(self, message: Message, field: str) -> JsonObject:
        given = msgspec.structs.asdict(message)
        given["reasoning_content"] = message.reasoning
        fields = {name: value for name, value in given.items() if value not in (None, [])}
        if message.content is None and message.role != "assistant":
            raise invalid(f"{field}.content", "is required")
        if not isinstance(message.content, str):
            fields["content"] = "\n".join(message.content or ())
        if message.role == "developer" and "developer" not in self.source:
            fields["role"] = "system"
        if message.tool_calls:
            fields["tool_calls"] = [
                _past_call(call, f"{field}.tool_calls[{i}].function.arguments")
                for i, call in enumerate(message.tool_calls)
            ]
        return fields


def _past_call(call: PastCall, field: str) -> JsonObject:
    """The API carries arguments as a string, but templates expect an object."""
    arguments = call.arguments or {}
    if isinstance(arguments, str):
        try:
            arguments = msgspec.json.decode(arguments, type=dict)
        except (ValueError, RecursionError):
            raise invalid(field, "must hold a JSON object") from None
    function = {"name": call.name, "arguments": arguments}
    return ({"id": call.id} if call.id else {}) | {"type": "function", "function": function}


def _read_json(path: Path) -> JsonObject:
    return msgspec.json.decode(path.read_bytes(), type=dict) if path.is_file() else {}


def _template_sources(folder: Path, settings: JsonObject, override: str | None) -> dict[str, str]:
    if override:
        return {"default": Path(override).read_text("utf-8")}
    files = {
        "default": folder / "chat_template.jinja",
        "tool_use": folder / "additional_chat_templates" / "tool_use.jinja",
    }
    if found := {name: path.read_text("utf-8") for name, path in files.items() if path.is_file()}:
        return found
    inline = settings.get("chat_template") or []
    if isinstance(inline, str):
        return {"default": inline}
    return {entry["name"]: entry["template"] for entry in inline}
