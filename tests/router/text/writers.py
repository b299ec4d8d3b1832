"""Writes calls as each family of models was trained to."""

import json

DSML = "\uff5cDSML\uff5c"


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


def write_deepseek(calls):
    lines = [f"\n\n<{DSML}tool_calls>"]
    for name, arguments in calls:
        lines.append(f'<{DSML}invoke name="{name}">')
        for key, value in arguments.items():
            kind, text = ("true", value) if isinstance(value, str) else ("false", to_json(value))
            lines.append(f'<{DSML}parameter name="{key}" string="{kind}">{text}</{DSML}parameter>')
        lines.append(f"</{DSML}invoke>")
    return "\n".join([*lines, f"</{DSML}tool_calls>"])


def write_qwen_coder(calls):
    lines = []
    for name, arguments in calls:
        lines += "<tool_call>", f"<function={name}>"
        for key, value in arguments.items():
            text = value if isinstance(value, str) else to_json(value)
            lines += f"<parameter={key}>", text, "</parameter>"
        lines += "</function>", "</tool_call>"
    return "\n".join(lines)


WRITERS = {
    "hermes": write_hermes,
    "llama3_json": write_llama,
    "mistral": write_mistral,
    "deepseek_v4": write_deepseek,
    "qwen3_coder": write_qwen_coder,
}
