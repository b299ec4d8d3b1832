"""The times that the router records."""

import pytest

from benchmarks.simulator import clock
from benchmarks.simulator.cluster import Cluster, ClusterShape
from benchmarks.simulator.workers import RankConfig
from router.metrics import Metrics
from tests.engine.core import bare

GAPS = "kvferry_router_inter_token_latency_seconds"


def test_the_dispatcher_measures_a_simulation_in_modelled_time():
    async def main():
        cluster = Cluster(ClusterShape(RankConfig(bare.kv_groups_of_flash(), 1 << 20)))
        outcome = await cluster.serve(cluster.complete(bare.text(20_000, "prompt"), 10))
        return outcome, cluster.metrics.registry.get_sample_value

    outcome, sample = clock.run(main())
    assert sample(f"{GAPS}_sum") == pytest.approx(outcome.ended_at - outcome.first_token_at)
    stages = ("queue", "prefill", "transfer", "first_step")
    parts = (sample("kvferry_router_first_token_stage_seconds_sum", {"stage": s}) for s in stages)
    assert sum(parts) == pytest.approx(outcome.first_token_at - outcome.sent_at)


def test_equal_and_unequal_token_gaps_land_in_their_buckets():
    metrics = Metrics()
    for seconds in 0.0, 0.02, 0.02, 0.5, 0.02:
        metrics.inter_token.observe(seconds)
    bounds = "0.001", "0.015", "0.025", "0.6"
    counts = [metrics.registry.get_sample_value(f"{GAPS}_bucket", {"le": le}) for le in bounds]
    assert counts == [1, 1, 4, 5]
