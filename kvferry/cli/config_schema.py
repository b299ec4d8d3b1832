"""`kvferry schema`."""

import json
from typing import Any

import msgspec

from kvferry.config_file import VERSION
from protocol.cluster import ROLES, ClusterConfig, PoolConfig

# A number may be quoted, and may have a unit.
_NUMERALS = r"^\s*[-+]?[0-9.][0-9._eE+-]*\s*[A-Za-z]*\s*$"


def schema() -> None:
    """Print the JSON schema of the file that --config takes."""
    print(json.dumps(config_schema(), indent=2))


def config_schema() -> dict[str, Any]:
    _, structs = msgspec.json.schema_components([ClusterConfig, PoolConfig])
    cluster, pool = (
        {name: _setting(setting) for name, setting in structs[kind]["properties"].items()}
        for kind in ("ClusterConfig", "PoolConfig")
    )
    for role in ROLES:
        forms = [{"$ref": "#/$defs/pool"}, pool["workers"]]
        cluster[role] = {"description": cluster[role]["description"], "anyOf": forms}
    version = {"description": "The version of this format.", "enum": [*range(1, VERSION + 1)]}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "A kvferry cluster",
        **_section({"version": version} | cluster),
        "$defs": {"pool": _section(pool)},
    }


def _section(settings: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "additionalProperties": False, "properties": settings}


def _setting(strict: dict[str, Any]) -> dict[str, Any]:
    """Widen msgspec's schema of a setting to the usual ways of writing it."""
    forms = [form for form in strict.get("anyOf", []) if form.get("type") != "null"]
    setting = {key: value for key, value in strict.items() if key != "anyOf" and value is not None}
    setting |= forms[0] if forms else {}
    if "enum" in setting:
        return setting | {"enum": [*setting["enum"], None]}
    if "additionalProperties" in setting:
        setting["additionalProperties"] = {"type": ["string", "number", "boolean"]}
    if setting.get("type") in ("integer", "number"):
        return setting | {"type": [setting["type"], "string", "null"], "pattern": _NUMERALS}
    return setting | {"type": [setting.get("type"), "null"]}
