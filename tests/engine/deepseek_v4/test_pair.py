"""Through a real pair in float32, logprobs and greedy tokens are transformers'.

Two indexer scores within about 2e-6 of each other at the cut can swap places, and then move later
logits by more than the tolerance. These prompts have no such pair.
"""

import pytest

from protocol.prefix import PrefixHashes, short_hashes
from protocol.requests import WatchCache
from tests.engine.deepseek_v4.tiny import VARIANTS
from tests.support.oracle import assert_greedy, oracle_logits, random_prompt
from tests.worker.rig import Rig
from tests.worker.test_sampling import assert_logprobs

# The prefill worker hands over one token fewer: on both sides of groups, windows and pages.
EDGES = [1, 2, 4, 5, 6, 8, 9, 10, 16, 17, 18, 32, 33, 34, 128, 129, 130, 256, 257, 258, 386]
ALTERNATIVES = 20
ROOMY = {"kv_cache_tokens": 8192, "max_num_batched_tokens": 100}


def submit(rig, prompt, max_tokens=6, **settings):
    prompt = random_prompt(prompt) if isinstance(prompt, int) else prompt
    return prompt, rig.submit(prompt, max_tokens, logprobs=ALTERNATIVES, **settings)


def assert_exact(folder, prompt, answer, choice=0):
    assert answer.failed is None, answer.failed
    tokens = answer.choices[choice]
    reported = [*(answer.prefilled.prompt_logprobs or ()), *answer.logprobs[choice]]
    assert len(reported) >= len(tokens) > 0
    logits = oracle_logits(folder, prompt + tokens[:-1])[-len(reported) :]
    assert_logprobs(reported, logits, (prompt + tokens)[-len(reported) :], ALTERNATIVES)


def finish_exactly(rig, folder, requests):
    for prompt, answer in requests:
        rig.finish(answer)
        assert_exact(folder, prompt, answer)
        assert_greedy(folder, prompt, answer.tokens)


@pytest.fixture(scope="module", params=VARIANTS)
def folder(request, tiny_v4):
    return tiny_v4(request.param)


def test_a_mixed_batch_on_both_sides_of_every_boundary(folder):
    with Rig(folder, backend="shm", **ROOMY) as rig:
        finish_exactly(rig, folder, [submit(rig, length) for length in EDGES])
        assert rig.prefill.status.prompt_tokens_computed == sum(EDGES) - len(EDGES)
        assert rig.decode.status.prompt_tokens_computed == len(EDGES)


@pytest.mark.parametrize(("chunk", "length"), [(1, 22), (7, 135), (128, 300), (512, 400)])
def test_every_prompt_position_at_any_chunk_size(tiny_v4, chunk, length):
    with Rig(tiny_v4(), max_num_batched_tokens=chunk) as rig:
        request = submit(rig, length, prompt_logprobs=ALTERNATIVES)
        finish_exactly(rig, tiny_v4(), [request])
    assert len(request[1].prefilled.prompt_logprobs) == length - 1


def test_prefix_hits_end_on_a_page_of_entries(folder):
    first = random_prompt(530)
    with Rig(folder, **ROOMY) as rig:
        rig.ask(first, 1)
        for shared, hit in [(255, 0), (256, 256), (511, 256), (520, 512)]:
            prompt, answer = submit(rig, first[:shared] + random_prompt(3, seed=shared))
            finish_exactly(rig, folder, [(prompt, answer)])
            assert answer.prefilled.cached_tokens == hit


def test_a_decode_worker_resumes_from_a_boundary_that_it_decoded_across(tiny_v4):
    folder, prompt = tiny_v4(), random_prompt(230)
    with Rig(folder) as rig:
        turn = prompt + rig.ask(prompt, 30).tokens + random_prompt(5)
        request = submit(rig, turn, request={"prefill": None})
        finish_exactly(rig, folder, [request])
    assert request[1].prefilled.cached_tokens == 256


def test_preempted_requests_resume(folder):
    with Rig(folder, kv_cache_tokens=5 * 256, max_num_batched_tokens=100) as rig:
        finish_exactly(rig, folder, [submit(rig, length, 30) for length in (232, 246, 250)])
        assert rig.decode.status.preemptions > 0


def test_forks_go_their_own_ways_within_an_open_group(folder):
    with Rig(folder, **ROOMY) as rig:
        forks = {"request": {"choices": (0, 1, 2)}, "temperature": 1.0, "seed": 1}
        prompt, answer = submit(rig, 123, 10, **forks)
        rig.finish(answer)
    assert len({tuple(tokens) for tokens in answer.choices.values()}) == 3
    for choice in range(3):
        assert_exact(folder, prompt, answer, choice)


@pytest.mark.parametrize(
    ("tokens", "window_rows", "raw_rows"),
    # From 256 tokens on, the last page before that resume point crosses too.
    [(3, 3, 3), (128, 32, 8), (135, 39, 7), (399, 32 + 15, 8 + 7)],
)
def test_only_the_pages_to_go_on_and_to_resume_cross(tiny_v4, tokens, window_rows, raw_rows):
    with Rig(tiny_v4()) as rig:
        rig.ask(random_prompt(tokens + 1), 1)
        received = rig.decode.status.kv_bytes_received
    entries = 2 * (tokens // 4 * (32 + 16) + tokens // 128 * 32)
    raw = 2 * (raw_rows * 4 * (32 + 16) + tokens % 128 * 2 * 32)
    assert received == 4 * (entries + raw + 5 * window_rows * 32)


def test_routers_hear_of_prefixes_under_the_names_that_they_compute(tiny_v4):
    prompt = random_prompt(600)
    with Rig(tiny_v4()) as rig:
        rig.ask(prompt, 1)
        rig.send(rig.prefill, WatchCache())
        rig.run_until(lambda: rig.cache_events)
        hashes = PrefixHashes(rig.prefill.status.model.prefix_block)
    hashes.extend(prompt, len(prompt))
    (events,) = rig.cache_events
    assert events.stored == events.stored_windows == short_hashes(hashes.digests)
    assert len(hashes.digests) == 2
