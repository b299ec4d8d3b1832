"""Describes the interface of the code that is imported, for the recorder and the tests alike."""

import argparse
import contextlib
import importlib.util
import inspect
import json
import runpy
import urllib.request
from pathlib import Path
from types import UnionType
from typing import Literal, Union, get_args, get_origin
from unittest import mock

import msgspec
import typer
import yaml
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

import kvferry
from tests.released import internals

ROOT = Path(__file__).resolve().parents[2]
CHART = ROOT / "deploy/helm/kvferry"
# Each folder here is named after the commit that wrote it.
RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/flags.json"))


def read(release, name):
    return json.loads((release / f"{name}.json").read_text(encoding="utf-8"))


def plain(value):
    return json.loads(json.dumps(value, default=str))


def flags(command=None):
    """Gives a schema whose properties are the flags, the arguments and the subcommands."""
    command = command or typer.main.get_command(internals.app)
    properties = {name: flags(child) for name, child in getattr(command, "commands", {}).items()}
    required, position = [], 0
    for parameter in command.params:
        names = [*parameter.opts, *parameter.secondary_opts]
        if parameter.param_type_name == "argument":
            names, position = [f"argument {position}"], position + 1
        properties |= dict.fromkeys(names, _flag(command, parameter))
        required += names[:1] if parameter.required else []
    return {"properties": properties, "required": required}


def _flag(command, parameter):
    """Reads the type from the annotation, since typer's own classes change between versions."""
    annotation = inspect.signature(command.callback).parameters[parameter.name].annotation
    kind, option = get_args(annotation)[:2]
    if get_origin(kind) in (Union, UnionType):
        kind = get_args(kind)[0]
    choices = get_args(kind) if get_origin(kind) is Literal else None
    schema = {
        "type": {int: "integer", float: "number", bool: "boolean"}.get(kind, "string"),
        "enum": choices,
        "minimum": option.min,
        "maximum": option.max,
    }
    facts = {"variable": parameter.envvar, "repeats": parameter.multiple or parameter.nargs == -1}
    schema["facts"] = {name: value for name, value in facts.items() if value} or None
    given = {name: value for name, value in schema.items() if value is not None}
    return plain(given | {"default": parameter.default})


def module_flags(module):
    """Gives a schema of the flags of `python -m module`, whose work is not begun."""
    spec = importlib.util.find_spec(module)
    assert spec, f"python -m {module} is gone"
    if spec.submodule_search_locations:
        spec = importlib.util.find_spec(f"{module}.__main__")
        assert spec, f"the package {module} cannot be run"
    source = Path(spec.origin).read_text(encoding="utf-8")
    assert "__main__" in spec.name or '__name__ == "__main__"' in source, f"{module} does nothing"
    if "argparse" not in source:
        return {}
    parsers = []

    def stop(parser, *_):
        parsers.append(parser)
        raise SystemExit

    with (
        mock.patch.object(argparse.ArgumentParser, "parse_known_args", stop),
        contextlib.suppress(SystemExit),
    ):
        runpy.run_path(spec.origin, run_name="__main__")
    properties, required, position = {}, [], 0
    for action in parsers[0]._actions:
        if not (names := action.option_strings):
            names, position = [f"argument {position}"], position + 1
        choices = {"enum": list(action.choices)} if action.choices else {}
        properties |= dict.fromkeys(names, choices | {"facts": {"values": action.nargs}})
        required += names[:1] if action.required and action.nargs != "*" else []
    return {"properties": properties, "required": required}


def python_api():
    return {"properties": {name: _export(getattr(kvferry, name)) for name in kvferry.__all__}}


def _export(value):
    if not inspect.isclass(value):
        return _signature(value) if callable(value) else {"facts": {"callable": False}}
    members = {
        name: _export(member)
        for name, member in inspect.getmembers(value)
        if name in ("__init__", "__enter__", "__exit__") or not name.startswith("_")
        if inspect.isfunction(member) or isinstance(member, property)
    }
    public = [getattr(kvferry, name) for name in kvferry.__all__] + [Exception]
    bases = {base.__name__: True for base in value.__mro__[1:] if base in public}
    return {"properties": members, "facts": {"bases": bases}}


def _signature(function):
    schema = {"properties": {}, "required": [], "order": [], "facts": {"callable": True}}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            schema["facts"][parameter.kind.description] = True
            continue
        required = parameter.default is parameter.empty
        if parameter.kind != parameter.POSITIONAL_ONLY:
            schema["properties"][name] = {} if required else {"default": plain(parameter.default)}
        schema["required"] += [name] if required else []
        schema["order"] += [] if parameter.kind == parameter.KEYWORD_ONLY else [name]
    return schema


def config_keys():
    return json.loads(CliRunner().invoke(internals.app, ["schema"], catch_exceptions=False).stdout)


def schema_of(kinds):
    """Gives a schema with one property for each of the named msgspec types."""
    schemas, definitions = msgspec.json.schema_components(kinds.values())
    return plain({"properties": dict(zip(kinds, schemas, strict=True)), "$defs": definitions})


SCHEMAS = {
    "flags": flags,
    "python-api": python_api,
    "config-keys": config_keys,
    "request-bodies": lambda: schema_of(internals.REQUEST_BODIES),
    "helm-values": lambda: json.loads((CHART / "values.schema.json").read_text()),
    "helm-config": lambda: json.loads((CHART / "config.schema.json").read_text()),
}


def helm_defaults():
    values = yaml.safe_load((CHART / "values.yaml").read_text())
    del values["image"]["rayVersion"]  # It follows the image.
    return values


def fetch(url, body=None, headers=None):
    request = urllib.request.Request(url, body and json.dumps(body).encode(), headers or {})
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(request, timeout=60) as reply:
        return reply.read().decode()


def metrics(url):
    """Gives each metric's type, and the values that the labels of each of its series take."""
    found = {}
    for family in text_string_to_metric_families(fetch(url)):
        for sample in family.samples:
            if not sample.name.endswith("_created"):  # The client library adds these.
                series = found.setdefault(sample.name, {"type": family.type, "labels": {}})
                for label, value in sample.labels.items():
                    values = series["labels"].setdefault(label, {})
                    values |= {} if label == "le" else {value: True}
    return found


def worker_metrics(status):
    with internals.worker_metrics_url(msgspec.convert(status, internals.WorkerStatus)) as url:
        return metrics(url)


def source_text():
    packages = [path.parent for path in ROOT.glob("*/__init__.py") if path.parent.name != "tests"]
    files = (file for package in packages for file in package.rglob("*.py"))
    return "\n".join(file.read_text(encoding="utf-8") for file in files)
