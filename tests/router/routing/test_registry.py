"""A registry that follows changes ends up like one that is given the last state alone."""

from types import SimpleNamespace
from unittest import mock

import pytest
from msgspec.structs import replace

from protocol.status import Membership, PairStatus, WorkerStatus
from router.routing.registry import WorkerRegistry

PREFILL = WorkerStatus(id="p", role="prefill", state="ready")
DECODE = WorkerStatus(
    id="d", role="decode", state="ready", pairs=[PairStatus(peer="p", healthy=True)]
)


def view_after(*decodes):
    link = SimpleNamespace(up=True, close=lambda: None)
    registry = WorkerRegistry(lambda *_: link, mock.Mock(), mock.Mock(), lambda: 1.0)
    for decode in decodes:
        registry.update(Membership(workers=[PREFILL, decode]))
    return (
        registry.ready,
        [(load.id, load.foreign_sequences) for load in registry.decodes],
        {rail: [load.id for load in loads] for rail, loads in registry.holders.items()},
        registry.membership,
    )


@pytest.mark.parametrize(
    "change",
    [
        {"running": 3},
        {"id": "other"},
        {"state": "draining"},
        {"pairs": []},
        {"protocol": 2},
        {"min_fetch_tokens": 256},
    ],
)
def test_new_figures_and_all_other_changes_arrive(change):
    changed = replace(DECODE, **change)
    assert view_after(DECODE, changed) == view_after(changed) != view_after(DECODE)
