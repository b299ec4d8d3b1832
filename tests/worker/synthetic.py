"""A model with three unlike KV groups, whose every token depends on every live row of each."""

import torch

from engine.runner.model_runner import ModelRunner
from hardware.platform import resolve
from protocol.layout import KVCacheGroup

VOCAB_SIZE = 251
MODULUS = 1_000_003
KV_GROUPS = (
    KVCacheGroup(
        name="groups", heads=1, layers=2, parts=1, row_bytes=8, rows_per_page=4, tokens_per_row=4
    ),
    KVCacheGroup(
        name="window", heads=2, layers=1, parts=2, row_bytes=4, rows_per_page=8, keep_tokens=11
    ),
    KVCacheGroup(
        name="open", heads=1, layers=3, parts=1, row_bytes=12, rows_per_page=2, keep_tokens=3
    ),
)


def stamp(kv_group, value):
    """What a row holds: a different number in each of its words."""
    words = kv_group.planes * kv_group.row_bytes // 4
    return ((value * 31 + torch.arange(words)) % MODULUS).int().view(kv_group.planes, -1)


def summary(rows, first):
    """Depends on every word of the rows, and on their order."""
    total = 0
    for position, row in enumerate(rows, first):
        total += int((row.flatten().long() * torch.arange(1, row.numel() + 1)).sum()) * (
            position + 1
        )
    return total


def step(position, token, read, write):
    """Stores one token through `write(kv_group, row, words)`, and gives the next token."""
    for index in (1, 2):
        write(index, position, stamp(KV_GROUPS[index], token + index))
    if position % 4 == 3:
        group = [read(2, row) for row in range(position - 3, position + 1)]
        write(0, position // 4, stamp(KV_GROUPS[0], summary(group, 0) % MODULUS))
    total = 0
    for index, kv_group in enumerate(KV_GROUPS):
        first, end = kv_group.live_rows(position).start, (position + 1) // kv_group.tokens_per_row
        total += summary([read(index, row) for row in range(first, end)], first)
    return total % VOCAB_SIZE


def expected_answer(prompt, count):
    """With every row kept in a dictionary: no pages, no windows dropped, no handoff."""
    rows, tokens = {}, list(prompt)
    for position in range(len(prompt) + count - 1):
        following = step(
            position,
            tokens[position],
            lambda kv_group, row: rows[kv_group, row],
            lambda kv_group, row, words: rows.__setitem__((kv_group, row), words),
        )
        if position + 1 == len(tokens):
            tokens.append(following)
    return tokens[len(prompt) :]


class SyntheticModel:
    kv_groups = KV_GROUPS
    vocab_size = VOCAB_SIZE
    max_positions = 1024
    eos_token_ids = ()
    drafter = None
    weight_bytes = activation_bytes_per_token = 0

    def __init__(self):
        self.sampling_defaults = {}
        self.fingerprint = {"weights": "synthetic"}

    def forward(self, batch, pages):
        following = []
        for token, row, position in zip(
            batch.token_ids.tolist(),
            batch.req_indices.tolist(),
            batch.positions.tolist(),
            strict=True,
        ):

            def read(index, at, row=row):
                kv_group = KV_GROUPS[index]
                page = pages[index][batch.tables[index][row, at // kv_group.rows_per_page]]
                rows = page.view(torch.int32).view(kv_group.planes, kv_group.rows_per_page, -1)
                return rows[:, at % kv_group.rows_per_page]

            following.append(step(position, token, read, lambda i, at, new: read(i, at).copy_(new)))
        return batch.select(torch.tensor(following)[:, None])

    def logits(self, hidden):
        return torch.nn.functional.one_hot(hidden[:, 0], VOCAB_SIZE).float()


def load_synthetic(config, *_):
    return ModelRunner(SyntheticModel(), resolve(config))
