"""Greedy tokens through a real pair equal transformers', however the work is cut up."""

import itertools

import pytest
from msgspec.structs import replace

from protocol.kv_transfer.handoff import Commit
from protocol.prefix import PrefixHashes, short_hashes
from protocol.requests import WatchCache
from tests.support.oracle import assert_greedy, random_prompt
from tests.support.tiny_models import VARIANTS
from tests.worker.rig import HANDOFF, Rig

PAGE, CHUNK = 16, 40
EDGES = [1, 2, PAGE - 1, PAGE, PAGE + 1, PAGE + 2, CHUNK, CHUNK + 1, CHUNK + 2, 4 * PAGE + 1, 301]


def token_bytes(node):
    return sum(kv_group.page_bytes // PAGE for kv_group in node.engine.runner.layout.kv_groups)


@pytest.fixture(scope="module", params=[*VARIANTS, "smollm2"])
def folder(request, tiny_model):
    if request.param == "smollm2":
        return request.getfixturevalue("smollm2")
    return tiny_model(request.param)


@pytest.fixture
def is_tiny(request):
    """The real model takes twenty times as long, so it gets less of the same."""
    return request.node.callspec.params["folder"] in VARIANTS


def test_alone_batched_and_on_prefix_hits(folder, is_tiny):
    edges = EDGES if is_tiny else [1, 2, PAGE, PAGE + 1, CHUNK + 1, CHUNK + 2, 4 * PAGE + 1]
    with Rig(folder, backend="shm", max_num_batched_tokens=CHUNK) as rig:
        for length in edges:
            prompt = random_prompt(length)
            assert_greedy(folder, prompt, rig.ask(prompt, 4).tokens)
        # A one-token prompt leaves the prefill worker nothing to compute, so it gets no grant.
        assert rig.decode.status.grants == rig.prefill.status.grants == len(edges) - 1
        assert rig.decode.status.prompt_tokens_computed == len(edges)
        assert rig.prefill.status.prompt_tokens_computed == sum(edges) - len(edges)
        assert rig.prefill.status.tokens_generated == 0
        assert rig.decode.status.kv_bytes_received == rig.prefill.status.kv_bytes_sent > 0

        cold = [random_prompt(length, seed=1) for length in edges]
        warm = [random_prompt(length) + random_prompt(9) for length in edges]
        answers = [rig.submit(prompt, 20) for prompt in cold + warm]
        rig.finish(*answers)
        for prompt, answer in zip(cold + warm, answers, strict=True):
            assert_greedy(folder, prompt, answer.tokens)
        assert {answer.prefilled.cached_tokens for answer in answers[: len(cold)]} == {0}
        assert answers[-1].prefilled.cached_tokens == (edges[-1] - 1) // PAGE * PAGE
        assert rig.decode.status.prompt_tokens_computed == 3 * len(edges)


def test_preempted_requests_resume_through_new_grants(folder, is_tiny):
    prompts = [random_prompt(10 + seed, seed) for seed in range(8 if is_tiny else 3)]
    with Rig(folder, kv_cache_tokens=7 * PAGE, max_num_batched_tokens=CHUNK) as rig:
        answers = [rig.submit(prompt, 45) for prompt in prompts]
        rig.finish(*answers)
        status = rig.decode.status
    for prompt, answer in zip(prompts, answers, strict=True):
        assert len(answer.tokens) == 45
        assert_greedy(folder, prompt, answer.tokens)
    assert status.preemptions > 0
    assert status.grants > len(prompts)
    # One token for each admission, whether that took a grant or found all its pages cached.
    assert status.prompt_tokens_computed == len(prompts) + status.preemptions


def test_decode_worker_asks_only_for_the_rows_that_it_lacks(tiny_model):
    folder, prompt = tiny_model(), random_prompt(70)
    with Rig(folder) as rig:
        rig.ask(prompt, 1)
        assert rig.decode.status.kv_bytes_received == 69 * token_bytes(rig.decode)
        longer = prompt + random_prompt(30)
        assert_greedy(folder, longer, rig.ask(longer).tokens)
        assert rig.decode.status.kv_bytes_received == (69 + 99 - 64) * token_bytes(rig.decode)

        whole_pages = rig.ask(longer[:97])
        assert_greedy(folder, longer[:97], whole_pages.tokens)
        assert whole_pages.prefilled.cached_tokens == 96
        assert rig.decode.status.grants == 2


def test_a_cold_decode_worker_is_served_from_the_prefill_workers_cache(tiny_model):
    folder, prompt = tiny_model(), random_prompt(4 * PAGE + 1)
    with Rig(folder, decode=2) as rig:
        first = rig.ask(prompt)
        second = rig.ask(prompt, decode=rig.nodes[-1])
        assert rig.prefill.status.prompt_tokens_computed == 4 * PAGE
        assert rig.nodes[-1].status.kv_bytes_received == 4 * PAGE * token_bytes(rig.decode)
    assert (first.prefilled.cached_tokens, second.prefilled.cached_tokens) == (0, 4 * PAGE)
    assert_greedy(folder, prompt, second.tokens)


def test_a_window_sends_and_holds_only_its_live_pages(tiny_model):
    folder, prompt = tiny_model("mistral"), random_prompt(500)
    with Rig(folder, kv_cache_tokens=4 * PAGE, max_num_batched_tokens=CHUNK) as rig:
        assert_greedy(folder, prompt, rig.ask(prompt, 100).tokens)
        # The window of the last whole block begins at row 473, in the page from row 464 on.
        assert rig.decode.status.kv_bytes_received == (499 - 464) * token_bytes(rig.decode)


def test_a_handoff_brings_the_window_of_the_last_block_and_no_earlier_one(tiny_model):
    # Rows 64 to 98 arrive. A hit at 96 reads from row 73 on, and one at 80 from row 57.
    folder, prompt = tiny_model("mistral"), random_prompt(100)
    with Rig(folder) as rig:
        rig.ask(prompt, 1)
        for length, cached in (97, 96), (81, 0):
            again = rig.ask(prompt[:length], request={"prefill": None})
            assert again.prefilled.cached_tokens == cached
            assert_greedy(folder, prompt[:length], again.tokens)


def test_pages_go_out_while_the_prompt_is_still_computed(tiny_model):
    with Rig(tiny_model(), max_num_batched_tokens=CHUNK) as rig:
        writes = []
        write = rig.prefill.link.write

        def note(spans, after=None):
            writes.append(rig.prefill.engine.scheduler.counters.prompt_tokens_computed)
            return write(spans, after)

        rig.prefill.link.write = note
        rig.ask(random_prompt(4 * CHUNK + 1))
    assert writes[:4] == [CHUNK, 2 * CHUNK, 3 * CHUNK, 4 * CHUNK]


def test_short_prompts_stay_on_the_decode_worker_when_asked(tiny_model):
    folder = tiny_model()
    with Rig(folder, handoff=replace(HANDOFF, min_remote_tokens=30)) as rig:
        for length, grants in [(29, 0), (30, 1)]:
            prompt = random_prompt(length)
            assert_greedy(folder, prompt, rig.ask(prompt).tokens)
            assert rig.decode.status.grants == grants
        assert rig.decode.status.prompt_tokens_computed == 29 + 1


def test_tenants_with_different_salts_share_no_prefix(tiny_model):
    prompt = random_prompt(50)
    with Rig(tiny_model()) as rig:
        hits = [
            rig.ask(prompt, request={"cache_salt": salt}).prefilled.cached_tokens
            for salt in ["a", "b", "", "a"]
        ]
    assert hits == [0, 0, 0, 48]


def test_a_commit_is_sent_before_its_prompt_is_released(tiny_model):
    def note_held(message):
        if isinstance(message, Commit):
            held.append(rig.prefill.engine.cache.counts().held)
        return [message]

    with Rig(tiny_model()) as rig:
        held, rig.prefill.tamper = [], note_held
        rig.submit(random_prompt(3 * PAGE + 1), 1)
        rig.run_until(lambda: held)
        assert held[0] == 3 and rig.prefill.engine.cache.counts().held == 0


def test_watchers_learn_of_stored_and_evicted_prefixes(tiny_model):
    first, second, third = (random_prompt(3 * PAGE + 1, seed) for seed in range(3))
    with Rig(tiny_model(), kv_cache_tokens=6 * PAGE) as rig:
        rig.ask(first, 1)
        rig.send(rig.prefill, WatchCache())
        rig.run_until(lambda: rig.cache_events)
        rig.ask(second, 1)
        rig.ask(third, 1)
        rig.run_for(0.1)
    known = set()
    for news in rig.cache_events:
        known = (set() if news.reset else known) - set(news.evicted) | set(news.stored)
    expected = set()
    for prompt in (second, third):
        hashes = PrefixHashes(PAGE)
        hashes.extend(prompt, len(prompt))
        expected |= set(short_hashes(hashes.digests))
    assert len(rig.cache_events[0].stored) == 3
    assert known == expected


@pytest.mark.gpu
@pytest.mark.parametrize("variant", VARIANTS)
def test_graphs_and_overlapped_steps_give_the_same_tokens(tiny_model, variant):
    folder = tiny_model(variant)
    settings = {"kv_cache_tokens": 24 * PAGE, "max_num_batched_tokens": CHUNK, "max_num_seqs": 8}
    prompts = [random_prompt(length) for length in EDGES] * 2
    with Rig(folder, device="cuda", **settings) as rig:
        answers = []
        # On a busy card, prompts may arrive too slowly for their answers to crowd the pool.
        while len(answers) < 5 * len(prompts) and not (answers and rig.decode.status.preemptions):
            answers += [rig.submit(prompt, 70) for prompt in prompts]
            rig.finish(*answers)
        status = rig.decode.status
    for prompt, answer in zip(itertools.cycle(prompts), answers):
        assert_greedy(folder, prompt, answer.tokens)
    assert status.kernels["graphs"] == "on" and status.preemptions > 0
    assert status.prompt_tokens_computed == len(answers) + status.preemptions
