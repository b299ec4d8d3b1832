"""Renders a conversation with the model's chat template, as transformers would."""

import hashlib
import logging
import os
import re
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import jinja2
import jinja2.ext
import msgspec
from jinja2.sandbox import ImmutableSandboxedEnvironment

from engine.model_files import (
    is_present,
    read_json,
    read_text,
    read_tokenizer_settings,
    special_tokens,
)
from protocol.errors import ConfigError
from router.errors import ApiError, invalid
from router.text.conversation import Conversation, JsonObject, Message, PastCall
from router.text.deepseek_v4 import DeepseekV4Format
from router.text.deepseek_v32 import DeepseekV32Format
from router.text.harmony import is_harmony
from router.text.harmony.prompt import HarmonyFormat
from router.text.history import (
    REPAIRS,
    Repair,
    with_alternating_roles,
    with_numbered_calls,
    with_single_calls,
    with_text_before_calls,
)
from router.text.large_json import dumps
from router.text.tools.formats import is_mistral
from router.text.tools.token_calls import KIMI_TOKENS

logger = logging.getLogger(__name__)

_END_OF_FINAL_MESSAGE = "END_OF_THE_MESSAGE_TO_CONTINUE"
_THINKING_SWITCHES = ("thinking", "enable_thinking")  # Templates know it by either name.
_FIXED_VARIABLES = {"messages", "tools", "add_generation_prompt"}
_MISTRAL_ID = re.compile(r"[A-Za-z0-9]{9}")
_BuiltIn = DeepseekV32Format | DeepseekV4Format | HarmonyFormat
# These are the formats of the models that ship no template, or Harmony's, by `model_type`.
_BUILT_IN: dict[str, type[_BuiltIn]] = {
    "deepseek_v32": DeepseekV32Format,
    "deepseek_v4": DeepseekV4Format,
    "gpt_oss": HarmonyFormat,
}


class _Source(NamedTuple):
    """A template's text, and where an error message says that it came from."""

    text: str
    origin: str


class _NamedTemplate(msgspec.Struct):
    """An entry of tokenizer_config.json's `chat_template`, where that is a list."""

    name: str
    template: str


class _Arguments(dict[str, Any]):
    """A past call's arguments. Some templates want an object, and some its JSON as a string."""

    def __init__(self, call: PastCall) -> None:
        super().__init__(call.parsed_arguments() if call.arguments else {})
        self._given = call.arguments

    def __str__(self) -> str:
        return self._given if self._given and isinstance(self._given, str) else _to_json(self)

    def __add__(self, text: str) -> str:
        return str(self) + text

    def __radd__(self, text: str) -> str:
        return text + str(self)


