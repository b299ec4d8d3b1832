"""Reads a cluster's YAML file.

Each value is read from its own text, as the type of its setting. YAML's guesses would turn the
revision 1e10 into a number, and the kernel `on` into True.

- A flag replaces the key of the same name, and MODEL replaces `model`. `--env` and `--kernels` add
  to the file's entries. A role's own setting still wins over the one for both.
- The file wins over `KVFERRY_API_KEY` and `OMP_NUM_THREADS`. Paths start at the working folder.
- Keys that end in `_bytes` take units (`8GiB` and `8Gi` are powers of 1024, `8GB` of 1000). Those
  that end in `_s` take `500ms`, `30s`, `5m` or `1h`. An empty value leaves the default.
- Quotes, CRLF, a byte-order mark, UTF-16 and `-` for `_` in keys make no difference. An unknown or
  repeated key, a tab or a bad value is an error that names its line, and the nearest known key.
- `version` is the format's, and 1 if left out. Later releases read every earlier version.
"""

import difflib
import json
import os
import re
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

import msgspec
import msgspec.inspect as types
import yaml
from yaml.constructor import SafeConstructor
from yaml.representer import SafeRepresenter

from kvferry.from_vllm.catalog import FLAGS
from kvferry.from_vllm.translation import Translation, find_flag
from kvferry.text_file import read_text
from protocol.cluster import ROLES, ClusterConfig, PoolConfig, problem_in
from protocol.errors import ConfigError

# A file without `version` has version 1. Raise this when a setting is renamed or changes its
# meaning, and go on reading the older versions.
VERSION = 1
_SIZES = {
    f"{letter}{ending}": base**power
    for power, letter in enumerate("kmgt", 1)
    for ending, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}
_TIMES = {"ms": Decimal("0.001"), "s": 1, "m": 60, "min": 60, "h": 3600}
# As in vLLM, 32k tokens are 32,000 and 32K are 32,768. No other unit depends on its case.
_TOKENS = {"k": 1000, "K": 1 << 10, "m": 1000**2, "M": 1 << 20, "g": 1000**3, "G": 1 << 30}
TOKEN_COUNTS = ("_tokens", "_len")  # The names of the settings that count tokens end so.
# This maps the last word of a setting's name to its units and an example.
_UNITS: dict[str, tuple[dict[str, Any], str]] = {
    "bytes": (_SIZES | {"b": 1}, "a size such as 1048576 or 8GiB"),
    "s": (_TIMES, "a time such as 30, 500ms or 5m"),
}
_NUMBER = re.compile(r"([-+]?(?:\d[\d_]*\.?\d*|\.\d+)(?:e[-+]?\d{1,3})?)\s*([a-z]*)", re.I)
_NULL, _MERGE = (f"tag:yaml.org,2002:{name}" for name in ("null", "merge"))


class _Misread(Exception):
    """A mistake at one node of the file. Its message begins with the line number."""

    def __init__(self, node: yaml.Node, problem: str) -> None:
        line = f"line {node.start_mark.line + 1}: " if node.start_mark else ""
        super().__init__(line + problem)


