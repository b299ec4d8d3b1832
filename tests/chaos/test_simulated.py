"""A short run of the simulator under seeded faults, and proof that it finds what it looks for."""

import asyncio
import subprocess
import sys
from collections import Counter

import pytest

from benchmarks.simulator import clock, fuzz, rank_ops
from benchmarks.simulator.cluster import Cluster, ClusterShape
from benchmarks.simulator.faults import Violation
from benchmarks.simulator.timing import Timing
from benchmarks.simulator.workers import RankConfig
from engine.core.prefix_cache import PrefixCache
from kv_connector.adopter import Adopter
from kv_connector.fetcher import Fetcher
from protocol.kv_transfer.handoff import HandoffReceiver
from protocol.prefix import PrefixHashes
from tests.support.serving import ROOT, environment


def test_no_request_is_wrong_lost_or_leaked():
    counts = sum((fuzz.run(seed, 400).counts for seed in range(8)), Counter())
    happened = [*fuzz.CHANCES, *fuzz.COUNTERS, *fuzz.EVENTS, "fence"]
    assert counts["requests"] == 3200 and [name for name in happened if not counts[name]] == []


def test_drains_and_switches_alone_fail_no_handoff_and_get_nobody_fenced(monkeypatch):
    monkeypatch.setattr(fuzz, "CHANCES", {})
    monkeypatch.setattr(fuzz, "EVENTS", ("drain", "switch"))
    counts = sum((fuzz.run(seed, 400).counts for seed in range(3)), Counter())
    assert counts["drain"] and counts["switch"] and counts["adopted_tokens"]
    assert counts["fence"] == counts["handoff_failures"] == 0


def test_a_holder_s_death_on_mori_costs_its_receiver_s_other_requests_no_retry():
    """The fence against it cuts off a handoff, whose request has no retry to spend."""

    async def scene(cluster):
        await cluster.complete([1] * 400, 1)
        holder, heir = sorted(cluster.workers[1:], key=lambda w: -w.status().pages.cached)
        drain = asyncio.create_task(cluster.drain(holder))
        while not holder.ranks[0].loop.connector.awaits_device:
            await asyncio.sleep(0.01)
        holder.kill()
        await cluster.complete([2] * 400, 1)
        await drain
        return heir.status()

    async def main():
        rank = RankConfig(fuzz.MODELS[0], 2048, min_remote_tokens=0, idle_turn_s=0.05)
        timing = Timing(prompt_token_s=0.01, transfer_s=0.1)
        cluster = Cluster(ClusterShape(rank, decode=2, timing=timing, max_retries=0))
        return await cluster.serve(scene(cluster))

    heir = clock.run(main())
    assert heir.fetch_failures == 1 and heir.handoff_failures


def test_a_seed_replays_exactly_in_another_process():
    program = "from benchmarks.simulator import fuzz; print(fuzz.run(5, 200))"
    replayed = subprocess.run(
        [sys.executable, "-c", program],
        env=environment(PYTHONHASHSEED="1"),
        cwd=ROOT,
        capture_output=True,
        text=True,
        check=True,
    )
    assert replayed.stdout.strip() == str(report := fuzz.run(5, 200))
    assert report.digest != fuzz.run(6, 200).digest


def frees_without_a_fence(patch):
    break_off = HandoffReceiver.break_off
    patch(HandoffReceiver, "break_off", lambda self, why: break_off(self, why) + self.fenced())


def frees_on_an_abort(patch):
    abort = HandoffReceiver.abort
    patch(HandoffReceiver, "abort", lambda self, attempt: abort(self, attempt) + self.fenced())


def trusts_the_commit(patch):
    def verified(self, attempt, checksums, verified=HandoffReceiver.verified):
        return verified(self, attempt, self._open[attempt].result.checksums)

    patch(HandoffReceiver, "verified", verified)


def holds_no_pages_for_transfers(patch):
    patch(PrefixCache, "hold_rows", lambda self, rows: None)
    patch(PrefixCache, "release_rows", lambda self, rows: None)


def ignores_the_salt(patch):
    init = PrefixHashes.__init__
    patch(PrefixHashes, "__init__", lambda self, block, _="", ahead=0: init(self, block, "", ahead))


def trusts_a_reload(patch):
    patch("kv_connector.offloader.first_error", lambda results: "")


def sends_the_sums_of_damaged_host_pages(patch):
    patch("benchmarks.simulator.rank_ops._kept_sums", rank_ops._sums)


def forgets_a_failed_fetch(patch):
    patch(Fetcher, "transfer_failed", lambda self, sequence, reason: self.cancel(sequence))


def keeps_the_pages_of_an_adoption(patch):
    def fetched(self, sequence, fetched=Adopter.fetched):
        self._cache.hold_rows(self._cache.missing_rows(sequence)[1])
        return fetched(self, sequence)

    patch(Adopter, "fetched", fetched)


@pytest.mark.parametrize(
    ("plant", "found"),
    [
        (frees_without_a_fence, "not its own|reused"),
        (frees_on_an_abort, "not its own|reused"),
        (trusts_the_commit, "not its own"),
        (holds_no_pages_for_transfers, "not its own|reused"),
        (ignores_the_salt, "not its own"),
        (trusts_a_reload, "not its own"),
        (sends_the_sums_of_damaged_host_pages, "not its own"),
        (forgets_a_failed_fetch, "was lost|leaked"),
        (keeps_the_pages_of_an_adoption, "leaked|was lost"),
    ],
)
def test_a_planted_fault_is_found(monkeypatch, plant, found):
    monkeypatch.setattr(fuzz, "LOST_AFTER_S", 60.0)
    plant(monkeypatch.setattr)
    with pytest.raises(Violation, match=found):
        for seed in range(40):
            fuzz.run(seed, 400)