class _GenerationTag(jinja2.ext.Extension):
    """Accepts and ignores {% generation %}, which marks the assistant's text for training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return dumps(value, ensure_ascii=ensure_ascii, **options)


def _compile(source: _Source) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    if not source.text.strip():  # Completions need no template, so this is no reason to stop.
        logger.warning("%s is empty, and so is every chat's prompt", source.origin)
    try:
        # transformers keeps the byte-order mark of a template's file when it saves a tokenizer.
        return environment.from_string(source.text.removeprefix("\ufeff"))
    except jinja2.TemplateSyntaxError as error:
        where = f"line {error.lineno} of {source.origin}"
        raise ConfigError(f"the chat template cannot be loaded: {where}: {error.message}") from None


class ChatTemplate:
    """A model's Jinja chat templates, or the built-in format of a model that ships none."""

    def __init__(
        self,
        folder: str,
        override: str | None = None,
        defaults: JsonObject | None = None,
        tokenizer_folder: str | None = None,
    ) -> None:
        """`defaults` are template variables, for the requests that do not set them."""
        self._defaults = defaults or {}
        if taken := _FIXED_VARIABLES & self._defaults.keys():
            raise ConfigError(f"default_chat_template_kwargs cannot set {min(taken)}")
        settings = read_tokenizer_settings(Path(tokenizer_folder or folder))
        sources = _template_sources(Path(tokenizer_folder or folder), settings, override)
        self._templates: dict[str, jinja2.Template | _BuiltIn] = {
            name: _compile(source) for name, source in sources.items()
        }
        self.source = "\n".join(source.text for source in sources.values())
        config = Path(folder, "config.json")
        may_replace = not sources or (is_harmony(self.source) and not override)
        model_type = may_replace and config.exists() and read_json(config).get("model_type")
        if built_in := _BUILT_IN.get(str(model_type)):
            self._templates = {"default": built_in(Path(folder))}
            self.source = built_in.markers
        self._numbered_calls = KIMI_TOKENS.begin_call in self.source
        self._short_ids = is_mistral(self.source)
        # These words are from the templates' own refusals.
        self._alternating_roles = self._short_ids and "must alternate" in self.source
        self._single_calls = "single tool-calls" in self.source
        self._reasoning_keys = ["reasoning_content"]
        self._reasoning_keys += set(re.findall(r"""[.'"](reasoning|thinking)\b""", self.source))
        self._special_tokens = special_tokens(settings)
        self._repairs: list[Repair] = []
        self._calls_need_null = False
        if not self._shows_calls():
            self._calls_need_null = True  # The second probe renders with it.
            self._calls_need_null = self._shows_calls()
        for repair, samples in REPAIRS.items():
            if any(not self._shows(sample) and self._shows(repair(sample)) for sample in samples):
                self._repairs.append(repair)

    def render(self, conversation: Conversation) -> str:
        name = "tool_use" if conversation.tools and "tool_use" in self._templates else "default"
        if not (template := self._templates.get(name)):
            raise invalid("messages", "this model has no chat template; pass --chat-template")
        for index, message in enumerate(conversation.messages):
            if message.content is None and message.role != "assistant":
                raise invalid(f"messages[{index}].content", "is required")
        variables = self._variables(conversation)
        try:
            if isinstance(template, _BuiltIn):
                return template.render(conversation, variables)
            return self._render_jinja(template, conversation, variables)
        except ApiError:
            raise
        except Exception as error:  # A template is a program, and may raise anything.
            raise invalid("messages", f"the chat template refused them: {error}") from None

    def shows_tools(self) -> bool:
        function = {"name": "sample_tool", "description": "", "parameters": {"properties": {}}}
        tools: list[JsonObject] = [{"type": "function", "function": function}]
        return self._renders(Conversation([Message("user", "hello")], tools), ["sample_tool"])

    def _shows_calls(self) -> bool:
        messages = [
            Message("user", "hello"),
            Message("assistant", tool_calls=[PastCall("sample_tool", "{}", "call")]),
            Message("tool", "result", tool_call_id="call"),
        ]
        return self._renders(Conversation(messages), ["sample_tool"])

    def _shows(self, conversation: Conversation) -> bool:
        """Whether the template takes the conversation, and leaves out none of its messages."""
        return self._renders(conversation, [each.text("\n") for each in conversation.messages])

    def _renders(self, conversation: Conversation, texts: list[str]) -> bool:
        """Whether the template takes the conversation, and its prompt has all of these texts."""
        try:
            prompt = self.render(conversation)
        except ApiError:
            return False
        return all(text in prompt for text in texts)

    def _variables(self, conversation: Conversation) -> JsonObject:
        if taken := _FIXED_VARIABLES & conversation.chat_template_kwargs.keys():
            raise invalid("chat_template_kwargs", f"cannot set {min(taken)}")
        fields = {
            "reasoning_effort": conversation.reasoning_effort,
            "thinking": conversation.thinking,
        }
        asked = {name: value for name, value in fields.items() if value is not None}
        asked |= conversation.chat_template_kwargs
        defaults = {"documents": None, **self._special_tokens, **_with_switches(self._defaults)}
        return defaults | _with_switches(asked)

    def _render_jinja(
        self, template: jinja2.Template, conversation: Conversation, variables: JsonObject
    ) -> str:
        for repair in self._repairs:
            conversation = repair(conversation)
        history = conversation.messages
        if self._alternating_roles:
            history = with_alternating_roles(history)
        if self._single_calls:
            history = with_single_calls(history)
        if self._numbered_calls:
            history = with_numbered_calls(history)
        if self._calls_need_null:
            history = with_text_before_calls(history)
        messages = [self._message(message) for message in history]
        if continued := conversation.continue_final_message:
            messages[-1]["content"] = history[-1].text("\n") + _END_OF_FINAL_MESSAGE
        text = template.render(
            variables,
            messages=messages,
            tools=conversation.tools or None,
            add_generation_prompt=conversation.add_generation_prompt and not continued,
        )
        if continued:
            text, found, _ = text.rpartition(_END_OF_FINAL_MESSAGE)
            if not found:
                raise invalid("continue_final_message", "the chat template drops that message")
        return text

    def _message(self, message: Message) -> JsonObject:
        role = message.role
        if role in ("developer", "latest_reminder") and role not in self.source:
            role = "system"
        fields = {
            "role": role,
            "content": message.text("\n"),
            "name": message.name,
            **dict.fromkeys(self._reasoning_keys, message.reasoning),
            "tool_calls": [self._past_call(call) for call in message.tool_calls],
            "tool_call_id": self._call_id(message.tool_call_id) if role == "tool" else None,
            "tools": message.tools,
            "task": message.task,
        }
        fields = {name: value for name, value in fields.items() if value not in (None, [])}
        return (
            fields | {"content": None} if self._calls_need_null and message.tool_calls else fields
        )

    def _past_call(self, call: PastCall) -> JsonObject:
        function = {"name": call.name, "arguments": _Arguments(call)}
        call_id = self._call_id(call.id)
        return ({"id": call_id} if call_id else {}) | {"type": "function", "function": function}

    def _call_id(self, given: str | None) -> str | None:
        """Mistral's templates refuse any id but one of nine letters and digits."""
        if not self._short_ids or _MISTRAL_ID.fullmatch(given or ""):
            return given
        return hashlib.sha256((given or "").encode()).hexdigest()[:9]


