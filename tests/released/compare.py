"""Finds what a release had that is now gone or changed. Additions are never reported."""

# These defaults became unset on purpose. A value that the user gives keeps its meaning.
UNSET_DEFAULTS = (
    "/min_remote_tokens",
    "/--min-remote-tokens",
    "/bench/--endpoint",  # It follows the data set, and the earlier ones keep /v1/completions.
)
_LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")


def lost(old, new, path=""):
    """Lists the values of `old` that `new` does not hold in the same place."""
    if isinstance(old, dict) and isinstance(new, dict):
        problems = [f"{path}/{key} is gone" for key in old if key not in new]
        pairs = [(key, old[key], new[key]) for key in old if key in new]
    elif isinstance(old, list) and isinstance(new, list | tuple) and len(old) == len(new):
        problems, pairs = [], zip(range(len(old)), old, new, strict=True)
    elif old == new and isinstance(old, bool) == isinstance(new, bool):
        return []
    else:
        return [f"{path} was {old!r}, and is {new!r}"]
    return problems + [found for key, a, b in pairs for found in lost(a, b, f"{path}/{key}")]


def narrowed(old_schema, new_schema):
    """Lists what one JSON schema accepted and the other does not, and the defaults that changed.

    Two keywords are our own: `order` names the positional arguments, and `facts` holds any
    other values that must stay.
    """
    entered = set()

    def compare(old, new, path):
        if (key := (id(old), id(new))) in entered:  # A type may contain itself.
            return []
        entered.add(key)
        problems = []
        unset = path.endswith(UNSET_DEFAULTS) and new.get("default") is None
        if "default" in old and not unset:
            problems += lost(old["default"], new.get("default"), f"{path}: the default")
        for form in _forms(old, old_schema):
            rivals = [rival for rival in _forms(new, new_schema) if _same_type(form, rival)]
            gone = [f"{path} no longer takes the type {form.get('type', 'any')}"]
            problems += min((compare_form(form, r, path) for r in rivals), key=len, default=gone)
        entered.remove(key)
        return problems

    def compare_form(old, new, path):
        problems = [f"{path} {problem}" for problem in _stricter_rules(old, new)]
        problems += lost(old.get("facts", {}), new.get("facts", {}), path)
        before, now = _parts(old), _parts(new)
        for name, part in before.items():
            if name in now:
                problems += compare(part, now[name], f"{path}/{name}")
            elif name in old.get("properties", {}):
                problems.append(f"{path}/{name} is gone")
        return problems

    return compare(old_schema, new_schema, "")


def _forms(schema, root):
    """Lists the alternatives that a schema allows, each with one type and no reference."""
    if "$ref" in schema:
        _, section, name = schema["$ref"].split("/")
        return _forms(root[section][name], root)
    if "anyOf" in schema:
        return [form for option in schema["anyOf"] for form in _forms(option, root)]
    if isinstance(schema.get("type"), list):
        return [schema | {"type": name} for name in schema["type"]]
    return [schema]


def _same_type(old, new):
    types = old.get("type"), new.get("type")
    return types[1] in (None, types[0]) or types == ("integer", "number")


def _parts(form):
    unnamed = {key: form.get(key) for key in ("items", "additionalProperties")}
    unnamed |= dict(enumerate(form.get("prefixItems", [])))
    return form.get("properties", {}) | {k: v for k, v in unnamed.items() if isinstance(v, dict)}


def _stricter_rules(old, new):
    for bound in (*_LOWER_BOUNDS, *_UPPER_BOUNDS):
        sign = 1 if bound in _LOWER_BOUNDS else -1
        if bound in new and (bound not in old or sign * new[bound] > sign * old[bound]):
            yield f"has the stricter {bound} {new[bound]}"
    if "enum" in new:
        for value in old.get("enum", ["any value"]):
            if value not in new["enum"]:
                yield f"no longer takes {value!r}"
    if new.get("pattern") not in (None, old.get("pattern")):
        yield f"must now match {new['pattern']}"
    for name in sorted({*new.get("required", [])} - {*old.get("required", [])}):
        yield f"now requires {name}"
    if new.get("additionalProperties") is False and old.get("additionalProperties") is not False:
        yield "now refuses unknown names"
    if (order := old.get("order", [])) != new.get("order", [])[: len(order)]:
        yield f"no longer begins with the positional arguments {order}"
