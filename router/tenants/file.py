"""Reads the file of `--tenants-file`. It holds keys, so an error gives a line and quotes no value.

search:
  keys: [sk-first, sk-second]
  weight: 2
  tokens_per_minute: 2000000
"""

import difflib
import re
from pathlib import Path
from typing import Annotated, Any

import msgspec
import yaml
from msgspec import Meta

from protocol.cluster import Positive, problem_in
from protocol.config import Settings
from protocol.errors import ConfigError

MAX_FILE_BYTES = 1 << 20  # A Kubernetes Secret holds no more.
MAX_TENANTS = 1024
MAX_KEY_LENGTH = 1024
_NAME = re.compile(r"[\w.-]{1,63}", re.ASCII)
# A comma or a quote in a key is nearly always a list or a quotation that was written wrongly.
_KEY = re.compile(rf"""[^\s,"']{{1,{MAX_KEY_LENGTH}}}""")
_NULL = "tag:yaml.org,2002:null"
_MERGE = "tag:yaml.org,2002:merge"


class TenantSettings(Settings, frozen=True, kw_only=True):
    """One tenant's entry. Each router applies the limits to its own traffic."""

    keys: tuple[str, ...] = ()
    weight: Annotated[float, Meta(ge=1e-3, le=1e3)] = 1.0  # A busy cluster is shared by weight.
    max_concurrent_requests: Positive | None = None
    requests_per_minute: Positive | None = None
    tokens_per_minute: Positive | None = None  # These are prompts' and answers', as in `usage`.


class _Misread(Exception):
    """A mistake at one node of the file."""

    def __init__(self, node: yaml.Node, problem: str) -> None:
        super().__init__(f"line {node.start_mark.line + 1}: {problem}")


def read_bytes(path: str) -> bytes:
    try:
        with Path(path).open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read the tenants file {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(f"{path} is over the limit of {MAX_FILE_BYTES >> 20} MiB")
    return data


def parse_tenants(path: str, data: bytes) -> dict[str, TenantSettings]:
    """Read each value from its own text, since YAML's guesses would turn the key 0123 into 83."""
    try:
        documents = [d for d in yaml.compose_all(data, yaml.SafeLoader) if d.tag != _NULL]
        if not documents:
            raise ConfigError(f"{path} lists no tenant; if that is meant, write {{}} in it")
        if len(documents) > 1:
            raise _Misread(documents[1], "a second document begins, and the file holds only one")
        return _tenants(documents[0])
    except _Misread as error:
        raise ConfigError(f"{path}, {error}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = "it is not YAML; indent with plain spaces, and put a key with symbols in quotes"
        raise ConfigError(f"{path}, line {line}: {problem}") from None
    except (yaml.YAMLError, RecursionError):
        raise ConfigError(f"{path} is not YAML in UTF-8: save it as such") from None


def _tenants(root: yaml.Node) -> dict[str, TenantSettings]:
    tenants: dict[str, TenantSettings] = {}
    owners: dict[str, str] = {}
    for name, (label, node) in _entries(root, "the file").items():
        if not _NAME.fullmatch(name):
            raise _Misread(label, "a name may hold up to 63 ASCII letters, digits, dots and dashes")
        if len(tenants) == MAX_TENANTS:
            raise _Misread(label, f"there are over {MAX_TENANTS} tenants")
        tenants[name] = _tenant(node)
        for key in tenants[name].keys:
            if owners.setdefault(key, name) != name:
                raise _Misread(label, f"{name} has a key that {owners[key]} has too")
    return tenants


def _tenant(node: yaml.Node) -> TenantSettings:
    kinds = {field.name: field.type for field in msgspec.structs.fields(TenantSettings)}
    settings: dict[str, Any] = {}
    for written, (label, value) in _entries(node, "a tenant").items():
        if (name := written.replace("-", "_")) not in kinds:
            near = difflib.get_close_matches(name.lower(), kinds, n=1)
            hint = f"did you mean {near[0]}?" if near else f"use {', '.join(kinds)}"
            raise _Misread(label, f"a tenant has no such setting: {hint}")
        if value.tag != _NULL:
            settings[name] = _keys(value) if name == "keys" else _number(value, name, kinds[name])
    return TenantSettings(**settings)


def _keys(node: yaml.Node) -> tuple[str, ...]:
    keys = []
    for entry in node.value if isinstance(node, yaml.SequenceNode) else [node]:
        key = entry.value.strip() if isinstance(entry, yaml.ScalarNode) else ""
        if entry.tag == _NULL or not (key.isascii() and key.isprintable() and _KEY.fullmatch(key)):
            problem = (
                f"a key has 1 to {MAX_KEY_LENGTH} ASCII characters, but no space, comma or quote"
            )
            raise _Misread(entry, f"{problem}; list several as [first, second]")
        keys.append(key)
    return tuple(keys)


def _number(node: yaml.Node, name: str, kind: Any) -> Any:
    text = node.value.strip().replace("_", "") if isinstance(node, yaml.ScalarNode) else ""
    try:
        return msgspec.convert(float(text), kind, strict=False)
    except msgspec.ValidationError as error:
        raise _Misread(node, f"{name}: {problem_in(error)}") from None
    except ValueError:
        raise _Misread(node, f"{name} takes a plain number, such as 20000") from None


def _entries(node: yaml.Node, what: str) -> dict[str, tuple[yaml.Node, yaml.Node]]:
    if not isinstance(node, yaml.MappingNode):
        raise _Misread(node, f"{what} must hold lines of the form `name: value`")
    merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
    own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
    for label, value in node.value:
        if label.tag == _MERGE:
            merged |= _entries(value, what)
        elif not isinstance(label, yaml.ScalarNode) or label.value in own:
            raise _Misread(label, "each name must be a word, and stand only once")
        else:
            own[label.value] = label, value
    return merged | own
