"""Grammar rules that hold Harmony's answer to a shape, and leave its reasoning free."""

from router.text.harmony import (
    ANALYSIS,
    ASSISTANT,
    BEFORE_ARGUMENTS,
    BEFORE_NAME,
    CONSTRAIN,
    END,
    FINAL,
    MESSAGE,
)
from router.text.lark import Rules
from router.text.tools.rules import Layout

# A call's last token is an EOS token, so it ends the grammar and there is only one call.
CALL_LAYOUT = Layout(BEFORE_NAME, BEFORE_ARGUMENTS, "")


def answer_rule(rules: Rules, text: str, call: str, open_header: str | None) -> str:
    """Match a final message of `text`, or a `call`. One of the two rules may be empty."""
    reasons = open_header is not None and ANALYSIS in open_header
    if open_header is not None and not reasons:
        return rules.one_of(
            filter(None, (text, call and f"{rules.literal(END + ASSISTANT)} {call}"))
        )
    as_json = rules.literal(f" {CONSTRAIN}json")
    final = text and f"{rules.literal(FINAL)} ({as_json})? {rules.literal(MESSAGE)} {text}"
    thought = f"{rules.text_before(END)} {rules.literal(ASSISTANT)}"
    thought = thought if reasons else f"({rules.literal(ANALYSIS + MESSAGE)} {thought})?"
    return f"{thought} {rules.one_of(filter(None, (final, call)))}"
