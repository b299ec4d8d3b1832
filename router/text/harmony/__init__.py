"""Harmony, the chat format of gpt-oss.

A prompt and an answer are both runs of messages: `<|start|>HEADER<|message|>BODY<|end|>`. The
header names the author, a channel, and for a call its recipient. The channel `analysis` holds
reasoning, `commentary` calls and remarks before them, and `final` the answer.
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