def read_config(path: Path, vllm: Translation | None = None) -> dict[str, Any]:
    """Return the file's settings, each checked by itself. With `vllm`, its keys are taken too."""
    text = read_text(path)
    try:
        documents = [d for d in yaml.compose_all(text, yaml.SafeLoader) if d.tag != _NULL]
        if len(documents) > 1:
            raise _Misread(documents[1], "a second document begins, and a file holds one cluster")
        if not documents:
            raise ConfigError(f"{path} holds no settings")
        return _document(documents[0], vllm)
    except _Misread as error:
        raise ConfigError(f"{path}, {error}") from None
    except yaml.MarkedYAMLError as error:
        raise ConfigError(f"{path}, {_syntax_error(error, text)}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise ConfigError(f"{path} is not YAML: {str(error).splitlines()[0]}") from None


def check_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Check and convert Python values by the same rules as those of a file."""
    try:
        plain = json.loads(json.dumps(settings, default=os.fspath))
        return _document(SafeRepresenter(default_style='"').represent_data(plain))
    except _Misread as error:
        raise ConfigError(str(error)) from None
    except TypeError as error:
        raise ConfigError(f"a setting must be a plain value, a list or a dict: {error}") from None


def overlay(base: dict[str, Any], top: dict[str, Any]) -> dict[str, Any]:
    nested = [name for name in top if name in base and isinstance(top[name], dict)]
    return base | top | {name: overlay(base[name], top[name]) for name in nested}


def parse_number(name: str, text: str, kind: type) -> int | float:
    """Parse a number with an optional unit, or raise ValueError with what the setting takes."""
    plain = "a whole number such as 8192" if kind is int else "a number such as 0.9"
    units, example = _UNITS.get(name.rpartition("_")[2], ({}, plain))
    if name.endswith(TOKEN_COUNTS):
        units, example = _TOKENS, "a whole number such as 8192, 32k (32,000) or 32K (32,768)"
    match = _NUMBER.fullmatch(text.strip() if units is _TOKENS else text.strip().lower())
    if match and (scale := units.get(match[2]) if match[2] else 1):
        number = Decimal(match[1].replace("_", "")) * scale
        if kind is float or number == number.to_integral_value():
            return kind(number)
    raise ValueError(f"takes {example}, not {text!r}")


def parse_list(text: str) -> list[str]:
    """Parse entries between commas, or a JSON list as vLLM's flags take, or raise ValueError."""
    if not text.lstrip().startswith("["):
        return [entry.strip() for entry in text.split(",")]
    try:
        return msgspec.json.decode(text, type=list[str])
    except ValueError:
        raise ValueError(f'takes a,b or the JSON list ["a", "b"], not {text}') from None


def _document(root: yaml.Node, vllm: Translation | None = None) -> dict[str, Any]:
    entries = _entries(root, "the file")
    if "version" in entries:
        _, node = entries.pop("version")
        if not 1 <= (version := _setting(node, int, "version")) <= VERSION:
            raise _Misread(node, f"it has version {version}, and this kvferry reads {VERSION}")
    translated = _take_vllm_keys(entries, vllm) if vllm else {}
    return overlay(translated, _section(entries, ClusterConfig, ""))


def _take_vllm_keys(
    entries: dict[str, tuple[yaml.Node, yaml.Node]], vllm: Translation
) -> dict[str, Any]:
    """Remove the keys that only vLLM has, and return their settings. Respell the others' values."""
    settings: dict[str, Any] = {}
    for written, (key, node) in list(entries.items()):
        flag, text = written.replace("_", "-"), node.value if isinstance(node.value, str) else None
        own = written.replace("-", "_") in ClusterConfig.__struct_fields__
        if own or not (name := find_flag(flag)):
            if text and (ours := vllm.respell(flag, text)) != text:
                tag = node.tag if ours else _NULL
                entries[written] = key, yaml.ScalarNode(tag, ours, node.start_mark)
            continue
        del entries[written]
        if node.tag == _NULL:
            continue
        try:
            if FLAGS[name].takes == "nothing":
                text = json.dumps(_setting(node, bool, written) == (name == flag))
            value = json.dumps(_untyped(node)) if text is None else text
            settings = overlay(settings, vllm.settings(name, value))
        except ConfigError as error:
            raise _Misread(key, str(error)) from None
    return settings


def _entries(node: yaml.Node, name: str) -> dict[str, tuple[yaml.Node, yaml.Node]]:
    if not isinstance(node, yaml.MappingNode):
        raise _Misread(node, f"{name} must hold lines of the form `name: value`")
    merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
    own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
    for key, value in node.value:
        if key.tag == _MERGE:
            for other in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                merged = _entries(other, name) | merged
        elif _text(key, "a name") in own:
            raise _Misread(key, f"{key.value} is set twice")
        else:
            own[key.value] = key, value
    return merged | own


def _section(
    entries: dict[str, tuple[yaml.Node, yaml.Node]], kind: type[msgspec.Struct], prefix: str
) -> dict[str, Any]:
    annotations = {field.name: field.type for field in msgspec.structs.fields(kind)}
    settings = {}
    for written, (key, value) in entries.items():
        name = written.replace("-", "_")
        if name not in annotations:
            raise _Misread(key, _unknown(prefix + written))
        if name != written and name in entries:
            raise _Misread(key, f"{name} is set twice")
        if value.tag != _NULL:
            settings[name] = _setting(value, annotations[name], prefix + name)
    return settings


def _setting(node: yaml.Node, annotation: Any, name: str) -> Any:
    try:
        value = _value(node, types.type_info(annotation), name)
        msgspec.convert(value, annotation)
    except msgspec.ValidationError as error:
        raise _Misread(node, f"{name}: {problem_in(error)}") from None
    except ValueError as error:
        raise _Misread(node, f"{name} {error}") from None
    return value


def _value(node: yaml.Node, kind: types.Type, name: str) -> Any:
    match kind:
        case types.Metadata():
            return _value(node, kind.type, name)
        case types.UnionType():  # The other member is None, which means unset.
            return _value(node, next(t for t in kind.types if t != types.NoneType()), name)
        case types.StructType() if kind.cls is PoolConfig and isinstance(node, yaml.ScalarNode):
            return {"workers": parse_number(name, node.value, int)}
        case types.StructType():
            return _section(_entries(node, name), kind.cls, f"{name}.")
        case types.DictType(value_type=types.AnyType()):
            return _untyped(node)
        case types.DictType():
            entries = _entries(node, name).items()
            return {key: _text(value, f"{name}.{key}") for key, (_, value) in entries}
        case types.VarTupleType() if isinstance(node, yaml.SequenceNode):
            return [_text(item, f"an entry of {name}") for item in node.value]
        case types.VarTupleType():
            return parse_list(_text(node, name))
        case types.IntType() | types.FloatType():
            whole = isinstance(kind, types.IntType)
            return parse_number(name, _text(node, name), int if whole else float)
        case types.BoolType():
            return _choice(_text(node, name), yaml.SafeLoader.bool_values, "true or false")
        case types.LiteralType():
            choices = {str(value): value for value in kind.values}
            return _choice(_text(node, name), choices, ", ".join(choices))
    return _text(node, name)


def _untyped(node: yaml.Node) -> Any:
    """Read values whose types only YAML can tell, or the JSON text that the flag takes."""
    if isinstance(node, yaml.ScalarNode):
        try:
            return msgspec.json.decode(node.value)
        except ValueError:
            raise ValueError(f"takes lines of the form `name: value`, not {node.value!r}") from None
    return msgspec.to_builtins(SafeConstructor().construct_document(node))


def _text(node: yaml.Node, name: str) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise _Misread(node, f"{name} must be a single value")
    text: str = node.value.strip() if node.style in ("|", ">") else node.value
    if not node.style and text[:1] in tuple("\u2018\u201c\u201e"):
        raise _Misread(node, f"{name} is in typographic quotes: use straight ones")
    return text


def _choice(text: str, choices: dict[str, Any], listed: str) -> Any:
    if (word := text.strip().lower()) not in choices:
        raise ValueError(f"takes {listed}, not {text!r}")
    return choices[word]


def _unknown(name: str) -> str:
    def letters(text: str) -> str:
        return re.sub(r"[\W_]", "", text.lower())

    known = {letters(path): path for path in ["version", *_paths(ClusterConfig)]}
    # The guesses also find a setting that is only in the wrong section.
    guesses = [letters(name.rpartition(".")[2]), letters(ROLES[-1] + name)]
    found = [guess for guess in [letters(name), *guesses] if guess in known]
    found += difflib.get_close_matches(letters(name), known, n=1, cutoff=0.7)
    hint = f": did you mean {known[found[0]]}?" if found else ""
    return f"{name} is not a setting{hint}"


def _paths(kind: type[msgspec.Struct]) -> Iterator[str]:
    for field in msgspec.structs.fields(kind):
        yield field.name
        if isinstance(field.default, msgspec.Struct):
            yield from (f"{field.name}.{path}" for path in _paths(type(field.default)))


def _syntax_error(error: yaml.MarkedYAMLError, text: str) -> str:
    mark = error.problem_mark
    assert mark
    problem = " ".join(filter(None, [error.context, error.problem]))
    if text[mark.index : mark.index + 1] == "\t":
        problem = "it has a tab, where YAML takes only spaces"
    elif "\xa0" in text:
        problem += ". The file has non-breaking spaces: replace them with plain ones"
    return f"line {mark.line + 1}: {problem}"
