"""Makes a flag of every setting in ClusterConfig, so that the two cannot drift apart."""

import functools
import inspect
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, cast

import msgspec
import msgspec.inspect as types
import typer
from typer.core import TyperCommand

from kvferry.config_file import TOKEN_COUNTS, overlay, parse_list, parse_number, read_config
from kvferry.from_vllm.arguments import split_arguments
from kvferry.from_vllm.translation import Translation
from protocol.admin import ADMIN_KEY_VARIABLE, API_KEY_VARIABLE
from protocol.cluster import (
    ROLES,
    ClusterConfig,
    PoolConfig,
    RoleSettings,
    flag_name,
    parse_cluster_config,
)
from protocol.errors import ConfigError

_VARIABLES: dict[tuple[str, ...], str] = {
    ("api_key",): API_KEY_VARIABLE,
    ("admin_key",): ADMIN_KEY_VARIABLE,
    ("cpu_threads",): "OMP_NUM_THREADS",
}
_SCALARS: dict[type, type] = {
    types.BoolType: bool,
    types.FloatType: float,
    types.IntType: int,
    types.StrType: str,
}
_LISTS = [field.name for field in msgspec.structs.fields(ClusterConfig) if field.default == ()]
_PARALLEL_SIZES = [
    field
    for field in cast(types.StructType, types.type_info(PoolConfig)).fields
    if field.name in ("tp", "dp", "ranks_per_node")
]
_SEPARATOR = "__"  # It joins the parts of a setting's path in a parameter's name.


class TakesVllmFlags(TyperCommand):
    """A command that sets vLLM's flags aside for `cluster_config`, and then parses its own."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        own_flags = {
            flag: not getattr(parameter, "is_flag", False)
            for parameter in self.get_params(ctx)
            for flag in (*parameter.opts, *parameter.secondary_opts)
        }
        ours, ctx.meta["vllm_flags"] = split_arguments(args, own_flags, translation_of(ctx))
        return super().parse_args(ctx, ours)


def translation_of(context: typer.Context) -> Translation:
    return context.meta.setdefault("vllm_translation", Translation())


def cluster_signature(only: Container[str] | None = None) -> inspect.Signature:
    """Build a command's signature. Its `--config` file may hold settings beyond `only`."""
    file = typer.Option("--config", metavar="FILE", help="A YAML file. Flags override it.")
    return inspect.Signature(
        [
            _parameter("context", typer.Context, inspect.Parameter.empty),
            _parameter("config", Annotated[Path | None, file], None),
            *(p for p in _parameters() if only is None or p.name in only),
        ]
    )


def cluster_config(flags: dict[str, Any]) -> ClusterConfig:
    """A flag overrides the file, and the file overrides variables and defaults."""
    flags = dict(flags)
    context, file = flags.pop("context", None), flags.pop("config", None)
    settings = _settings(flags)
    if context:
        vllm = translation_of(context)
        if file:
            settings = overlay(settings, read_config(file, vllm))
        for name, value in context.meta.get("vllm_flags", {}).items():
            settings = overlay(settings, vllm.settings(name, value))
        typed = [n for n in flags if context.get_parameter_source(n).name == "COMMANDLINE"]
        settings = overlay(settings, _settings({name: flags[name] for name in typed}))
    if "model" not in settings:
        raise ConfigError("name a MODEL, or a --config file that sets `model`")
    return parse_cluster_config(settings)


def _settings(flags: dict[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name, value in flags.items():
        path = name.split(_SEPARATOR)
        if isinstance(value, list):
            value = dict(_assignment(flag_name(*path), entry) for entry in value)
        elif name in _LISTS and value is not None:
            value = _list(name, value)
        elif name.endswith("_kwargs") and value is not None:
            value = _json_object(name, value)
        elif name.endswith("_bytes") and value is not None:
            value = _size(name, value)
        if value is not None:
            section = settings.setdefault(path[0], {}) if len(path) > 1 else settings
            section[path[-1]] = value
    return settings


def _size(name: str, text: str) -> float:
    try:
        return parse_number(name, text, int)
    except ValueError as error:
        raise ConfigError(f"{flag_name(name)} {error}") from None


def _list(name: str, text: str) -> list[str]:
    try:
        return parse_list(text)
    except ValueError as error:
        raise ConfigError(f"{flag_name(name)} {error}") from None


def _token_count(name: str, text: str) -> float:
    try:
        return parse_number(name, text, int)
    except ValueError as error:
        raise typer.BadParameter(f"it {error}") from None


def _json_object(name: str, text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict)
    except ValueError:
        raise ConfigError(f"{flag_name(name)} takes a JSON object, not {text}") from None


def _assignment(flag: str, entry: str) -> tuple[str, str]:
    name, equals, value = entry.partition("=")
    if not (name and equals):
        raise ConfigError(f"{flag} takes NAME=VALUE, not {entry}")
    return name, value


def _parameters() -> Iterator[inspect.Parameter]:
    struct = types.type_info(ClusterConfig)
    assert isinstance(struct, types.StructType)
    shared = [field for field in struct.fields if field.name in RoleSettings.__struct_fields__]
    for field in [field for field in struct.fields if field not in shared] + shared:
        kind, about = _described(field.type)
        if field.required:
            argument = typer.Argument(help=about, metavar=field.name.upper())
            yield _parameter(field.name, Annotated[kind, argument], None)
        elif field.name.endswith("_bytes"):
            yield _option((field.name,), str, f"{about} In bytes, or as in 64MiB.", None)
        elif field.name in ROLES:
            yield _option((field.name, "workers"), int, about, PoolConfig().workers)
            for size in _PARALLEL_SIZES:
                yield _option((field.name, size.name), *_described(size.type), size.default)
        else:
            default = None if field.default in (msgspec.NODEFAULT, ()) else field.default
            yield _option((field.name,), kind, about, default)
        if field in shared:
            for role in ROLES:
                yield _option((role, field.name), kind, f"The same, for {role} workers only.", None)


def _option(path: tuple[str, ...], kind: Any, about: str, default: Any) -> inspect.Parameter:
    flag = flag_name(*path)
    counts_tokens = path[-1].endswith(TOKEN_COUNTS)
    option = typer.Option(
        f"{flag}/--no-{flag[2:]}" if kind is bool else flag,
        help=about,
        envvar=_VARIABLES.get(path),
        metavar="NAME=VALUE" if kind == list[str] else "TOKENS" if counts_tokens else None,
        parser=functools.partial(_token_count, path[-1]) if counts_tokens else None,
    )
    return _parameter(_SEPARATOR.join(path), Annotated[kind, option], default)


def _parameter(name: str, annotation: Any, default: Any) -> inspect.Parameter:
    keyword = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, keyword, annotation=annotation, default=default)


def _described(kind: types.Type) -> tuple[Any, str]:
    """Return the type that typer parses, and the setting's description."""
    assert isinstance(kind, types.Metadata) and kind.extra_json_schema, "a setting lacks `about`"
    about, kind = kind.extra_json_schema["description"], kind.type
    if isinstance(kind, types.UnionType):
        kind = next(option for option in kind.types if not isinstance(option, types.NoneType))
    if isinstance(kind, types.LiteralType):
        return Literal[kind.values], about
    if isinstance(kind, types.DictType) and isinstance(kind.value_type, types.AnyType):
        return str, f"{about} Give a JSON object."
    if isinstance(kind, types.DictType):
        return list[str], f"{about} May be repeated."
    if isinstance(kind, types.VarTupleType):
        return str, f"{about} Separate them with commas."
    return _SCALARS.get(type(kind)), about
