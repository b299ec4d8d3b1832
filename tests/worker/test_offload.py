"""The tier in host memory keeps what the pool evicts, and gives it back only if it is intact."""

import threading
from contextlib import ExitStack

import pytest
from msgspec.structs import replace

from protocol.config import ReuseConfig
from protocol.errors import ConfigError
from protocol.prefix import PrefixHashes, short_hashes
from protocol.requests import HeldPrefix, WatchCache
from router.routing.load import Demand, WorkerLoad
from router.routing.load_tracker import apply_cache_events
from tests.engine.deepseek_v4.test_pair import finish_exactly, submit
from tests.support.late_runner import load_late_runner
from tests.support.oracle import assert_greedy, random_prompt
from tests.support.sabotage import forget_host_tier
from tests.support.workers import SECRET, worker_config
from tests.worker.ranks import ranks
from tests.worker.rig import HANDOFF, Rig
from transport import host_memory, host_tier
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
    node.loop.rank_group.transfer_worker.host_tier.memory.array[offset] ^= 1


@pytest.mark.parametrize("settings", [{}, {"load": load_late_runner}, GPU])
@pytest.mark.parametrize("variant", ["llama", "qwen2-mixed"])
def test_conversations_resume_from_host_memory(tiny_model, variant, settings, monkeypatch):
    monkeypatch.setattr(host_memory, "CHUNK_BYTES", 13 * 4096)  # Pages then straddle its chunks.
    monkeypatch.setattr(host_tier, "PIECE_BYTES", 20_000)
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


def test_every_rank_reloads_and_sends_its_own_heads(folder):
    reuse, turns = replace(TIER, min_fetch_tokens=PAGE), (TURN, [*HISTORY[::-1], 5])
    with ranks(folder, (2, 1), (1, 1), **SMALL_POOL | {"reuse": reuse}) as (rig, _, decode):
        evict_after(rig, HISTORY)
        answers = [rig.ask(turns[0])]
        evict_after(rig, HISTORY[::-1])
        decode.call(forget_host_tier)
        held = {"prefill": None, "held_prefix": HeldPrefix(rig.prefill.id, 6 * PAGE)}
        answers.append(rig.ask(turns[1], request=held))
        rig.run_until(lambda: decode.status().fetched_tokens == 6 * PAGE)
    for turn, answer in zip(turns, answers, strict=True):
        assert answer.prefilled.cached_tokens == 6 * PAGE
        assert_greedy(folder, turn, answer.tokens)


def test_pages_that_went_bad_in_host_memory_are_computed_again(folder):
    with Rig(folder, prefill=0, **SMALL_POOL) as rig:
        evict_after(rig, HISTORY)
        damage(rig.decode)
        answer = rig.ask(TURN)
        assert_greedy(folder, TURN, answer.tokens)
        assert (answer.prefilled.cached_tokens, rig.decode.status.reload_failures) == (0, 1)
        evict_after(rig, TURN)
        assert rig.ask(TURN).prefilled.cached_tokens == 7 * PAGE


@pytest.mark.parametrize(
    ("variant", "damaged", "settings"),
    [
        ("llama", False, {"backend": "shm"}),
        ("llama", True, {"handoff": replace(HANDOFF, checksums=False)}),
        ("qwen2-mixed", False, {"handoff": replace(HANDOFF, checksums=False)}),
        ("qwen2-mixed", True, {}),
        pytest.param("qwen2-mixed", False, {"device": "cuda"}, marks=pytest.mark.gpu),
    ],
)
def test_another_worker_fetches_from_host_memory_with_no_page_of_the_pool(
    tiny_model, variant, damaged, settings, monkeypatch
):
    monkeypatch.setattr("kv_connector.cache_sender.PIECE_BYTES", 20_000)
    folder, reuse = tiny_model(variant), replace(TIER, min_fetch_tokens=PAGE)
    with Rig(folder, prefill=0, decode=2, **SMALL_POOL | {"reuse": reuse}, **settings) as rig:
        holder, receiver = rig.nodes
        evict_after(rig, HISTORY)
        if damaged:
            layout = holder.loop.rank_group.transfer_worker.host_tier.layout
            full = [group.keep_tokens for group in layout.kv_groups].index(None)
            damage(holder, layout.offset(full) + 4 * layout.kv_groups[full].page_bytes)
        cache = holder.engine.cache
        taken = [pages.allocate(pages.available) for pages in cache.pages]
        held = {"held_prefix": HeldPrefix(holder.id, 6 * PAGE)}
        answer = rig.ask(TURN, decode=receiver, request=held)
        assert_greedy(folder, TURN, answer.tokens)
        assert answer.prefilled.cached_tokens == (0 if damaged else 6 * PAGE)
        assert receiver.status.checksum_failures == receiver.status.fetch_failures == damaged
        cache.prefixes.release(taken)
        rig.settle()
        assert not any(pool.counts().held for pool in cache.host.prefixes.pools)
        (hashes := PrefixHashes(PAGE)).extend(TURN, 6 * PAGE)
        assert (cache.host.prefixes.resume_pages(hashes.digests) is None) == damaged


def test_offloads_go_piece_by_piece_and_delay_no_handoff(folder, monkeypatch):
    monkeypatch.setattr(host_tier, "PIECE_BYTES", 1)
    copies, start_copy = [], host_tier.start_copy
    monkeypatch.setattr(host_tier, "start_copy", lambda *a: copies.append(a) or start_copy(*a))
    with Rig(folder, reuse=TIER) as rig, ExitStack() as stall:
        stall.callback((stalled := threading.Event()).set)
        for node in rig.nodes:
            node.loop.rank_group.transfer_worker.host_tier._offloading.thread.submit(stalled.wait)
        for prompt in HISTORY, HISTORY[::-1], TURN[::-1]:
            assert_greedy(folder, prompt, rig.ask(prompt, 1).tokens)
        assert (rig.decode.status.handoffs, len(copies)) == (3, 2)
        stalled.set()
        rig.settle()
        assert len(copies) == 2 * (6 + 6 + 7)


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
def test_no_page_is_reused_under_a_copy(folder, reloading):
    with Rig(folder, prefill=0, **SMALL_POOL) as rig, ExitStack() as stall:
        if reloading:
            evict_after(rig, HISTORY)
        tier = rig.decode.loop.rank_group.transfer_worker.host_tier
        stall.callback((stalled := threading.Event()).set)
        (tier.memory.reading if reloading else tier._offloading).thread.submit(stalled.wait)
        first = rig.submit(HISTORY, 1)
        rig.run_until(lambda: rig.decode.loop.connector.awaits_device)
        rig.cancel(first)
        second = rig.submit(other := random_prompt(9 * PAGE, "other"))
        rig.run_until(lambda: rig.decode.status.waiting and not rig.decode.status.running)
        assert rig.decode.status.pages.held == 6
        stalled.set()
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
            demand = Demand(len(prompt), short_hashes(hashes.digests), PAGE)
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
