"""The rig, in front of workers whose ranks are processes of their own."""

import contextlib

from tests.support.groups import running_groups
from tests.worker.rig import HANDOFF, Rig


class Scheduler:
    """Gives the rig a scheduler in another process."""

    frozen = True  # the rig need not turn it

    def __init__(self, rank, name):
        self._rank, self.id = rank, name

    @property
    def status(self):
        return self._rank.status()


def look_at(rig, groups):
    rig.nodes = [
        Scheduler(group.ranks[status.dp_rank * status.tp], status.id)
        for group in groups
        for status in group.status().schedulers
    ]


@contextlib.contextmanager
def ranks(folder, prefill, decode, **settings):
    """Gives a rig that plays the router, and the two workers. Each one's size is (tp, dp)."""
    settings = {"handoff": HANDOFF, "max_num_batched_tokens": 40, **settings}
    with running_groups(folder, prefill, decode, **settings) as groups, Rig(folder, 0, 0) as rig:
        look_at(rig, groups)
        yield rig, *groups
