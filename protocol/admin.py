"""Commands that change or inspect a cluster. They travel as JSON, directly or through a router."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Literal

from msgspec import DecodeError, Meta, Struct, json

from protocol.config import Role
from protocol.errors import ConfigError

SECRET_VARIABLE = "KVFERRY_SECRET"
API_KEY_VARIABLE = "KVFERRY_API_KEY"
ADMIN_PREFIX = "/admin/"
ADMIN_HEADER = "X-Kvferry-Admin"
USER_HEADER = "X-Kvferry-User"

AdminAction = Literal["scale", "drain", "bundle"]
# A relay takes a command's JSON to the controller, and returns the answer's JSON. It raises
# ConfigError if the controller refuses, and another KvferryError if it does not answer in time.
Relay = Callable[[AdminAction, bytes], Awaitable[bytes]]


class Scale(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Resizes the pools. A pool that is not named keeps its size."""

    prefill: Annotated[int, Meta(ge=0)] | None = None
    decode: Annotated[int, Meta(ge=1)] | None = None


class Drain(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Drains and replaces one worker, or all the workers of one node."""

    worker: str | None = None  # This is a worker's id.
    node: str | None = None  # This is a node's address.
    undo: bool = False  # This lets the node take workers again.


class Accepted(Struct, frozen=True, kw_only=True):
    """The answer to Scale and Drain, which is sent before the work is done."""

    sizes: dict[Role, int]
    draining: list[str] = []  # These are the ids of the workers that a Drain removes.
    notes: list[str] = []


def parse_command(action: AdminAction, body: bytes) -> Scale | Drain:
    try:
        return json.decode(body, type=Scale) if action == "scale" else json.decode(body, type=Drain)
    except (DecodeError, UnicodeDecodeError) as error:
        raise ConfigError(f"that is no {action} command: {error}") from None
