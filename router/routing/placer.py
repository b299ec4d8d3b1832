"""Chooses an attempt's workers, and has it charged to their loads."""

import itertools
import logging
from array import array
from dataclasses import dataclass

from protocol.prefix import PrefixHashes, short_hashes
from protocol.requests import HeldPrefix
from protocol.status import ModelInfo
from router.config import RouterConfig
from router.routing.fair_share import FairShare
from router.routing.generation import Attempt, Dispatch
from router.routing.load import Demand, WorkerLoad
from router.routing.load_tracker import Charge, LoadTracker
from router.routing.poison_guard import PoisonRequestGuard
from router.routing.policy import POLICIES, Closed, Placement, Wait, place
from router.routing.registry import WorkerRegistry
from router.routing.request_metrics import RequestMetrics
from router.routing.request_queue import Reason

logger = logging.getLogger(__name__)

# A new decode worker has this long to pair, before it is given prompts to compute.
PAIRING_S = 30.0


@dataclass
class Placer:
    """Applies the routing policy to the workers that an attempt may use now.

    If a cluster has lost its prefill workers, it falls back to decode workers alone.
    """

    config: RouterConfig
    registry: WorkerRegistry
    guard: PoisonRequestGuard
    metrics: RequestMetrics
    fair_share: FairShare

    def __post_init__(self) -> None:
        self._loads = LoadTracker()
        self._request_ids = itertools.count(1)
        self._unpaired_since = self.registry.clock()

    def tick(self, now: float) -> None:
        """Put off the fallback, unless decode workers are ready and have no prefill worker."""
        if self.registry.ready or not self.registry.decodes:
            self._unpaired_since = now

    def place(
        self, attempt: Attempt, closed: Closed, yields: bool, now: float
    ) -> Dispatch | Reason:
        registry, prompt, model = self.registry, attempt.generation.prompt, self.registry.model
        if not model or not (registry.ready or self._may_fall_back(attempt, now)):
            return Wait.FULL
        with_prefill = registry.ready and not registry.membership.unified
        if not (candidates := self.guard.candidates(attempt, with_prefill, now)):
            return Wait.SUSPECT
        decodes, prefills = candidates
        batch = None if attempt.is_retry else attempt.generation.batch
        if batch and batch in closed:
            return batch
        full = batch.full_workers(attempt) if batch else None
        if batch and full and not (decodes := [load for load in decodes if load.id not in full]):
            return batch
        tokens = len(prompt.token_ids) + len(attempt.emitted)
        # The logprobs of a prompt need every token of it computed, so no cache helps then.
        hashes = prompt.hashes if prompt.sampling.prompt_logprobs is None else ()
        # A worker that has just failed the request is not asked for its pages, unless it drains.
        left = registry.workers.get(attempt.avoid or "")
        drained = left is not None and bool(left.draining_since)
        if drained and attempt.emitted and len(attempt.choices) == 1:
            hashes = attempt.hashes = attempt.hashes or _hash_with_answer(attempt, model)
        demand = Demand(
            tokens, hashes, model.prefix_block, model.prefix_rule, attempt.avoid, yields
        )
        demand.find_holders(registry.holders, but=None if drained else attempt.avoid)
        # The other policies ignore the caches, but fetches and metrics still need the hashes.
        aware = self.config.policy == "cache-aware"
        weighed = demand if aware else Demand(tokens, avoid=attempt.avoid, yields=yields)
        placement = place(POLICIES[self.config.policy], weighed, decodes, prefills, closed)
        if not isinstance(placement, Placement):
            # Other requests may still have room on the workers that were left out.
            return batch if batch and full else placement
        decode = registry.workers[placement.decode.worker]
        prefill = registry.workers[placement.prefill.worker] if placement.prefill else None
        if not registry.ready:
            text = "request %s: no prefill worker is healthy, so %s computes the prompt"
            logger.warning(text, attempt.generation.trace_id, decode.id)
        request_id = next(self._request_ids)
        loads = decode.load, prefill.load if prefill else None
        charge = Charge(placement, weighed, len(attempt.choices), *loads)
        pool = registry.prefills if prefill else registry.decodes
        self._loads.add(charge, weighed, request_id, pool)
        held = _prefix_to_fetch(demand, decode.load, (prefill or decode).load)
        holder = registry.workers[held.holder] if held else None
        caches = self.metrics.placed(attempt, demand, filter(None, (decode, prefill)), holder, now)
        account = self.fair_share.accounts[attempt.generation.tenant]
        self.fair_share.started(account, demand.to_compute(charge.prefill or charge.decode))
        return Dispatch(attempt, request_id, decode, prefill, charge, account, caches, held)

    def _may_fall_back(self, attempt: Attempt, now: float) -> bool:
        registry, waited_s = self.registry, now - self._unpaired_since
        all_new = not any(registry.workers[load.id].was_paired for load in registry.decodes)
        if registry.prefills and registry.decodes and all_new and waited_s < PAIRING_S:
            return False
        return registry.was_ready and (attempt.is_retry or waited_s >= self.config.fallback_grace_s)


def _hash_with_answer(attempt: Attempt, model: ModelInfo) -> list[int]:
    generation = attempt.generation
    hashes = PrefixHashes(model.prefix_block, generation.cache_salt, model.prefix_rule.lookahead)
    tokens = generation.prompt.token_ids + array("I", attempt.emitted)
    hashes.extend(tokens, len(tokens) - 1)
    return short_hashes(hashes.digests)


def _prefix_to_fetch(demand: Demand, decode: WorkerLoad, prefill: WorkerLoad) -> HeldPrefix | None:
    """Name the longest prefix in the cluster, if either worker would fetch it."""
    if all(demand.to_compute(load) == demand.uncached(load) for load in (decode, prefill)):
        return None
    held = demand.held[decode.rail]
    # Among equals the decode worker is preferred, which spreads the fetches and needs fewer pairs.
    if decode.min_fetch_tokens and demand.cached(decode) == held.tokens:
        return HeldPrefix(decode.id, held.tokens)
    return held