def _with_switches(variables: JsonObject) -> JsonObject:
    """Set both switches of thinking, if either of them or an effort says whether to think."""
    said = [variables[name] for name in _THINKING_SWITCHES if variables.get(name) is not None]
    if effort := variables.get("reasoning_effort"):
        said.append(effort != "none")
    return variables | dict.fromkeys(_THINKING_SWITCHES, said[0]) if said else variables


def _template_sources(
    folder: Path, settings: JsonObject, override: str | None
) -> dict[str, _Source]:
    if override and re.search(r"\{[{%]", override) and not os.path.exists(override):
        return {"default": _Source(override, "--chat-template")}  # vLLM takes the text itself too.
    if override:
        return {"default": _Source(read_text(Path(override)), override)}
    files = {
        "default": folder / "chat_template.jinja",
        "tool_use": folder / "additional_chat_templates" / "tool_use.jinja",
    }
    if found := {name: path for name, path in files.items() if is_present(path)}:
        return {name: _Source(read_text(path), str(path)) for name, path in found.items()}
    origin = f"chat_template in {folder / 'tokenizer_config.json'}"
    try:
        inline = msgspec.convert(
            settings.get("chat_template") or [], str | list[_NamedTemplate] | dict[str, str]
        )
    except msgspec.ValidationError as error:
        raise ConfigError(f"the chat template cannot be loaded: {origin}: {error}") from None
    if isinstance(inline, str):
        inline = {"default": inline}
    elif isinstance(inline, list):
        inline = {entry.name: entry.template for entry in inline}
    return {name: _Source(text, origin) for name, text in inline.items()}
