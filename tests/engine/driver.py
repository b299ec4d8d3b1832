"""Drives a runner by hand, with shuffled pages and NaN wherever nothing may be read."""

import random

import torch

from engine.core.scheduler_output import PENDING_TOKEN, NewRequest, SchedulerOutput, TableWrite
from engine.runner.startup import load_runner
from protocol.config import EngineConfig
from protocol.requests import SamplingParams

GREEDY = SamplingParams(max_tokens=1)
SMALL = {"device": "cpu", "dtype": "float32", "kv_cache_tokens": 1024, "max_num_seqs": 8}


def small_runner(folder, **settings):
    return load_runner(EngineConfig(folder=str(folder), **(SMALL | settings)))


class Driver:
    def __init__(self, runner):
        self.runner = runner
        runner.pool.tensor.fill_(0xFF)
        self.free = [random.Random(0).sample(range(n), n) for n in runner.layout.pages]
        self.tables = {}
        self.lengths = {}

    def plan(self, feeds, sampled=None, sampling=GREEDY):
        """`feeds` maps rows to their next tokens, with None for the token sampled last."""
        plan = SchedulerOutput()
        for row, tokens in feeds.items():
            if tokens is None:
                tokens = [PENDING_TOKEN]
                plan.decodes += 1
            if row not in self.lengths:
                plan.new_requests.append(
                    NewRequest(row, sampling, sampling_key=(row + 1) << 40 | 7)
                )
            start = self.lengths.get(row, 0)
            self.lengths[row] = start + len(tokens)
            if sampled is None or row in sampled:
                plan.sampled.append(len(plan.req_indices))
            plan.req_indices.append(row)
            plan.starts.append(start)
            plan.counts.append(len(tokens))
            plan.token_ids += tokens
            for index, kv_group in enumerate(self.runner.layout.kv_groups):
                table = self.tables.setdefault((index, row), [])
                missing = kv_group.pages_for(self.lengths[row]) - len(table)
                if pages := [self.free[index].pop() for _ in range(missing)]:
                    plan.table_writes.append(TableWrite(index, row, len(table), pages))
                    table += pages
                self._poison(index, table, kv_group.live_rows(start).start)
        return plan

    def pages(self, index):
        layout = self.runner.layout
        kv_group, count = layout.kv_groups[index], layout.pages[index]
        raw = self.runner.pool.tensor[layout.offset(index) :][: count * kv_group.page_bytes]
        return raw.view(count, kv_group.planes, kv_group.rows_per_page, kv_group.row_bytes)

    def _poison(self, index, table, dead_rows):
        whole, rest = divmod(dead_rows, self.runner.layout.kv_groups[index].rows_per_page)
        if dead_rows:
            self.pages(index)[table[:whole]] = 0xFF
            self.pages(index)[table[whole], :, :rest] = 0xFF

    def generate(self, prompts, count, chunk=1 << 20, sampling=GREEDY):
        """Prompts advance by `chunk` tokens a step, beside the decodes of those that are done."""
        waiting = dict(enumerate(prompts)) if isinstance(prompts, list) else dict(prompts)
        answers = {row: [] for row in waiting}
        while any(len(answer) < count for answer in answers.values()):
            feeds = {row: None for row, answer in answers.items() if 0 < len(answer) < count}
            feeds |= {row: prompt[:chunk] for row, prompt in waiting.items()}
            waiting = {row: prompt[chunk:] for row, prompt in waiting.items() if prompt[chunk:]}
            sampled = [row for row in feeds if row not in waiting]
            tokens = self.runner.launch(self.plan(feeds, sampled, sampling)).result().tokens
            for row, token in zip(sampled, tokens, strict=True):
                answers[row].append(token)
        return list(answers.values())

    def prompt_logits(self, row, tokens):
        seen = []
        self.runner.launch(self.plan({row: tokens}, sampled=()), inspect_hidden=seen.append)
        return self.runner.logits(torch.cat(seen)).cpu()
