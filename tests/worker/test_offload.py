"""The tier in host memory keeps what the pool evicts, and gives it back only if it is intact."""

from contextlib import ExitStack

import pytest
from msgspec.structs import replace

from hardware.pending import Pending
from protocol.config import ReuseConfig
from protocol.errors import ConfigError
from protocol.prefix import PrefixHashes, short_hash
from protocol.requests import HeldPrefix, WatchCache
from router.routing.load import Demand, WorkerLoad
from router.routing.load_tracker import apply_cache_events
from tests.engine.deepseek_v4.test_pair import finish_exactly, submit
from tests.support.late_runner import load_late_runner
from tests.support.oracle import assert_greedy, random_prompt
from tests.support.workers import SECRET, worker_config
from tests.worker.ranks import ranks
from tests.worker.rig import Rig
from transport import host_tier
from worker.worker import Worker

PAGE = 16
TIER = ReuseConfig(kv_offloading_size=0.02, fetch_timeout_s=600)
SMALL_POOL = {"kv_cache_tokens": 10 * PAGE, "reuse": TIER}
HISTORY = random_prompt(6 * PAGE + 1)
TURN = HISTORY + random_prompt(20)
GPU = pytest.param({"device": "cuda"}, marks=pytest.mark.gpu, id="gpu")


@pytest.fixture
def folder(tiny_model):
    return tiny_model()


def evict_after(rig, prompt, flood=10 * PAGE - 1):
    for each in prompt, random_prompt(flood):
        rig.ask(each, 1)
        rig.settle()


def damage(node, offset=100):
    node.loop.rank_group.transfer_worker.host_tier._chunks[0][offset] ^= 1


@pytest.mark.parametrize("settings", [{}, {"load": load_late_runner}, GPU])
@pytest.mark.parametrize("variant", ["llama", "qwen2-mixed"])
def test_conversations_resume_from_host_memory(tiny_model, variant, settings, monkeypatch):
    monkeypatch.setattr(host_tier, "CHUNK_BYTES", 50_000)  # Pages then straddle its chunks.
    histories = [random_prompt(70, seed) for seed in range(4)]
    with Rig(tiny_model(variant), prefill=0, **SMALL_POOL, **settings) as rig:
        for cached in 0, 80, 112:
            answers = [rig.submit(history, 20) for history in histories]
            rig.finish(*answers)
            rig.settle()
            for history, answer in zip(histories, answers, strict=True):
                assert_greedy(tiny_model(variant), history, answer.tokens)
                assert answer.prefilled.cached_tokens == cached
                history += answer.tokens + random_prompt(10, cached)
        status = rig.decode.status
    assert status.reloaded_tokens + status.device_hit_tokens == 4 * (80 + 112)
    assert status.reloads >= 6 and not status.reload_failures


@pytest.mark.parametrize("settings", [{}, GPU])
def test_deepseek_v4_resumes_from_a_reloaded_window(tiny_v4, settings):
    prompt = random_prompt(530)
    with Rig(tiny_v4(), kv_cache_tokens=768, reuse=TIER, **settings) as rig:
        evict_after(rig, prompt, flood=600)
        request = submit(rig, prompt + random_prompt(3))
        finish_exactly(rig, tiny_v4(), [request])
        assert request[1].prefilled.cached_tokens == rig.prefill.status.reloaded_tokens == 512


def test_every_rank_reloads_its_own_heads(folder):
    with ranks(folder, (2, 1), (1, 1), **SMALL_POOL) as (rig, *_):
        evict_after(rig, HISTORY)
        answer = rig.ask(TURN)
    assert answer.prefilled.cached_tokens == 6 * PAGE
    assert_greedy(folder, TURN, answer.tokens)


def test_pages_that_went_bad_in_host_memory_are_computed_again(folder):
    with Rig(folder, prefill=0, **SMALL_POOL) as rig:
        evict_after(rig, HISTORY)
        damage(rig.decode)
        answer = rig.ask(TURN)
        assert_greedy(folder, TURN, answer.tokens)
        assert (answer.prefilled.cached_tokens, rig.decode.status.reload_failures) == (0, 1)
        evict_after(rig, TURN)
        assert rig.ask(TURN).prefilled.cached_tokens == 7 * PAGE


