"""Draws calls, and the noise with which to damage them."""

from tests.router.text.writers import DEEPSEEK_TOKENS, DSML, GLM_TOKENS, KIMI_TOKENS

WORDS = ["a", " ", "\n", "船", "🛳️", "<", "</", ">", "tool_call", "think", '"', "\\", "}", ";", "7"]
# A value may quote these inside a sentence.
TAGS = ["<tool_call>", "</tool_call>", "</function>", "<function=f>", "<|python_tag|>", "</think>"]
TAGS += ["[TOOL_CALLS]", f"<{DSML}tool_calls>", f"</{DSML}tool_calls>", f"</{DSML}invoke>"]
TAGS += [*DEEPSEEK_TOKENS, *KIMI_TOKENS, *GLM_TOKENS]
NOISE = [*WORDS, *TAGS, "{", "[", "]", ",", "`", "\n```\n", '{"name": "tide"}', "</parameter>"]
NOISE += ["<think>", f"</{DSML}parameter>", f"<{DSML}", "<parameter=text>", "[ARGS]", "\\u12"]
NOISE += ["'", "```json", "\\ud83d", "1e999"]
NOISE += [DSML, "<\uff5c", "</invoke>", "<tool_calls>", '<parameter name="text" string="true">']


def text_of(draws, alphabet, longest=8):
    return "".join(draws.choices(alphabet, k=draws.randrange(longest)))


def random_calls(draws, alphabet=(*WORDS, *(f" {tag} x" for tag in TAGS))):
    def text():
        return text_of(draws, alphabet, draws.choice([4, 80]))

    def arguments(name):
        if name == "tide":
            return {"port": text(), "days": draws.randint(-9, 99)}
        lines = draws.choices([text(), -0.5, None, True, {"a": [text()]}], k=draws.randrange(4))
        return {"path": text(), "lines": lines, "text": text()}

    names = draws.choices(["tide", "save"], k=draws.randint(1, 3))
    return [(n, {k: v for k, v in arguments(n).items() if draws.random() < 0.8}) for n in names]
