r"""Reads clients' JSON schemas, and rewrites them in the terms that llguidance can enforce.

The schemas that pydantic and zod emit are accepted. These parts of them are not enforced:

- `format`: any but `date-time`, `date`, `time`, `duration`, `email`, `hostname`, `ipv4`, `ipv6`,
  `uuid` and `uri`; `date-time` and `time` beside a `pattern`.
- `pattern`: look-around and `\b`; all of a pattern that has a back-reference or a UTF-16 surrogate.
- `propertyNames`: anything but a list of names or one pattern.
- `oneOf`: that only one choice matches.
- `allOf`, of objects that all forbid further properties: that one forbids the others'.
- `unevaluatedProperties`, `unevaluatedItems`: all, beside `$ref`, `allOf`, `anyOf` or `oneOf`.
- `uniqueItems`; bounds beyond 2^63; `minProperties` and `maxProperties` beside optional properties:
  all.
"""

import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

from router.text.conversation import JsonObject

MAX_VISITS = 1024  # This bounds the search for a schema's alternatives, since references may loop.
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array"}
_TYPES |= {dict: "object", type(None): "null"}
_ZONED_FORMATS = ("time", "date-time")
_FORMATS = {*_ZONED_FORMATS, "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
_HOLDS_SCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties"}
_UNEVALUATED = {"unevaluatedProperties": "additionalProperties", "unevaluatedItems": "items"}
_HOLDS_SCHEMAS |= {"anyOf", "oneOf", "allOf", *_UNEVALUATED}
_NAMES_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_LARGEST_BOUND = 2**63
_REGEX_PART = re.compile(
    r"\\[pPux]\{[\w=]+\}|\\.|\[(?:\\.|[^\]\\])*\]|\(\?<?[=!]|\{\d+(?:, ?\d*)?\}|.", re.S
)
_LOOK_AROUND = re.compile(r"\(\?<?[=!]")
_LOOSE_IN_CLASS = re.compile(r"(?P<escape>\\.)|(?<=\\[wdsWDS])-|-(?=\\[wdsWDS])|\[(?!:)", re.S)
_BACK_REFERENCE = re.compile(r"\\[1-9k]")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
# Rust spells these parts of JavaScript's and Python's patterns differently.
_RESPELT = {"{": r"\{", r"\0": r"\x00", r"\A": "^", r"\Z": "$", r"\b": "", r"\B": ""}


def type_of(value: Any) -> str:
    return _TYPES[type(value)]


def alternatives(schema: Any, root: JsonObject) -> list[JsonObject]:
    """Return schemas without unions or references at their top, of which a value must fit one."""
    found: list[JsonObject] = []
    pending = [schema]
    for _ in range(MAX_VISITS):
        if not pending:
            return found
        shape = pending.pop()
        if not isinstance(shape, dict):
            found += [{}] if shape else []
        elif (narrower := _narrowed(shape, root)) is None:
            found.append(shape)
        else:
            pending += reversed(narrower)
    return [{}]


def _narrowed(shape: JsonObject, root: JsonObject) -> list[Any] | None:
    def merged(key: str, other: Any) -> Any:
        rest = {name: value for name, value in shape.items() if name != key}
        return _intersection(rest, other) if isinstance(other, dict) else other and (rest or True)

    if isinstance(reference := shape.get("$ref"), str):
        return [merged("$ref", resolve(reference, root))]
    for key in "anyOf", "oneOf":
        if isinstance(options := shape.get(key), list):
            return [merged(key, option) for option in options]
    if isinstance(parts := shape.get("allOf"), list) and parts and isinstance(parts[0], dict):
        return [merged("allOf", parts[0] | ({"allOf": parts[1:]} if parts[1:] else {}))]
    if isinstance(types := shape.get("type"), list):
        return [shape | {"type": name} for name in types]
    if "type" in shape:
        return None if isinstance(types, str) else [True]
    if isinstance(values := [shape["const"]] if "const" in shape else shape.get("enum"), list):
        return [shape | {"type": name} for name in dict.fromkeys(map(type_of, values))]
    return None


def _intersection(one: JsonObject, other: JsonObject) -> JsonObject:
    both = one | other
    match one, other:
        case {"properties": dict(first)}, {"properties": dict(second)}:
            both["properties"] = first | second
    match one, other:
        case {"required": list(some)}, {"required": list(more)}:
            both["required"] = some + more
    return both


def resolve(reference: str, root: JsonObject) -> Any:
    """Return what a reference names, or the schema that allows anything."""
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        if not isinstance(target, dict):
            return True
        target = target.get(step.replace("~1", "/").replace("~0", "~"), True)
    return target if reference.startswith("#") else True


def rewritten(schema: Any, rewrite: Callable[[JsonObject], Any]) -> Any:
    """Apply `rewrite` to a copy of each schema within this one, innermost first."""
    if isinstance(schema, list):
        return [rewritten(item, rewrite) for item in schema]
    if not isinstance(schema, dict):
        return schema
    copy = dict(schema)
    for key, value in schema.items():
        if key in _HOLDS_SCHEMAS:
            copy[key] = rewritten(value, rewrite)
        elif key in _NAMES_SCHEMAS and isinstance(value, dict):
            copy[key] = {name: rewritten(member, rewrite) for name, member in value.items()}
    return rewrite(copy)


def standalone(part: JsonObject, root: JsonObject) -> JsonObject:
    """Return a part of a schema as a schema of its own, in which its references still hold."""
    references = []

    def moved(shape: JsonObject) -> JsonObject:
        if isinstance(reference := shape.get("$ref"), str) and reference.startswith("#"):
            references.append(reference)
            shape["$ref"] = f"#/$defs/root{reference[1:]}"
        shape.pop("$id", None)
        return shape

    alone: JsonObject = rewritten(part, moved)
    return alone | {"$defs": {"root": rewritten(root, moved)}} if references else alone


def enforceable(schema: JsonObject) -> JsonObject:
    """Restate or drop the keywords that pydantic and zod emit and llguidance lacks."""

    def restated(shape: JsonObject) -> Any:
        if shape.get("not") in ({}, True):  # zod says so that a value cannot be there.
            return False
        shape.pop("uniqueItems", None)
        if not isinstance(name := shape.get("format"), str) or name not in _FORMATS:
            shape.pop("format", None)
        if isinstance(pattern := shape.get("pattern"), str):
            shape["pattern"] = _enforceable_pattern(pattern)
            if name in _ZONED_FORMATS:  # zod's pattern may forbid the zone that these demand.
                del shape["format"]
        for key in _BOUNDS:
            if isinstance(bound := shape.get(key), int | float) and abs(bound) > _LARGEST_BOUND:
                del shape[key]
        for key, plain in _UNEVALUATED.items():
            rest = shape.pop(key, True)
            if rest is not True and shape.keys().isdisjoint(["$ref", "anyOf", "oneOf", "allOf"]):
                shape.setdefault(plain, rest)
        if isinstance(parts := shape.get("allOf"), list):
            _share_properties(parts)
        if "propertyNames" in shape:
            _restate_property_names(shape, alternatives(shape.pop("propertyNames"), schema))
        if _has_optional_properties(shape):  # Their keys cannot be counted.
            shape.pop("minProperties", None)
            shape.pop("maxProperties", None)
        return shape

    return rewritten(schema, restated) or ({"anyOf": [False]} if schema else {})


def _has_optional_properties(shape: JsonObject) -> bool:
    properties, required = shape.get("properties"), shape.get("required")
    required = required if isinstance(required, list) else []
    return isinstance(properties, dict) and any(name not in required for name in properties)


def _share_properties(parts: list[Any]) -> None:
    """zod closes each side of an intersection, and then neither allows the other's properties."""
    objects = [p for p in parts if isinstance(p, dict) and isinstance(p.get("properties"), dict)]
    if all(part.get("additionalProperties") is False for part in objects):
        free = {name: True for part in objects for name in part["properties"]}
        for part in objects:
            part["properties"] = free | part["properties"]


def _restate_property_names(shape: JsonObject, names: list[JsonObject]) -> None:
    if "patternProperties" in shape or not isinstance(shape.get("properties", {}), dict):
        return
    values = shape.get("additionalProperties", True)
    listed = [listed_strings(option) for option in names]
    if all(listed):
        known = shape.get("properties", {})
        keys = itertools.chain.from_iterable(listed)
        shape.update(
            properties={key: known.get(key, values) for key in keys}, additionalProperties=False
        )
    elif len(names) == 1 and isinstance(pattern := names[0].get("pattern"), str):
        patterns = {_enforceable_pattern(pattern): values}
        shape.update(patternProperties=patterns, additionalProperties=False)


def listed_strings(shape: JsonObject) -> list[str]:
    values = [shape["const"]] if "const" in shape else shape.get("enum")
    return [v for v in values if isinstance(v, str)] if isinstance(values, list) else []


def regex_parts(pattern: str) -> Iterator[str]:
    """Cut a pattern into escapes, classes, counts and single characters."""
    return (part[0] for part in _REGEX_PART.finditer(pattern))


def _enforceable_pattern(pattern: str) -> str:
    """Return a pattern that a finite automaton can match, and that allows at least as much."""
    if _SURROGATE.search(pattern):  # It counts in UTF-16, as JavaScript does.
        return ""
    kept, depth = [], 0
    for part in regex_parts(pattern):
        if depth or _LOOK_AROUND.fullmatch(part):
            depth += part.startswith("(") - (part == ")")
        elif _BACK_REFERENCE.fullmatch(part):
            return ""
        elif part.startswith("["):
            kept.append(_in_rusts_syntax(part))
        else:
            kept.append(_RESPELT.get(part, part))
    return "".join(kept)


def _in_rusts_syntax(members: str) -> str:
    """Escape what stands for itself in JavaScript's classes, such as the dash in [\\w-.]."""
    if members == "[^]":
        return r"[\s\S]"

    def respelt(found: re.Match[str]) -> str:
        return r"\x00" if found[0] == r"\0" else found["escape"] or f"\\{found[0]}"

    return "[" + _LOOSE_IN_CLASS.sub(respelt, members[1:])
