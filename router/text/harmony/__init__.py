"""Harmony, the chat format of gpt-oss.

A prompt and an answer are both runs of messages: `<|start|>HEADER<|message|>BODY<|end|>`. The
header names the author, a channel, and for a call its recipient. The channel `analysis` holds
reasoning, `commentary` calls and remarks before them, and `final` the answer.

The router detects Harmony from the template and the tokenizer, and refuses to start if
`--tool-call-parser` or `--reasoning-parser` names anything else. It also writes the prompt itself,
since the published template drops parallel calls and later system messages. `--chat-template`
replaces the prompt, and Harmony's parser stays if that template has its channels.

- The channel `analysis` is reasoning. `final` and remarks in `commentary` are text. A message to a
  recipient is a call, unless the request allows no tools. A garbled header is read as far as it
  makes sense.
- The model always reasons. `reasoning_effort` is `low`, `medium` (the default) or `high`. `none`,
  `minimal` and switching thinking off mean `low`, and `xhigh` and `max` mean `high`.
- Reasoning is dropped from the history once a final answer follows it.
- A forced answer has one call. `tool_choice` of `none` leaves the tools out of the prompt, and a
  named tool leaves the others out. The model's built-in `browser` and `python` tools are not
  offered.
- The prompt holds today's date, as the published template's does. So cached prefixes miss once
  after midnight.

The tests compare prompts and parsed answers with the openai-harmony library's. Prompts differ in
three ways. A past call's header has the order in which the model writes it. A tool without
parameters takes no argument. And `anyOf`, `const`, an untyped `enum` and up to 16 KiB of `$ref`
targets in a tool get a type, not `any`.
"""

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"
ENDINGS = (END, CALL, RETURN)
TOKENS = (START, CHANNEL, CONSTRAIN, MESSAGE, *ENDINGS)

ASSISTANT = f"{START}assistant"
ANALYSIS, COMMENTARY, FINAL = (f"{CHANNEL}{name}" for name in ("analysis", "commentary", "final"))
FUNCTIONS = "functions."  # This is the namespace of the client's tools.
BEFORE_NAME, BEFORE_ARGUMENTS = f"{COMMENTARY} to={FUNCTIONS}", f" {CONSTRAIN}json{MESSAGE}"


def is_harmony(template: str) -> bool:
    return ANALYSIS in template


def open_header(prompt: str) -> str | None:
    """Return the header of the message that the prompt leaves open, if its body has begun."""
    header, opened, body = prompt[prompt.rfind(START) :].partition(MESSAGE)
    return header if opened and not any(ending in body for ending in ENDINGS) else None
