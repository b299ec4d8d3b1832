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

Action = Literal["scale", "drain", "bundle"]
# Takes a command's JSON to the controller, and brings back the answer's. It raises ConfigError
# if the controller refuses, and another KvferryError if it cannot be reached in time.
Relay = Callable[[Action, bytes], Awaitable[bytes]]


class Scale(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A pool that is not named keeps its size."""

    prefill: Annotated[int, Meta(ge=0)] | None = None
    decode: Annotated[int, Meta(ge=1)] | None = None


class Drain(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    worker: str | None = None  # its id
    node: str | None = None  # an address, for all of the workers there
    undo: bool = False  # lets the node take workers again


class Accepted(Struct, frozen=True, kw_only=True):
    """The answer to both, which comes before the work is done."""

    sizes: dict[Role, int]
    draining: list[str] = []  # the ids of those that a Drain removes
    notes: list[str] = []


def parse_command(action: Action, body: bytes) -> Scale | Drain:
    try:
        return json.decode(body, type=Scale) if action == "scale" else json.decode(body, type=Drain)
    except (DecodeError, UnicodeDecodeError) as error:
        raise ConfigError(f"that is no {action} command: {error}") from None
