"""The fields that ask for structured output: OpenAI's, and vLLM's new and old ones."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from router.api.body_json import check_nesting
from router.api.schema import Strict
from router.errors import invalid
from router.text.conversation import Constraint, JsonObject
from router.text.large_json import read_object

Choices = Annotated[list[str], Meta(min_length=1)]
KINDS: tuple[Literal["json", "regex", "choice", "grammar"], ...]
KINDS = "json", "regex", "choice", "grammar"


class JsonSchema(Strict):
    """The schema that structured output must match."""

    schema: JsonObject | None = None
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(Strict):
    """Whether the answer is free text, any JSON object, or JSON of a schema."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def constraints(self) -> list[Constraint]:
        if self.type != "json_schema":
            return [Constraint("json_object")] if self.type == "json_object" else []
        if self.json_schema is None or self.json_schema.schema is None:
            raise invalid("response_format.json_schema.schema", "is required")
        return [Constraint("json", self.json_schema.schema)]


class StructuredOutputs(Strict):
    """vLLM's ways to constrain an answer, of which a request gives one."""

    json: str | JsonObject | None = None
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None
    json_object: bool | None = None
    # These change nothing here: there is one back end, and JSON never has free white space.
    disable_fallback: bool | None = None
    disable_any_whitespace: bool | None = None

    def constraints(self) -> list[Constraint]:
        found = named_constraints(self, "", "structured_outputs.")
        if self.json_object:
            found.append(Constraint("json_object", field="structured_outputs.json_object"))
        if not found:
            raise invalid("structured_outputs", f"needs one of {', '.join(KINDS)} and json_object")
        return found


def named_constraints(holder: Strict, prefix: str, path: str = "") -> list[Constraint]:
    """Return a constraint for each field that is set, and is named `prefix` and then its kind."""
    found = []
    for kind in KINDS:
        if (value := getattr(holder, prefix + kind)) is not None:
            field = path + prefix + kind
            is_text = kind == "json" and isinstance(value, str)
            found.append(Constraint(kind, _schema_in(value, field) if is_text else value, field))
    return found


def only_constraint(found: list[Constraint]) -> Constraint | None:
    if len(found) > 1:
        raise invalid(found[1].field, f"cannot go with {found[0].field}: give one constraint")
    return found[0] if found else None


def _schema_in(text: str, field: str) -> Any:
    try:
        schema = read_object(text)
    except (ValueError, RecursionError):
        raise invalid(field, "must be a JSON schema, or a string that holds one") from None
    check_nesting(schema, field)
    return schema
