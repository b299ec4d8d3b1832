"""Splits the reasoning off the start of an answer, however its text is cut up.

Text between `<think>` and `</think>` at the start of an answer is reasoning, also when the template
or a continued message has opened it. This is on if the template holds `</think>`;
`--reasoning-parser think` or `none` overrides that.

- Grammars and stop strings apply only after the reasoning. The exception is the stop string
  `</think>` itself.
- `reasoning_tokens` counts the reasoning and its tags.
- A template gets `thinking` and `enable_thinking`, set alike. A request decides them by either name
  in `chat_template_kwargs`, by `thinking`, or else by whether `reasoning_effort` is `none`. If it
  does not, `--default-chat-template-kwargs` does.
"""

from router.text.stop_strings import unfinished_marker

THINK, END_THINK = "<think>", "</think>"


class ReasoningParser:
    """With `inside`, the prompt has opened the reasoning. A model may still repeat the tag."""

    def __init__(self, inside: bool) -> None:
        self.opened = inside
        self.closed = False  # The reasoning is over, or there is none.
        self.done = False  # All further text is the answer's.
        self._began = False
        self._spaces: list[str] = []  # These came before any other text.
        self._held = ""

    def feed(self, text: str, final: bool) -> tuple[str, str]:
        """Return new reasoning and new text of the answer."""
        text, self._held = self._held + text, ""
        reasoning = ""
        if not self._began:
            text = self._begin(text, final)
        if self._began and not self.closed:
            reasoning, closer, text = text.partition(END_THINK)
            self.closed = bool(closer)
            if not closer and not final and "<" in reasoning:
                safe = unfinished_marker(reasoning, END_THINK)
                reasoning, self._held = reasoning[:safe], reasoning[safe:]
        if self.closed and not self.done:
            text = text.lstrip()
            self.done = bool(text)
        return reasoning, text

    def _begin(self, text: str, final: bool) -> str:
        words = text.lstrip()
        if not final and any(tag.startswith(words) and tag != words for tag in (THINK, END_THINK)):
            self._spaces.append(text[: len(text) - len(words)])
            self._held = words
            return ""
        self._began = True
        if words.startswith((THINK, END_THINK)):
            self.opened = True
            return words.removeprefix(THINK)
        self.closed = self.done = not self.opened
        return "".join(self._spaces) + text
