"""Overlapped steps, a GPU's normal mode, give the answers of steps that run one at a time."""

import itertools

import pytest

from tests.engine.spec_decode.injection import inject_answers
from tests.engine.spec_decode.test_output import DRAFTS, HOT, PROMPTS, REQUESTS, ask_all, by_prompt
from tests.support.late_runner import load_late_runner
from tests.worker.rig import Rig

SETTINGS = {"max_num_seqs": 4, "max_num_batched_tokens": 64}
ANSWER = 24


@pytest.fixture(scope="module", params=["plain", "ngram", "mtp"])
def rigs(request, tiny_model, with_head):
    """One engine whose steps finish at once, and a pair whose steps finish late."""
    folder = with_head.folder if request.param == "mtp" else tiny_model("qwen2-mixed")
    drafts = None if request.param == "plain" else DRAFTS
    with (
        Rig(folder, prefill=0, **SETTINGS) as prompt,
        Rig(folder, load=load_late_runner, speculative_tokens=drafts, **SETTINGS) as late,
    ):
        yield prompt, late
        assert late.prefill.engine.runner.overlapped
        assert drafts or late.decode.engine.runner.overlapped


@pytest.mark.parametrize("kind", [*REQUESTS, "more choices than fit"])
def test_answers_do_not_change(rigs, kind):
    prompt, late = rigs
    asked = REQUESTS.get(kind, {"request": {"choices": (0, 1, 2)}, **HOT, "presence_penalty": 1})
    expected = ask_all(prompt, PROMPTS, ANSWER, **asked)
    if late.decode.engine.drafts:
        inject_answers(late.decode, by_prompt(PROMPTS, expected), itertools.cycle([1, 3, 0, 2]))
    answers = ask_all(late, PROMPTS, ANSWER, **asked)
    for answer, wanted in zip(answers, expected, strict=True):
        assert (answer.choices, answer.finish_reasons) == (wanted.choices, wanted.finish_reasons)
        for ours, theirs in zip(answer.logprobs[0], wanted.logprobs[0], strict=True):
            assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-4)
