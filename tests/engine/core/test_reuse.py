"""Fetches and offloads under way hold up no sequence that has no need of them."""

import pytest

from engine.core.host_cache import HostCache
from engine.core.scheduler import HASH_AHEAD_BLOCKS, MAX_FETCHES, MAX_GRANTS
from engine.core.sequence import Sequence, SequenceStatus
from protocol.layout import KVCacheGroup, layout_for_tokens
from protocol.requests import HeldPrefix, SamplingParams
from tests.engine.core.bare import Bare, text

PAGE = 16
SAMPLING = SamplingParams(max_tokens=8)
FULL = (KVCacheGroup(name="full", heads=1, layers=1, parts=1, row_bytes=4, rows_per_page=PAGE),)


def with_host_tier(pages, **limits):
    """Its offloads begin as sequences end, and last until the test ends them."""
    bare = Bare(pages * PAGE, kv_groups=FULL, **limits)
    bare.cache.host = host = HostCache(layout_for_tokens(FULL, 4096, 0, 0), bare.cache.prefixes)
    bare.cache.end_watchers.append(host.begin_offload)
    return bare, host


def test_a_very_long_prompt_is_hashed_a_step_before_it_takes_pages():
    bare = Bare(2 * HASH_AHEAD_BLOCKS * PAGE, kv_groups=FULL)
    answer = bare.add(text(20, "answer"), 8)
    bare.step()
    long = bare.add(text((HASH_AHEAD_BLOCKS + 1) * PAGE, "long"), 2)
    assert bare.step() == [answer]
    assert (
        long.status is SequenceStatus.WAITING and len(long.kv.hashes.digests) == HASH_AHEAD_BLOCKS
    )
    assert bare.step() == [answer, long]
    bare.finish(answer, long)


def test_a_burst_of_handoffs_takes_its_pages_over_several_steps():
    bare = Bare(1024 * PAGE, kv_groups=FULL, max_num_seqs=256)
    answer = bare.add(text(20, "answer"), 8)
    bare.step()
    burst = [bare.add(text(20, seed), 2, min_remote_tokens=0) for seed in range(MAX_GRANTS + 5)]
    assert bare.step() == [answer] and bare.scheduler.waiting == burst[MAX_GRANTS:]
    assert bare.step() == [answer, *burst[:MAX_GRANTS]] and not bare.scheduler.waiting


def test_only_prompts_for_a_stalled_holder_wait_for_it():
    bare, host = with_host_tier(1024, max_num_seqs=32)
    bare.run(offloaded := text(1000, "offloaded"))
    host.end_offload(offload := host.offloads[0], copied=True)
    bare.cache.prefixes.evict(offload.sequence.hashes[:1])

    def fetching(holder, seed):
        return bare.add(text(500, seed), 2, held_prefix=HeldPrefix(holder, PAGE))

    *stalled, last = [fetching("stalled", seed) for seed in range(MAX_FETCHES + 1)]
    others = fetching("healthy", "other"), bare.add(offloaded, 2)
    bare.run(text(1000, "computed"), 2)
    assert {each.status for each in (*stalled, *others)} == {SequenceStatus.RECEIVING}
    assert bare.scheduler.waiting == [last]
    bare.scheduler.fetched(stalled[0])
    bare.step()
    assert last.status is SequenceStatus.RECEIVING


@pytest.mark.parametrize("starved", ["an answer", "a prompt"])
def test_nothing_is_preempted_for_pages_that_an_offload_is_about_to_release(starved):
    bare, host = with_host_tier(8)
    bare.run(text(4 * PAGE + 1, "ended"))
    if starved == "an answer":
        sequences = [bare.add(text(PAGE, seed), 2 * PAGE) for seed in range(2)]
    else:
        parent = bare.add(prompt := text(PAGE + 1, "forked"))
        bare.step()
        sequences = [Sequence(prompt[:], len(prompt), SAMPLING, choice) for choice in range(2)]
        for choice in sequences:
            bare.scheduler.fork(parent, choice)
        bare.scheduler.end(parent)
        bare.step()
        sequences.append(bare.add(text(2 * PAGE, "waiting"), 1))
    for _ in range(PAGE + 2 if starved == "an answer" else 3):
        bare.step()
    assert not sequences[-1].finish_reason
    while host.offloads:
        host.end_offload(host.offloads[0], copied=True)
    bare.finish(*sequences)
    assert bare.scheduler.counters.preemptions == 0
