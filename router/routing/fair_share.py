"""Shares the cluster among tenants, by the tokens that each has had computed of late.

The queue serves the tenant with the least usage first. That alone would leave a quiet tenant
waiting for a flood's answers to end, and for its prompts to be computed. So the busiest tenants
also *yield*: they leave some room on each worker free, and come last in its scheduler.

A tenant's usage is its recent uncached prompt tokens, plus twice its answers' tokens, over its
weight. It halves every 10 s. A tenant yields while it has half of the busiest one's usage or more,
or half of the places in the decode workers' batches:

- It leaves a sixteenth of each decode worker's batch and pool free, even while the others are idle.
- On both workers it comes after other tenants, and is preempted first.
- While others' prompts keep arriving, its steps are cut to half of such a prompt, or 512 tokens.

No tenant may hold more of the router's queue, or of `--max-buffered-bytes`, than is still free. So
one alone gets half.

`priority` is vLLM's: a lower number is served first, and preempted last. It takes no place from a
request that is running. Among several tenants it orders only a tenant's own queue, and on workers a
negative one counts as 0.

A step is never interrupted, so prompts far shorter than 512 tokens can wait more than twice as
long.
"""

from collections import defaultdict
from dataclasses import dataclass

from protocol.requests import YIELDING_PRIORITY

DEFAULT_TENANT = "default"
HALF_LIFE_S = 10.0
# These are the costs of a request, and of a token of its answer, in uncached prompt tokens.
REQUEST_COST, ANSWER_TOKEN_COST = 64, 2
# A tenant yields once it has this share of the busiest one's usage, or of the batches' places.
YIELDING_SHARE = 0.5


@dataclass(eq=False, slots=True)
class Account:
    """What one tenant has had of the cluster."""

    weight: float = 1.0
    tokens: float = 0.0  # This is a decaying sum of its costs.
    running: int = 0  # It has this many requests on workers.

    @property
    def usage(self) -> float:
        return self.tokens / self.weight


class FairShare:
    """Keeps each tenant's Account, and says who must yield."""

    def __init__(self, now: float) -> None:
        self.accounts: defaultdict[str, Account] = defaultdict(Account)
        self.shared = False  # There are several tenants.
        self._decayed_at = now
        self._highest_usage = 0.0
        self._places = 0

    def set_weights(self, weights: dict[str, float]) -> None:
        self.shared = len(weights) > 1
        for name, weight in weights.items():
            self.accounts[name].weight = weight

    def tick(self, now: float, places: int) -> None:
        """Let past usage fade. `places` is the size of all decode workers' batches together."""
        factor = 0.5 ** ((now - self._decayed_at) / HALF_LIFE_S)
        for account in self.accounts.values():
            account.tokens *= factor
        self._highest_usage = max((each.usage for each in self.accounts.values()), default=0.0)
        self._decayed_at, self._places = now, places

    def started(self, account: Account, uncached_tokens: int) -> None:
        account.running += 1
        account.tokens += REQUEST_COST + uncached_tokens
        self._highest_usage = max(self._highest_usage, account.usage)

    def yields(self, account: Account) -> bool:
        return self.shared and (
            account.usage >= YIELDING_SHARE * self._highest_usage
            or account.running >= YIELDING_SHARE * self._places > 0
        )

    def worker_priority(self, asked: int, yields: bool) -> int:
        """Return a request's priority on its workers. It cannot ask to pass other tenants."""
        lowest = 0 if self.shared else -YIELDING_PRIORITY
        return min(max(asked, lowest), YIELDING_PRIORITY - 1) + yields * YIELDING_PRIORITY
