"""Declares tools as gpt-oss learnt to read them: as TypeScript types, with comments.

The text follows openai-harmony's, odd spacing included. That library does not read `anyOf`, `$ref`,
`const` or an `enum` without a type, all of which pydantic and zod emit. Here they are spelt out.
"""

from collections.abc import Iterator
from typing import Any

import msgspec

from router.text.conversation import JsonObject
from router.text.json_schema import resolve

# References may multiply a schema, so each tool's may bring in this many bytes of it in all.
REFERENCED_BYTES = 16 << 10
_SCALARS = {"string": "string", "number": "number", "integer": "number", "boolean": "boolean"}


def compact_json(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def declare_functions(functions: list[JsonObject]) -> str:
    lines = ["# Tools\n\n## functions\n\nnamespace functions {\n"]
    for function in functions:
        lines += (f"// {line}" for line in (function.get("description") or "").splitlines())
        schema = function.get("parameters") or {}
        takes_any = any(map(schema.get, ("properties", "oneOf", "anyOf", "$ref")))
        parameter = f"_: {_Types(schema).spell(schema, '')}" if takes_any else ""
        lines.append(f"type {function['name']} = ({parameter}) => any;\n")
    return "\n".join([*lines, "} // namespace functions"])


class _Types:
    """Spells the types within one tool's schema. A keyword of the wrong type is passed over."""

    def __init__(self, root: JsonObject) -> None:
        self._root = root
        self._room = REFERENCED_BYTES
        self._expanding: list[str] = []

    def spell(self, schema: Any, indent: str) -> str:
        match schema:
            case {"oneOf": list(variants)}:
                return "".join(
                    "\n" + self._variant(each, indent, _description(each), _default(each, True))
                    for each in variants
                )
            case {"type": list(names)} if names:
                return " | ".join("number" if name == "integer" else str(name) for name in names)
            case {"properties": dict()}:
                return self._object(schema, indent)
            case {"$ref": str(reference)}:
                return self._referenced(reference, indent)
            case {"anyOf": list(variants)} if variants and schema.get("type", "object") == "object":
                return " | ".join(
                    "null" if each == {"type": "null"} else self.spell(each, indent)
                    for each in variants
                )
            case {"type": "object"}:
                return self._object(schema, indent)
            case {"type": "array", "items": {"anyOf": _} as items}:
                return f"({self.spell(items, indent)})[]"
            case {"type": "array", "items": items}:
                return f"{self.spell(items, indent)}[]"
            case {"type": "array"}:
                return "Array<any>"
            case {"const": value}:
                return compact_json(value)
            case {"enum": list(values)} if values and "type" not in schema:
                return " | ".join(map(compact_json, values))
            case {"type": "string", "enum": list(values)}:
                return " | ".join(f'"{v}"' for v in values if isinstance(v, str)) or "string"
            case {"type": str(name)}:
                return _SCALARS.get(name, "any")
        return "any"

    def _referenced(self, reference: str, indent: str) -> str:
        if self._room < 0 or reference in self._expanding:
            return "any"
        target = resolve(reference, self._root)
        self._room -= len(compact_json(target))
        if self._room < 0:
            return "any"
        self._expanding.append(reference)
        spelt = self.spell(target, indent)
        self._expanding.pop()
        return spelt

    def _object(self, schema: JsonObject, indent: str) -> str:
        about, properties = _description(schema), schema.get("properties")
        required = {name for name in _listed(schema, "required") if isinstance(name, str)}
        lines = ["{"] if about is None else [f"{indent}// {about}", "{"]
        for name, member in properties.items() if isinstance(properties, dict) else ():
            label = f"{indent}{name}{'' if name in required else '?'}:"
            lines += self._property(label, member if isinstance(member, dict) else {}, indent)
        return "\n".join([*lines, f"{indent}}}"])

    def _property(self, label: str, schema: JsonObject, indent: str) -> Iterator[str]:
        about, default, variants = _description(schema), _default(schema), _listed(schema, "oneOf")
        examples = [f'- "{e}"' for e in _listed(schema, "examples") if isinstance(e, str)]
        examples = ["Examples:", *examples] if _listed(schema, "examples") else []
        if isinstance(title := schema.get("title"), str):
            yield f"{indent}// {title}\n{indent}//"
        if not variants:
            yield from _comments([about, *examples], indent)
            note = "" if default is None else f" // {default}"
            yield f"{label} {self._nullable(schema, indent + '    ')},{note}"
            return
        above = None if about == _description(variants[0]) else about
        yield from _comments([*examples, above, default], indent)
        yield label
        for index, variant in enumerate(variants):
            own = _description(variant)
            is_said = own == about or (index == 0 and above is not None)
            yield self._variant(variant, indent, None if is_said else own, _default(variant))
        yield f"{indent},"

    def _variant(self, schema: Any, indent: str, *notes: str | None) -> str:
        given = [note for note in notes if note is not None]
        comment = f" // {' '.join(given)}" if given else ""
        return f"{indent} | {self._nullable(schema, indent + '   ')}{comment}"

    def _nullable(self, schema: Any, indent: str) -> str:
        spelt = self.spell(schema, indent)
        is_nullable = isinstance(schema, dict) and schema.get("nullable") is True
        return f"{spelt} | null" if is_nullable and "null" not in spelt else spelt


def _comments(texts: list[str | None], indent: str) -> Iterator[str]:
    return (f"{indent}// {text}" for text in texts if text is not None)


def _listed(schema: JsonObject, key: str) -> list[Any]:
    return value if isinstance(value := schema.get(key), list) else []


def _description(schema: Any) -> str | None:
    match schema:
        case {"description": str(text)}:
            return text
    return None


def _default(schema: Any, quote_enums: bool = False) -> str | None:
    match schema:
        case {"default": str(text)} if not _listed(schema, "enum"):
            return f'default: "{text}"'
        case {"default": str(text)} if not quote_enums:
            return f"default: {text}"
        case {"default": value}:
            return f"default: {compact_json(value)}"
    return None
