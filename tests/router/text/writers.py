"""Writes calls as each family of models was trained to."""

import json

DSML = "\uff5cDSML\uff5c"
CALLS_BEGIN, CALL_BEGIN, SEPARATOR, CALL_END, CALLS_END = DEEPSEEK_TOKENS = [
    f"<\uff5ctool {words}\uff5c>".replace(" ", "\u2581")
    for words in ("calls begin", "call begin", "sep", "call end", "calls end")
]
KIMI_TOKENS = ["<|tool_calls_section_begin|>", "<|tool_call_begin|>"]
KIMI_TOKENS += ["<|tool_call_argument_begin|>", "<|tool_call_end|>", "<|tool_calls_section_end|>"]
GLM_TOKENS = ["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]


def to_json(value):
    return json.dumps(value, ensure_ascii=False)


def objects(calls, key="arguments"):
    return [to_json({"name": name, key: arguments}) for name, arguments in calls]


def write_hermes(calls):
    return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in objects(calls))


def write_llama(calls):
    return "; ".join(objects(calls, "parameters"))


def write_mistral(calls):
    return f"[TOOL_CALLS][{', '.join(objects(calls))}]"


def write_mistral_with_args(calls):
    return "".join(f"[TOOL_CALLS]{name}[ARGS]{to_json(arguments)}" for name, arguments in calls)


def write_deepseek(calls, block="tool_calls"):
    lines = [f"\n\n<{DSML}{block}>"]
    for name, arguments in calls:
        lines.append(f'<{DSML}invoke name="{name}">')
        for key, value in arguments.items():
            kind, text = ("true", value) if isinstance(value, str) else ("false", to_json(value))
            lines.append(f'<{DSML}parameter name="{key}" string="{kind}">{text}</{DSML}parameter>')
        lines.append(f"</{DSML}invoke>")
    return "\n".join([*lines, f"</{DSML}{block}>"])


def write_qwen_coder(calls):
    lines = []
    for name, arguments in calls:
        lines += "<tool_call>", f"<function={name}>"
        for key, value in arguments.items():
            text = value if isinstance(value, str) else to_json(value)
            lines += f"<parameter={key}>", text, "</parameter>"
        lines += "</function>", "</tool_call>"
    return "\n".join(lines)


def write_deepseek_v32(calls):
    return write_deepseek(calls, "function_calls")


def write_deepseek_v3(calls):
    written = (
        f"{CALL_BEGIN}function{SEPARATOR}{name}\n```json\n{to_json(arguments)}\n```{CALL_END}"
        for name, arguments in calls
    )
    return CALLS_BEGIN + "\n".join(written) + CALLS_END


def write_deepseek_v31(calls):
    written = (f"{CALL_BEGIN}{name}{SEPARATOR}{to_json(given)}{CALL_END}" for name, given in calls)
    return CALLS_BEGIN + "".join(written) + CALLS_END


def write_kimi(calls):
    written = (
        f"<|tool_call_begin|>functions.{name}:{number}"
        f"<|tool_call_argument_begin|>{to_json(arguments)}<|tool_call_end|>"
        for number, (name, arguments) in enumerate(calls, 9)
    )
    return f"<|tool_calls_section_begin|>{''.join(written)}<|tool_calls_section_end|>"


def write_glm(calls, gap=""):
    """GLM-4.5 puts a line break in each gap."""
    parts = []
    for name, arguments in calls:
        parts.append(f"<tool_call>{name}")
        for key, value in arguments.items():
            text = value if isinstance(value, str) else to_json(value)
            parts += f"<arg_key>{key}</arg_key>", f"<arg_value>{text}</arg_value>"
        parts.append("</tool_call>")
    return gap.join(parts)


WRITERS = {
    "hermes": write_hermes,
    "llama3_json": write_llama,
    "mistral": write_mistral,
    "deepseek_v4": write_deepseek,
    "qwen3_coder": write_qwen_coder,
    "deepseek_v3": write_deepseek_v3,
    "deepseek_v31": write_deepseek_v31,
    "deepseek_v32": write_deepseek_v32,
    "glm47": write_glm,
    "kimi_k2": write_kimi,
}
# V3.1 and V3.2 share their readers with V3 and V4, so the slower properties leave them out.
READERS = {form: WRITERS[form] for form in WRITERS if form not in ("deepseek_v31", "deepseek_v32")}