@pytest.mark.parametrize("damaged", [False, True])
@pytest.mark.parametrize("variant", ["llama", "qwen2-mixed"])
def test_another_worker_fetches_from_host_memory_through_few_spare_pages(
    tiny_model, variant, damaged
):
    folder, reuse = tiny_model(variant), replace(TIER, min_fetch_tokens=PAGE)
    with Rig(folder, **SMALL_POOL | {"reuse": reuse}) as rig:
        for prompt in HISTORY, random_prompt(10 * PAGE - 1):
            rig.ask(prompt, 1, request={"prefill": None})
            rig.settle()
        if damaged:  # The fifth page is in the third piece, since the turn leaves two pages free.
            layout = rig.decode.loop.rank_group.transfer_worker.host_tier.layout
            full = [group.keep_tokens for group in layout.kv_groups].index(None)
            damage(rig.decode, layout.offset(full) + 4 * layout.kv_groups[full].page_bytes)
        answer = rig.ask(TURN, request={"held_prefix": HeldPrefix(rig.decode.id, 6 * PAGE)})
        assert_greedy(folder, TURN, answer.tokens)
        assert answer.prefilled.cached_tokens == (0 if damaged else 6 * PAGE)
        assert rig.decode.status.reload_failures == rig.prefill.status.fetch_failures == damaged
        assert rig.decode.status.kv_bytes_sent > 0
        rig.settle()
        assert not any(pool.counts().held for pool in rig.decode.engine.cache.host.prefixes.pools)


def test_choices_that_end_together_copy_their_prompt_once(folder):
    with Rig(folder, prefill=0, reuse=TIER) as rig:
        rig.ask(HISTORY, 1, request={"choices": tuple(range(8))})
        rig.settle()
        page_bytes = rig.decode.engine.cache.kv_groups[0].page_bytes
        assert rig.decode.status.offloaded_bytes == 6 * page_bytes


def test_another_salt_finds_nothing_in_host_memory(folder):
    with Rig(folder, prefill=0, **SMALL_POOL) as rig:
        evict_after(rig, HISTORY)
        assert rig.ask(TURN, request={"cache_salt": "another"}).prefilled.cached_tokens == 0


@pytest.mark.parametrize("reloading", [False, True])
def test_no_page_is_reused_under_a_copy(folder, monkeypatch, reloading):
    held, start_copy = [], host_tier.start_copy

    def start_late(*arguments):
        started = []
        held.append(lambda: started.append(start_copy(*arguments)))
        return Pending(lambda: bool(started) and started[0].done(), float)

    with Rig(folder, prefill=0, **SMALL_POOL) as rig:
        if reloading:
            evict_after(rig, HISTORY)
        with monkeypatch.context() as late:
            late.setattr(host_tier, "start_copy", start_late)
            first = rig.submit(HISTORY, 1)
            rig.run_until(lambda: held)
        rig.cancel(first)
        second = rig.submit(other := random_prompt(9 * PAGE, "other"))
        rig.run_until(lambda: rig.decode.status.waiting and not rig.decode.status.running)
        assert rig.decode.status.pages.held == 6
        held.pop()()
        rig.finish(second)
        assert_greedy(folder, other, second.tokens)
        answer = rig.ask(TURN)
    assert answer.prefilled.cached_tokens == 6 * PAGE
    assert_greedy(folder, TURN, answer.tokens)


def test_a_full_tier_drops_the_oldest_conversation_and_routers_hear_of_it(folder):
    prompts = [random_prompt(8 * PAGE + 1, seed) for seed in range(4)]
    with Rig(folder, prefill=0) as rig:
        page_bytes = rig.decode.engine.cache.kv_groups[0].page_bytes
    tier = ReuseConfig(kv_offloading_size=((1 << 20) + 20.5 * page_bytes) / host_tier.GIB)
    with Rig(folder, prefill=0, **SMALL_POOL | {"reuse": tier}) as rig:
        assert rig.decode.status.kv_offloading_tokens == 20 * PAGE
        rig.send(rig.decode, WatchCache())
        for prompt in prompts:
            rig.ask(prompt, 1)
            rig.settle()
        rig.run_for(0.05)
        load = WorkerLoad("decode")
        for events in rig.cache_events:
            apply_cache_events(load, events)
        expected = []
        for prompt in prompts:
            (hashes := PrefixHashes(PAGE)).extend(prompt, len(prompt))
            demand = Demand(len(prompt), list(map(short_hash, hashes.digests)), PAGE)
            expected.append(demand.cached(load) // PAGE)
        assert expected == [0, 4, 8, 8]
        assert rig.ask(prompts[1]).prefilled.cached_tokens == 4 * PAGE


@pytest.mark.parametrize(
    ("size", "complaint"), [(1e6, "needs 1,000,000.00 GiB more"), (1e-4, "too little for one")]
)
def test_a_size_that_cannot_work_is_refused_at_start(folder, size, complaint):
    config = worker_config("decode-0", folder, reuse=ReuseConfig(kv_offloading_size=size))
    with ExitStack() as stack, pytest.raises(ConfigError, match=complaint):
        Worker(config, SECRET).build(stack)
