"""A graph that read a temporary host buffer would go wrong once that memory was used again."""

import itertools
import os
import random

import pytest
import torch

from engine.core.sequence import Sequence
from engine.engine import Engine
from engine.runner.startup import load_runner
from protocol.config import EngineConfig
from protocol.requests import SamplingParams
from tests.engine.spec_decode.injection import had_room, inject, watch_drafts
from tests.support.oracle import assert_greedy, random_prompt

DRAFTS, ANSWER = 3, 60
STEPS = int(os.environ.get("KVFERRY_REPLAY_STEPS", 2000))  # fewer under compute-sanitizer


def build(folder, **settings):
    config = EngineConfig(
        folder=folder,
        device="cuda",
        dtype="float32",
        speculative_tokens=DRAFTS,
        kv_cache_tokens=8192,
        max_num_batched_tokens=256,
        max_num_seqs=8,
        **settings,
    )
    return Engine(load_runner(config))


@pytest.mark.gpu
@pytest.mark.parametrize("drafter", ["with_head", "with_dspark"])
def test_replayed_steps_match_eager_ones_while_batches_and_host_memory_change(request, drafter):
    folder = request.getfixturevalue(drafter).folder
    prompts = [random_prompt(length) for length in (1, 3, 17, 70, 101, 126, 128, 230)]
    eager, eager_drafts = build(folder, enforce_eager=True), {}

    def record(sequence, drafts, _):
        eager_drafts[sequence.prompt_length, len(sequence.tokens)] = drafts

    watch_drafts(eager, record)
    eager.drafts.guess = lambda sequence, count: []
    answers = eager.generate(prompts, SamplingParams(max_tokens=ANSWER + 2 * DRAFTS))
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_greedy(folder, prompt, answer)
    expected = {len(prompt): answer for prompt, answer in zip(prompts, answers, strict=True)}

    engine, draws, sequences, batches = build(folder), random.Random(0), [], []

    def compare(sequence, drafts, _):
        if had_room(sequence, drafts):
            assert drafts == eager_drafts[sequence.prompt_length, len(sequence.tokens)]

    watch_drafts(engine, compare)
    counts = (draws.randint(0, DRAFTS) for _ in itertools.count())
    inject(engine, lambda own, _: expected[own.prompt_length][len(own.answer) :], counts)
    run_verify = engine.runner._graphs.run_verify
    engine.runner._graphs.run_verify = lambda *step: (
        batches.append(step[1].decodes) or run_verify(*step)
    )
    while len(batches) < STEPS:
        if not engine.scheduler.running or draws.random() < 0.15:
            prompt = draws.choice(prompts)
            # With min_tokens, sampling waits for the step before. It changes no token here.
            least = int(draws.random() < 0.1)
            sampling = SamplingParams(max_tokens=draws.randint(2, ANSWER), min_tokens=least)
            sequences.append(Sequence(prompt[:], len(prompt), sampling))
            engine.scheduler.add(sequences[-1])
        while engine.scheduler.running + engine.scheduler.waiting and not engine.step().launched:
            pass
        # Reuses every staging buffer that the allocator believes to be free.
        churn = [torch.empty(1 << bits, dtype=torch.int32, pin_memory=True) for bits in range(12)]
        for buffer in churn:
            buffer.fill_(1 << 30)
    for sequence in sequences:
        assert sequence.answer == expected[sequence.prompt_length][: len(sequence.answer)]
    assert engine.scheduler.counters.accepted_drafts > STEPS / 2 and len(set(batches)) > 3
