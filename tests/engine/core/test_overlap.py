"""The scheduler against a device that runs late, over seeded random traffic in tiny pools.

The fake device stores in each row the prefix that it was computed from, and checks every row that
a token would read. A stranger wipes each page as it is handed out, as a peer's write could.
"""

import random
from collections import deque

import pytest
from msgspec.structs import replace

from engine.core.kv_cache_manager import KVCacheManager
from engine.core.kv_events import KVEventPublisher
from engine.core.page_pool import PagePool
from engine.core.scheduler import EngineOutput, Scheduler
from engine.core.scheduler_output import PENDING_TOKEN, ModelRunnerOutput
from engine.core.sequence import Sequence, SequenceStatus
from engine.core.step_builder import PlannedDrafts
from protocol.kv_transfer.handoff import granted_entries
from protocol.layout import KVCacheGroup, PoolLayout, prefix_block, prefix_rule
from protocol.prefix import short_hashes
from protocol.requests import SamplingParams
from router.routing.load import Demand, WorkerLoad
from router.routing.load_tracker import apply_cache_events

STOP = 0


def kv_group(rows_per_page, tokens_per_row=1, keep_tokens=None):
    shape = {"name": "", "heads": 1, "layers": 1, "parts": 1, "row_bytes": 4}
    return KVCacheGroup(
        **shape, rows_per_page=rows_per_page, tokens_per_row=tokens_per_row, keep_tokens=keep_tokens
    )


LAYOUTS = {
    "plain": PoolLayout((kv_group(4),), (13,)),
    "window": PoolLayout((kv_group(4, keep_tokens=6),), (4,)),
    "mixed": PoolLayout(
        (kv_group(2, tokens_per_row=4), kv_group(4, keep_tokens=6), kv_group(2, keep_tokens=3)),
        (7, 9, 6),
    ),
    # Its blocks are longer than its windows, as DeepSeek-V4's are.
    "sparse": PoolLayout(
        (kv_group(3, tokens_per_row=4), kv_group(2, keep_tokens=3), kv_group(1, keep_tokens=0)),
        (5, 14, 9),
    ),
}


def next_token(tokens, choice):
    return hash((choice, *tokens)) % 23


def expected_answer(prompt, max_tokens, choice):
    tokens = list(prompt)
    while len(tokens) < len(prompt) + max_tokens:
        tokens.append(next_token(tokens, choice))
        if tokens[-1] == STOP:
            break
    return tokens[len(prompt) :]


