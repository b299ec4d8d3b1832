"""What `kvferry status --bundle` exports. It holds no prompts, since workers never log tokens.

- `versions`, `settings`, `cordoned`, `workers`: The controller's versions and settings, the
  cordoned nodes, and all of `/v1/cluster`.
- `ranks`: For each running rank: its process's state, its threads' Python stacks, and its last
  output.
- `incidents`: The same for failed workers, taken before they were removed, with the reason and the
  exit signal or status.

Stacks and output are cut to 16 KiB each. The last 16 incidents are kept, and at most three for one
place, among them its first. A failed rank gives its stacks even if it is stopped, or stuck in C
with the interpreter's lock, though not from an uninterruptible system call. One that crashes prints
them in its output. Nothing is left of a rank whose node or Ray actor was lost.

Workers log no prompt and no answer. The bundle leaves out the API key and the values of `--env`. A
rank's output hides the cluster's secret, and the value of any variable with TOKEN, SECRET, KEY,
PASSW, CREDENTIAL or PROXY in its name, if it has six or more characters and is not a number. Paths,
addresses and request ids remain.
"""

import re
from collections.abc import Mapping
from datetime import datetime, timezone
from typing import Any

import msgspec
from msgspec import Struct

from deploy.runtime.messages import CrashReport
from protocol.cluster import ROLES, ClusterConfig
from protocol.status import WorkerStatus

HIDDEN = "[hidden]"
MOST_INCIDENTS = 16
_MOST_FOR_A_SLOT = 3
_SECRET_NAME = re.compile("TOKEN|SECRET|KEY|PASSW|CREDENTIAL|PROXY", re.IGNORECASE)
_SHORTEST_SECRET = 6


class Incident(Struct, frozen=True, kw_only=True):
    """The record of one worker's failure."""

    time: str
    worker: WorkerStatus  # Its `detail` is the reason.
    ranks: list[CrashReport]

    @classmethod
    def now(cls, worker: WorkerStatus, ranks: list[CrashReport]) -> "Incident":
        return cls(time=timestamp(), worker=worker, ranks=ranks)

    @property
    def slot(self) -> str:
        return self.worker.id.rpartition("-")[0]


class Bundle(Struct, frozen=True, kw_only=True):
    """A snapshot of a cluster and its past failures, for a bug report."""

    time: str
    versions: dict[str, str]
    settings: dict[str, Any]
    cordoned: list[str]
    workers: list[WorkerStatus]
    ranks: dict[str, list[CrashReport]]  # These are the running workers' ranks, by worker id.
    incidents: list[Incident]


def remember(incidents: list[Incident], new: Incident) -> list[Incident]:
    """Add an incident to the bounded list.

    A crash loop keeps its first failure, which is often the cause, and does not push out the
    failures of other slots.
    """
    same = [incident for incident in incidents if incident.slot == new.slot]
    dropped = same[1] if len(same) >= _MOST_FOR_A_SLOT else None
    return [*(incident for incident in incidents if incident is not dropped), new][-MOST_INCIDENTS:]


def public_settings(config: ClusterConfig) -> dict[str, Any]:
    settings = msgspec.to_builtins(config)
    del settings["api_key"], settings["admin_key"]
    for section in (settings, *(settings[role] for role in ROLES)):
        section["env"] = dict.fromkeys(section["env"], HIDDEN)
    return settings


def secrets_in(environment: Mapping[str, str]) -> list[str]:
    named = (value for name, value in environment.items() if _SECRET_NAME.search(name))
    return [value for value in named if len(value) >= _SHORTEST_SECRET and not value.isdecimal()]


def hide(text: str, secrets: list[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, HIDDEN)
    return text


def timestamp() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")
