"""Long prompts with short answers, from more clients than the prefill workers can keep up with."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.support.oracle import assert_greedy, random_prompt

CLIENTS = 8
ANSWER_TOKENS = 2
# No prompt is read within this TTFT, and no step takes this TPOT.
SETTINGS = {"autoscale_window_s": 2, "ttft_target_s": 0.005, "tpot_target_s": 5}
SETTINGS |= {"kv_cache_tokens": 65536, "drain_grace_s": 1}


@contextlib.contextmanager
def long_prompts(api, model, folder):
    """Every request of the block must be answered, with the oracle's tokens."""
    seeds, enough, answers = itertools.count(), threading.Event(), []

    def keep_asking():
        while not enough.is_set():
            prompt = random_prompt(1000, next(seeds))
            reply = api.completions.create(
                model=model,
                prompt=prompt,
                max_tokens=ANSWER_TOKENS,
                temperature=0,
                extra_body={"ignore_eos": True, "return_token_ids": True},
            )
            answers.append((prompt, reply.choices[0].token_ids))

    with api, ThreadPoolExecutor(CLIENTS) as threads:
        clients = [threads.submit(keep_asking) for _ in range(CLIENTS)]
        try:
            yield
        finally:
            enough.set()
    for client in clients:
        client.result()
    assert answers
    for prompt, answer in answers:
        assert len(answer) == ANSWER_TOKENS
        assert_greedy(folder, prompt, answer)
