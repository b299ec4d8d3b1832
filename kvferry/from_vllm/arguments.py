"""Takes vLLM's flags out of a command line, in every spelling that vLLM's own parser allows."""

import json
import re
from collections import deque
from typing import Any

from kvferry.from_vllm.catalog import ALIASES, FLAGS, SHARED
from kvferry.from_vllm.translation import Translation, find_flag
from protocol.errors import ConfigError

_VLLM_NAMES = {f"--{name}" for name in (*FLAGS, *SHARED.split())}
# vLLM takes a list for each of these flags.
_INSTEAD_OF_LIST = {
    "--served-model-name": "keep the name that your clients send",
    "--api-key": "list several keys in a --tenants-file",
}


def split_arguments(
    arguments: list[str], own_flags: dict[str, bool], translation: Translation
) -> tuple[list[str], dict[str, str]]:
    """Return the arguments for kvferry's parser, and the value of each of vLLM's FLAGS.

    `own_flags` says of each of the command's flags whether it takes a value.
    """
    rest, ours, theirs = deque(arguments), list[str](), dict[str, str]()
    objects: dict[str, dict[str, Any]] = {}
    has_model, previous = False, ""

    def keep(flag: str, value: str) -> None:
        if flag not in own_flags:
            theirs[flag[2:]] = value
        elif (respelled := translation.respell(flag[2:], value)) is not None:
            ours.extend([flag, respelled])

    while rest and rest[0] != "--":
        argument = rest.popleft()
        if not argument.startswith("-"):
            if (has_model or "model" in theirs) and previous in _INSTEAD_OF_LIST:
                raise ConfigError(f"{previous} takes one value here: {_INSTEAD_OF_LIST[previous]}")
            ours.append(argument)
            has_model = True
            continue
        written, equals, value = re.sub(r"^-O(?=\d)", "-O=", argument).partition("=")
        flag, *keys = _full_name(written, own_flags).split(".")
        previous, name = flag, None if flag in own_flags else find_flag(flag[2:])
        if not (own_flags.get(flag) or (name and flag.startswith("--"))):
            ours.append(flag + equals + value if flag in own_flags else argument)
        elif name and FLAGS[name].takes == "nothing":
            if equals:
                raise ConfigError(f"{flag} takes no value")
            theirs[name] = "true" if flag == f"--{name}" else "false"
        elif name and FLAGS[name].takes == "several":
            while rest and not rest[0].startswith("-"):
                rest.popleft()
            theirs[name] = ""  # Such a flag is ignored or refused, whatever it holds.
        else:
            if not equals:
                if not rest or (name and rest[0].startswith("--")):
                    raise ConfigError(f"{flag} needs a value")
                value = rest.popleft()
            if keys:
                _set_key(objects.setdefault(flag, {}), keys, value)
            else:
                keep(flag, value)
    for flag, content in objects.items():
        keep(flag, json.dumps(content))
    if has_model and "model" in theirs:
        raise ConfigError("name the model once: as MODEL, or with --model")
    return [*ours, *rest], theirs


def _full_name(written: str, own_flags: dict[str, bool]) -> str:
    """Resolve underscores, short forms, and abbreviations of vLLM's flags. `.key` endings stay."""
    flag, dot, keys = written.partition(".")
    flag = flag.replace("_", "-")
    flag = ALIASES.get(flag, flag)
    longer = {name for name in (*own_flags, *_VLLM_NAMES) if name.startswith(flag)}
    if len(longer) == 1 and longer <= _VLLM_NAMES:
        flag = longer.pop()
    return flag + dot + keys


def _set_key(content: dict[str, Any], keys: list[str], value: str) -> None:
    """Apply `--flag.a.b value` to the flag's JSON object. What is not JSON is a string."""
    for key in keys[:-1]:
        if not isinstance(content.get(key), dict):
            content[key] = {}
        content = content[key]
    try:
        content[keys[-1]] = json.loads(value)
    except (ValueError, RecursionError):
        content[keys[-1]] = value
