"""Commands that change or inspect a cluster. They travel as JSON, directly or through a router."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Literal, TypeVar

from msgspec import DecodeError, Meta, Struct, json

from protocol.config import Role
from protocol.errors import ConfigError

SECRET_VARIABLE = "KVFERRY_SECRET"
API_KEY_VARIABLE = "KVFERRY_API_KEY"
ADMIN_KEY_VARIABLE = "KVFERRY_ADMIN_KEY"
ADMIN_PREFIX = "/admin/"
ADMIN_HEADER = "X-Kvferry-Admin"
USER_HEADER = "X-Kvferry-User"

AdminAction = Literal["scale", "drain", "bundle"]
WorkerAction = Literal["reset_prefix_cache", "profile"]  # A router takes these to the workers.
# A worker has this long to answer one of those, beyond the time that a profile lasts.
WORKER_ANSWER_S = 120.0
# A relay takes a command's JSON to the controller, and returns the answer's JSON. It raises
# ConfigError if the controller refuses, and another KvferryError if it does not answer in time.
Relay = Callable[[AdminAction, bytes], Awaitable[bytes]]


class Scale(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Resizes the pools. A pool that is not named keeps its size."""

    prefill: Annotated[int, Meta(ge=0)] | None = None
    decode: Annotated[int, Meta(ge=1)] | None = None


class Drain(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Drains and replaces one worker, or all the workers of one node."""

    worker: str | None = None  # This is a worker's id, or its name on the dashboards.
    node: str | None = None  # This is a node's address.
    undo: bool = False  # This lets the node take workers again.


class ResetPrefixCache(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Empties the prefix cache of one worker, or of all. The answer is a CacheWasReset."""

    worker: str | None = None


class CacheWasReset(Struct, frozen=True, kw_only=True):
    """The answer to ResetPrefixCache, which is sent once the caches are empty."""

    workers: list[str]


class Profile(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Profiles a worker until the first of two limits. The answer is a gzipped Chrome trace."""

    worker: str
    steps: Annotated[int, Meta(ge=1, le=1000)] = 20
    seconds: Annotated[float, Meta(gt=0, le=60)] = 10.0


class Accepted(Struct, frozen=True, kw_only=True):
    """The answer to Scale and Drain, which is sent before the work is done."""

    sizes: dict[Role, int]
    draining: list[str] = []  # These are the ids of the workers that a Drain removes.
    notes: list[str] = []


Command = TypeVar("Command", bound=Struct)


def parse_command(action: AdminAction, body: bytes) -> Scale | Drain:
    return parse_as(Scale, action, body) if action == "scale" else parse_as(Drain, action, body)


def parse_as(kind: type[Command], action: str, body: bytes) -> Command:
    try:
        return json.decode(body, type=kind)
    except (DecodeError, UnicodeDecodeError) as error:
        raise ConfigError(f"that is no {action} command: {error}") from None