class Device:
    def __init__(self, layout):
        self.kv_groups = layout.kv_groups
        self.memory = [{} for _ in layout.kv_groups]  # page -> row within it -> prefix
        self.tables = {}
        self.known = {}  # row -> the tokens that it has accepted, and the one sampled last

    def run(self, step):
        plan, tokens = step.plan, iter(step.plan.token_ids)
        for write in plan.table_writes:
            for entry, page in enumerate(write.pages, write.first):
                self.tables[write.kv_group, write.req_index, entry] = page
        for index, source, target in plan.copies:
            self.memory[index][target] = dict(self.memory[index][source])
        guesses = {row: dict(enumerate(ids, first)) for row, first, ids in plan.guesses}
        result, known = ModelRunnerOutput([]), []
        for entry, (sequence, row, start) in enumerate(
            zip(step.sequences, plan.req_indices, plan.starts, strict=True)
        ):
            fed = [next(tokens) for _ in range(plan.counts[entry])]
            if is_draft := fed[0] < PENDING_TOKEN:
                known = [*known, guesses[row][len(known)]]
            else:
                known = (
                    self.known[row] if fed == [PENDING_TOKEN] else [*sequence.tokens[:start], *fed]
                )
            assert len(known) <= start + len(fed) <= sequence.final_length
            self.compute(row, known, len(known) - len(fed))
            if entry in plan.sampled:
                result.tokens.append(next_token(known, sequence.choice))
                if not is_draft or known == self.known[row]:
                    self.known[row] = [*known, result.tokens[-1]]
                    result.accepted.append(result.accepted.pop() + 1 if is_draft else 0)
        return result

    def compute(self, row, known, start):
        for index, kind in enumerate(self.kv_groups):
            live = kind.live_rows(start)
            for at in range(live.start, len(known) // kind.tokens_per_row):
                page = self.tables[index, row, at // kind.rows_per_page]
                if at not in live:
                    self.write(index, page, at, known)
                held = self.memory[index].get(page, {}).get(at % kind.rows_per_page)
                assert held == known[: (at + 1) * kind.tokens_per_row]

    def write(self, index, page, at, tokens):
        kind = self.kv_groups[index]
        rows = self.memory[index].setdefault(page, {})
        rows[at % kind.rows_per_page] = tokens[: (at + 1) * kind.tokens_per_row]

    def receive(self, sequence):
        tokens, block = sequence.computed, prefix_block(self.kv_groups)
        for index, (kind, table) in enumerate(zip(self.kv_groups, sequence.kv.tables, strict=True)):
            size, end = kind.rows_per_page, kind.live_rows(tokens).stop
            for entry in granted_entries(kind, table.found * size, tokens, block):
                for at in range(entry * size, min((entry + 1) * size, end)):
                    self.write(index, table.pages[entry], at, sequence.tokens.tolist())


def wipe_on_allocation(cache, device):
    for pages, memory in zip(cache.pages, device.memory, strict=True):

        def allocate(count, allocate=pages.allocate, memory=memory):
            fresh = allocate(count)
            memory.update({page: {} for page in fresh})
            return fresh

        pages.allocate = allocate


def assert_router_expects_the_real_hit(told, cache, tokens):
    """The hit is also checked against the pages: those that the next token reads are all cached."""
    probe = Sequence(tokens, len(tokens), None)
    match = cache.find_cached_prefix(probe)
    hashes = short_hashes(probe.kv.hashes.digests)
    assert (
        Demand(len(tokens), hashes, cache.block, prefix_rule(cache.kv_groups)).match(told) == match
    )
    hit = match.hit * cache.block
    for index, kind in enumerate(cache.kv_groups):
        live = kind.pages_for(hit) - kind.first_live_page(hit)
        assert len(cache._cached_pages(index, probe, match, hit)) >= live


def simulate(layout, depth, seed, most_drafts=0):
    draws = random.Random(seed)
    cache, device = KVCacheManager(layout), Device(layout)
    wipe_on_allocation(cache, device)
    scheduler = Scheduler(cache, max_num_seqs=4, max_num_batched_tokens=draws.choice([1, 3, 9]))
    feed, told = KVEventPublisher(cache), WorkerLoad("worker")
    common = [draws.randrange(23) for _ in range(24)]
    in_flight, choices, forks, arrivals, sampled_at = deque(), [], {}, 25, set()

    def arrive():
        prompt = common[: draws.randrange(24)] + [draws.randrange(23)] * draws.randint(1, 6)
        sampling = SamplingParams(max_tokens=draws.randint(1, 20), stop_token_ids=(STOP,))
        remote = draws.choice([None, 0])
        sequence = Sequence(prompt, len(prompt), sampling, min_remote_tokens=remote)
        if draws.random() < 0.3:
            sequence.sampling, forks[sequence] = None, sampling
        else:
            choices.append(sequence)
        scheduler.add(sequence)

    def fork(parent):
        for choice in range(draws.randint(1, 6)):
            choices.append(Sequence(parent.tokens[:], parent.prompt_length, forks[parent], choice))
            scheduler.fork(parent, choices[-1])
        scheduler.end(parent)

    def plan_drafts():
        planned = {}
        for sequence in scheduler.running:
            if most_drafts and (sequence.req_index, sequence) in sampled_at:
                tokens = sequence.tokens.tolist()
                for _ in range(sequence.num_output_placeholders + most_drafts):
                    tokens.append(next_token(tokens, sequence.choice) + (draws.random() < 0.2))
                length = draws.randint(0, most_drafts)
                planned[sequence] = PlannedDrafts(length, tokens[len(sequence.tokens) :])
        return planned

    for _ in range(100_000):
        output, luck = EngineOutput(), draws.random()
        if arrivals and luck < 0.1:
            arrivals -= 1
            arrive()
        elif choices and luck < 0.11:
            scheduler.end(draws.choice(choices))
        elif scheduler.receiving and luck < 0.3:
            sequence = min(scheduler.receiving, key=lambda waiting: waiting.arrival)
            device.receive(sequence)
            scheduler.received(sequence)
            if sequence.status is SequenceStatus.PREFILLED:
                fork(sequence)
        elif in_flight and luck < 0.6:
            step = in_flight.popleft()
            scheduler.update_from_output(step, device.run(step), output)
        elif len(in_flight) < depth and (step := scheduler.schedule(output, False, plan_drafts())):
            in_flight.append(step)
            sampled_at -= {(each.req_index, each) for each in step.admitted}
            sampled_at |= {(step.plan.req_indices[e], step.sequences[e]) for e in step.plan.sampled}
        for parent in output.prefilled:
            fork(parent)
        if news := feed.news():
            apply_cache_events(told, news)
            for sequence in choices[-4:]:
                assert_router_expects_the_real_hit(told, cache, sequence.tokens)
        if not (
            arrivals or in_flight or scheduler.waiting or scheduler.running or scheduler.receiving
        ):
            break
    else:
        pytest.fail("the scheduler is stuck")

    assert cache.counts().held == 0
    for sequence in choices:
        prompt = sequence.tokens[: sequence.prompt_length].tolist()
        expected = expected_answer(prompt, sequence.sampling.max_tokens, sequence.choice)
        assert (
            sequence.answer == expected[: None if sequence.finish_reason else len(sequence.answer)]
        )
    cached = sum(sequence.cached_tokens for sequence in choices)
    return scheduler.counters.preemptions, cached, scheduler.counters.accepted_drafts


@pytest.mark.parametrize(("depth", "drafts"), [(1, 0), (2, 0), (2, 3)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_token_reads_its_own_rows_and_no_page_leaks(layout, depth, drafts):
    preemptions, cached, accepted = zip(
        *(simulate(LAYOUTS[layout], depth, seed, drafts) for seed in range(40)), strict=True
    )
    assert sum(preemptions) > 0 and sum(cached) > 0 and any(accepted) == bool(drafts)


def test_reusing_a_page_under_a_step_in_flight_would_be_caught(monkeypatch):
    monkeypatch.setattr(
        KVCacheManager, "_release", lambda self, pages, released: pages.release(released)
    )
    with pytest.raises((AssertionError, KeyError)):
        for seed in range(40):
            simulate(LAYOUTS["plain"], 2, seed)


def test_caching_a_page_under_the_blocks_of_two_choices_would_be_caught(monkeypatch):
    monkeypatch.setattr(PagePool, "cached_among", lambda pool, pages: set())
    with pytest.raises((AssertionError, KeyError)):
        for seed in range(40):
            simulate(LAYOUTS["sparse"], 1, seed)


def test_telling_the_router_of_a_window_that_is_gone_would_be_caught(monkeypatch):
    news = KVEventPublisher.news
    monkeypatch.setattr(
        KVEventPublisher,
        "news",
        lambda feed: (told := news(feed)) and replace(told, evicted_windows=[]),
    )
    with pytest.raises(AssertionError, match="Match"):
        for seed in range(40):
            simulate(LAYOUTS["mixed"], 1, seed)


def test_a_long_prompt_does_not_stall_younger_answers():
    scheduler = Scheduler(
        KVCacheManager(PoolLayout((kv_group(4),), (100,))), 4, max_num_batched_tokens=8
    )
    sampling = SamplingParams(max_tokens=50)
    long = Sequence([1] * 100, 100, sampling)
    young = Sequence([2] * 5, 5, sampling, min_remote_tokens=0)
    scheduler.add(long)
    scheduler.add(young)
    scheduler.update_from_output(
        scheduler.schedule(EngineOutput()), ModelRunnerOutput([]), EngineOutput()
    )
    scheduler.received(young)
    for _ in range(3):
        step = scheduler.schedule(EngineOutput())
        assert step.sequences == [young, long] and step.plan.counts == [1, 7]
        scheduler.update_from_output(step, ModelRunnerOutput([3]), EngineOutput())


def test_a_sliding_window_does_not_put_off_the_preemption_that_the_oldest_needs():
    layout = PoolLayout((kv_group(64), kv_group(1, keep_tokens=1)), (4, 200))
    scheduler = Scheduler(KVCacheManager(layout), 4, max_num_batched_tokens=200)
    old, young = (Sequence([n] * n, n, SamplingParams(max_tokens=100)) for n in (120, 2))
    scheduler.add(old)
    scheduler.add(young)
    in_flight = deque([scheduler.schedule(EngineOutput())])
    scheduler.cache.pages[0].allocate(1)  # as a quarantine would hold it
    for _ in range(20):
        in_flight += filter(None, [scheduler.schedule(EngineOutput())])
        step = in_flight.popleft()
        scheduler.update_from_output(
            step, ModelRunnerOutput([3] * len(step.plan.sampled)), EngineOutput()
        )
        if not in_flight:
            in_flight += filter(None, [scheduler.schedule(EngineOutput())])
    assert scheduler.counters.preemptions == 1 and len(old.answer) > 15
