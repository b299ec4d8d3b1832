"""Keeps a cluster busy for the length of a block, and judges every answer afterwards."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.support.oracle import assert_greedy, random_prompt

CLIENTS = 2
ANSWER_TOKENS = 40
PAUSE_S = 0.2  # leaves the cores to the processes that start meanwhile


@contextlib.contextmanager
def under_load(server, folder):
    """Each client's last request is sent after the block has ended."""
    ended, answers = threading.Event(), []

    def ask(client):
        with server.client() as api:
            for number in itertools.count():
                last = ended.wait(PAUSE_S)
                prompt = random_prompt(50, f"{id(answers)}/{client}/{number}")
                stream = api.completions.create(
                    model=server.model,
                    prompt=prompt,
                    max_tokens=ANSWER_TOKENS,
                    temperature=0,
                    stream=True,
                    extra_body={"ignore_eos": True, "return_token_ids": True},
                )
                answers.append((prompt, [t for e in stream for t in e.choices[0].token_ids]))
                if last:
                    return

    with ThreadPoolExecutor(CLIENTS) as threads:
        clients = [threads.submit(ask, client) for client in range(CLIENTS)]
        try:
            yield
        finally:
            ended.set()
    for client in clients:
        client.result()
    for prompt, answer in answers:
        assert len(answer) == ANSWER_TOKENS
        assert_greedy(folder, prompt, answer)
