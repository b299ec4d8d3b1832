"""What routers ask of a worker beyond a plain request: priorities, begun choices and resets."""

from array import array

import pytest

from decode_worker.validation import MAX_PROMPT_LOGPROB_BYTES, validate_request
from protocol.requests import (
    YIELDING_PRIORITY,
    BroughtTokens,
    Generate,
    Logprobs,
    SamplingParams,
)
from protocol.status import ModelInfo
from protocol.wire import MAX_FRAME_BYTES
from tests.engine.core.bare import Bare, text
from tests.support.logprobs import packed
from tests.support.oracle import assert_greedy, random_prompt
from tests.worker.rig import Rig
from tests.worker.test_fetch import HELD, HERE, held_by
from tests.worker.test_offload import HISTORY, PAGE, SMALL_POOL, TURN, evict_after


def test_a_lower_priority_is_computed_first_however_long_it_is():
    bare = Bare(1 << 20)
    running, waiting = bare.add(text(50_000, 0)), bare.add(text(50_000, 1))
    assert bare.step() == [running]
    urgent = bare.add(text(20_000, 2), priority=-1)
    assert bare.step() == bare.step() == [urgent]
    assert bare.step() == [urgent, running] and not waiting.computed


def test_a_priority_reaches_the_prefill_worker(tiny_model):
    with Rig(tiny_model(), max_num_batched_tokens=32) as rig:
        usual = rig.submit(random_prompt(300, 0), 1)
        urgent = rig.submit(random_prompt(300, 1), 1, request={"priority": -1})
        rig.finish(urgent)
        assert not usual.prefilled
        rig.finish(usual)


@pytest.mark.parametrize("variant", ["llama", "qwen2-mixed"])
def test_begun_choices_go_on_together_from_one_handoff(tiny_model, variant):
    prompt, sampling = random_prompt(200), {"temperature": 1, "seed": 7}
    choices = {"choices": (0, 1, 2, 3), "cache_salt": "first"}
    with Rig(tiny_model(variant), max_num_seqs=2) as rig:
        whole = rig.ask(prompt, 30, request=choices, **sampling).choices
        begun = {choice: whole[choice][:length] for choice, length in enumerate([20, 0, 3, 29])}
        moved = choices | {"cache_salt": "second", "emitted": begun[0], "emitted_by_choice": begun}
        before = rig.prefill.status.prompt_tokens_computed
        rest = rig.ask(prompt, 30, request=moved, **sampling).choices
        assert {choice: begun[choice] + rest[choice] for choice in begun} == whole
        assert rig.prefill.status.prompt_tokens_computed - before < 2 * len(prompt)


def test_cached_tokens_name_where_they_came_from(tiny_model):
    with Rig(tiny_model(), **SMALL_POOL) as rig:
        evict_after(rig, HISTORY)
        assert rig.ask(TURN).prefilled.brought == BroughtTokens(host=6 * PAGE)
        assert rig.ask(TURN).prefilled.brought == BroughtTokens()
    with Rig(tiny_model()) as rig:
        rig.ask(history := random_prompt(HELD + 1), 1, request=HERE)
        answer = rig.ask([*history, 5], request=held_by(rig.decode))
        assert answer.prefilled.brought == BroughtTokens(peer=HELD)


@pytest.mark.parametrize("variant", ["llama", "qwen2-mixed"])
def test_answers_are_right_though_the_cache_is_reset_at_every_turn(tiny_model, variant):
    def reset_until_done():
        for node in rig.nodes:
            node.loop._admin._reset_cache()
        return all(answer.done for answer in answers)

    with Rig(tiny_model(variant), **SMALL_POOL) as rig:
        evict_after(rig, HISTORY)
        answers = [rig.submit(prompt, 30) for prompt in (TURN, HISTORY)]
        rig.run_until(lambda: answers[0].prefilled)
        rig.run_until(reset_until_done)
        rig.settle()  # The copies to the host that were under way have now ended.
        assert not any(tier.full.pages_of for n in rig.nodes for tier in n.engine.cache.tiers)
        for prompt, answer in zip((TURN, HISTORY), answers, strict=True):
            assert_greedy(tiny_model(variant), prompt, answer.tokens)


def test_a_flood_takes_short_steps_while_others_arrive_and_full_ones_otherwise():
    def advance():
        before = flood.computed
        bare.step()
        return flood.computed - before

    bare = Bare(1 << 20)
    flood = bare.add(text(100_000, 0), priority=YIELDING_PRIORITY)
    assert advance() == 8192
    quiet = bare.add(text(3001, 1))
    assert (advance(), quiet.computed) == (0, 3000)
    assert advance() == advance() == 1500


def test_a_first_token_leaves_out_the_floods_answers_but_never_twice():
    bare = Bare(1 << 20, max_num_seqs=16)
    flood = [bare.add(text(10, seed), 100, priority=YIELDING_PRIORITY) for seed in range(4)]
    bare.step()
    sizes = []
    for seed in range(4):
        bare.add(text(100, seed), 1, min_remote_tokens=0)
        sizes.append(len(set(bare.step()).intersection(flood)))
    assert sizes == [4, 0, 4, 0]


@pytest.mark.parametrize(("top", "length"), [(0, 699_050), (5, 284_359), (20, 102_300)])
def test_prompt_logprobs_of_the_longest_prompts_are_taken_and_fit_in_a_frame(top, length):
    """These lengths are the most that the first release took."""

    def problem(tokens):
        sampling = SamplingParams(max_tokens=1, seed=0, prompt_logprobs=top)
        request = Generate(
            request_id=0, prompt=array("I", [5] * tokens).tobytes(), sampling=sampling
        )
        return validate_request(request, model)

    model = ModelInfo(max_model_len=1 << 21, vocab_size=1 << 18, eos_token_ids=(), prefix_block=16)
    assert problem(length) is None and "too many for logprobs" in problem(2 * length)
    one = packed([Logprobs(-0.1, [1 << 17] * top, [-0.1] * top, rank=1 << 17)])
    assert length * len(one.packed) <= MAX_PROMPT_LOGPROB_BYTES < MAX_FRAME_BYTES
