"""Which prefixes stay reusable, with DeepSeek-V4-Flash's own KV groups."""

import pytest

from engine.core.eviction import EvictionQueue
from protocol.prefix import Match, PrefixRule
from tests.engine.core.bare import Bare, text

NEXT = text(100, "next")


def flush(bare):
    """A long prompt takes the pages of every window that has no value."""
    bare.run(text(150_000, f"flush {bare.steps}"))


@pytest.mark.parametrize("mtp", [False, True])
@pytest.mark.parametrize(
    "role",
    [{}, {"max_tokens": 3}, {"max_tokens": 3, "min_remote_tokens": 0}],
    ids=["prefill", "unified", "decode"],
)
def test_conversations_that_fill_the_pool_all_stay_reusable(role, mtp):
    bare = Bare(1 << 20, mtp=mtp)
    prompts = [text(30_000, seed) for seed in range(32)]
    for turn in range(2):
        for prompt in prompts:
            bare.run(prompt, **role)
        assert [bare.hit(prompt + NEXT) for prompt in prompts] == [(29_952, 30_976)[turn]] * 32
        prompts = [prompt + text(1000, turn) for prompt in prompts]


def test_the_end_of_an_answer_and_of_its_prompt_are_kept_and_the_rest_of_it_is_not():
    bare, prompt = Bare(1 << 19), text(3000, 0)
    tokens = bare.run(prompt, max_tokens=1000).tokens.tolist()
    flush(bare)
    assert bare.hit(tokens + NEXT) == 3840
    assert bare.hit(prompt + NEXT) == bare.hit(tokens[:3700] + NEXT) == 2816


def test_a_template_may_rewrite_a_prompt_s_last_tokens():
    bare, prompt = Bare(1 << 19), text(2562, 0)
    bare.run(prompt)
    flush(bare)
    assert bare.hit(prompt[:-5] + NEXT) == 2304


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize(("mtp", "length", "hit"), [(0, 700, 512), (0, 768, 768), (1, 768, 512)])
def test_the_end_of_a_shared_system_prompt_is_kept(together, mtp, length, hit):
    bare, system = Bare(1 << 19, mtp=mtp), text(length, "system")
    first = bare.add(system + text(3000, 1))
    if not together:
        bare.finish(first)
        flush(bare)
    bare.finish(first, bare.add(system + text(3000, 2)))
    flush(bare)
    assert bare.hit(system + NEXT) == hit


def test_a_rewind_resumes_from_an_earlier_turn_or_the_last_stride():
    bare, history = Bare(1 << 19), text(90_000, 0)
    for length in 80_000, 85_000, 90_000:
        bare.run(history[:length])
    flush(bare)
    assert [bare.hit(history[:n] + NEXT) for n in (30_000, 70_000, 82_000)] == [0, 65_536, 79_872]


def test_a_busy_conversation_does_not_push_out_one_that_pauses():
    bare, paused, busy = Bare(1 << 17, step_tokens=512), text(1000, "paused"), text(120_000, "busy")
    bare.run(paused)
    for length in range(300, len(busy), 300):  # These are more turns than windows fit.
        bare.run(busy[:length])
    assert bare.hit(paused + NEXT) == 768


def test_a_flood_of_short_prompts_does_not_push_out_a_long_conversation():
    bare, long = Bare(1 << 19), text(100_000, "long")
    bare.run(long)
    for seed in range(1200):
        bare.run(text(300, seed))
    assert bare.hit(long + NEXT) == 99_840


def test_a_prefix_that_was_computed_again_outlives_what_follows_it():
    bare, old = Bare(1 << 16), text(20_000, "old")
    bare.run(old)
    bare.run(other := text(20_000, "other"))
    again = old[:10_000] + text(5000, "again")
    bare.run(again, top_prompt_logprobs=0)  # This computes every token, whatever is cached.
    bare.run(text(35_000, "newcomer"))
    assert bare.hit(other + NEXT) < 19_968
    assert bare.hit(again + NEXT) == 14_848


def test_a_valuable_page_outlasts_cheap_ones_but_not_forever():
    queue, victims = EvictionQueue(), []
    queue.add(0, value=35)
    queue.add(100, value=0)
    for page in range(1, 6):
        queue.add(page, value=10)
        victims += queue.next_victims(1)
        queue.remove(victims[-1])
    assert victims == [100, 1, 2, 3, 4]
    for page in range(6, 9):
        queue.add(page, value=10)
        victims += queue.next_victims(1)
        queue.remove(victims[-1])
    assert 0 in victims


class Counting(set):
    looks = 0

    def __contains__(self, item):
        self.looks += 1
        return super().__contains__(item)


@pytest.mark.parametrize("window_blocks", [1, 5])
def test_a_lookup_looks_at_each_block_once(window_blocks):
    blocks, windows = Counting(range(4000)), Counting([*range(10, 15), *range(20, 4000, 2)])
    match = PrefixRule(window_blocks=window_blocks).match(range(4096), blocks, windows)
    assert match == Match(4000, 3999 if window_blocks == 1 else 15)
    assert blocks.looks == 4001 and windows.looks <= 4000


def test_a_request_that_waits_for_pages_is_not_looked_up_in_every_step(monkeypatch):
    bare, looked_up = Bare(1 << 16), []
    running = bare.add(text(40_000, 0), max_tokens=300)
    waiting = bare.add(text(40_000, 1))
    look_up = bare.cache.find_cached_prefix
    monkeypatch.setattr(
        bare.cache, "find_cached_prefix", lambda s: looked_up.append(s) or look_up(s)
    )
    bare.finish(running)
    assert looked_up.count(waiting) <= 5
    assert bare.step() == [waiting]
