"""Writes reference.md from the flags and metrics that the source declares: python -m docs.build"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from msgspec.structs import fields
from prometheus_client import CollectorRegistry
from prometheus_client.core import Metric
from typer.main import get_command

from kvferry.cli.app import app
from kvferry.cli.flags import cluster_signature
from protocol.cluster import ROLES, RoleSettings
from protocol.config import EngineConfig, HandoffConfig, ReuseConfig, TransportConfig
from protocol.status import WorkerStatus
from router.config import RouterConfig
from router.metrics import Metrics
from worker.metrics import TRANSPORT_FIGURES, StatusCollector

PAGE = Path(__file__).with_name("reference.md")
TEMPLATE = """\
# Flags and metrics

`python -m docs.build` writes this page from the source. Other commands explain theirs in `--help`.

## Flags

These belong to `kvferry serve` and `kvferry controller`. Defaults are in parentheses.

{cluster}

Each of these also has a form for one role, which wins, as in `--decode-max-num-seqs`:

{roles}

## Metrics

A router's names start with `kvferry_router_`:

{router}

A worker's start with `kvferry_worker_`. A prompt that is handed off counts in both roles.

{worker}
"""
_PARAMETERS = cluster_signature().parameters
# A flag that is left out takes its default from the part that it configures.
_PART_DEFAULTS = {
    field.name: field.default
    for part in (EngineConfig, TransportConfig, HandoffConfig, ReuseConfig, RouterConfig)
    for field in fields(part)
}


def _flag(option: Any) -> str:
    name, default = option.opts[0], option.default
    if default is None:
        default = _PART_DEFAULTS.get(option.name)
    kind = get_args(_PARAMETERS[option.name].annotation)[0]
    if get_origin(kind) is Literal:
        name += " " + "|".join(get_args(kind))
    if default is True:
        shown = f" (on, unless `{option.secondary_opts[0]}`)"
    elif default and isinstance(default, int | float):
        shown = f" ({default:.12g})"
    else:
        shown = f" ({default})" if default and isinstance(default, str) else ""
    variable = f" It is also read from `{option.envvar}`." if option.envvar else ""
    return f"- `{name}`{shown}: {option.help}{variable}"


def _series(family: Metric, labels: Any) -> str:
    name = family.name.split("_", 2)[2] + ("_total" if family.type == "counter" else "")
    braces = "{" + ",".join(labels) + "}" if labels else ""
    return f"- `{name}{braces}`: {family.documentation.rstrip('.')}."


def _router_series(registry: CollectorRegistry) -> Iterator[str]:
    # A series has no sample until it is used, so only its collector knows its labels.
    for collector in registry._collector_to_names:
        for family in collector.collect():
            yield _series(family, getattr(collector, "_labelnames", ()))


def _worker_series() -> Iterator[str]:
    status = WorkerStatus(id="decode-0", role="decode", state="ready", drafted_steps=1)
    collector = StatusCollector(lambda: status, lambda: dict.fromkeys(TRANSPORT_FIGURES, 0))
    for family in collector.collect():
        yield _series(family, family._labelnames)


def render() -> str:
    serve: Any = get_command(app).commands["serve"]
    shared = RoleSettings.__struct_fields__
    for_one_role = {f"{role}__{name}" for role in ROLES for name in shared}
    options = [p for p in serve.params if p.opts[0].startswith("--") and p.name not in for_one_role]
    return TEMPLATE.format(
        cluster="\n".join(_flag(option) for option in options if option.name not in shared),
        roles="\n".join(_flag(option) for option in options if option.name in shared),
        router="\n".join(_router_series(Metrics().registry)),
        worker="\n".join(_worker_series()),
    )


if __name__ == "__main__":
    PAGE.write_text(render())
