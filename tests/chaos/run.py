"""Serves seeded requests from a real `kvferry serve` under seeded faults, and judges the outcome.

    python -m tests.chaos.run --device cpu --seed 1

The seed fixes the requests and the order of the faults. Timing, and so each victim, may differ.
"""

import argparse
import asyncio
import contextlib
import os
import random
import re
import statistics
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp
import psutil
import torch
import transformers

from tests.chaos.faults import DECK, Saboteur, deal, until
from tests.chaos.load import judge, longest_pause, make_requests, send
from tests.support.serving import alive, environment, serve
from tests.support.tiny_models import save_tiny_model

WARM_SHARE = 1 / 3  # of the run, after which memory must stay flat
TOKENS_BEFORE_A_FAULT = 8
HOST_TIER_GIB = 0.02  # some 27,000 tokens


@dataclass
class Report:
    lines: list = field(default_factory=list)
    problems: list = field(default_factory=list)

    def check(self, holds, line):
        self.lines.append(f"{'ok  ' if holds else 'FAIL'} {line}")
        if not holds:
            self.problems.append(line)

    def note(self, line):
        self.lines.append(f"     {line}")

    def __str__(self):
        return "\n".join(self.lines)


def parse(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], default="cpu", help="of the workers")
    add("--transport", default="auto", help="as for kvferry serve")
    add("--seed", type=int, default=0, help="of the requests and the faults")
    add("--requests", type=int, default=10_000, help="in all")
    add("--faults", type=int, default=100, help="not counting client disconnects")
    add("--kinds", nargs="+", choices=list(DECK), default=list(DECK), metavar="KIND", help="faults")
    add("--prefill", type=int, default=4, help="workers at first")
    add("--decode", type=int, default=5, help="workers at first")
    add("--tp", type=int, default=1, help="of every worker")
    add("--dp", type=int, default=1, help="of every worker; above 1, the model has experts")
    add("--clients", type=int, default=96, help="requests under way at once")
    add("--longest-answer", type=int, default=64, help="in tokens")
    add("--longest-conversation", type=int, default=3000, help="in tokens")
    add("--kv-cache-tokens", type=int, default=8192, help="of every pool; its host tier has more")
    add("--speculative-tokens", type=int, default=3, help="drafted by n-grams")
    add("--most-growth-mib", type=float, default=16, help="of a process that counts as flat")
    add("--log", type=Path, help="a file for the cluster's log")
    options = parser.parse_args(arguments)
    if not (options.prefill >= 1 and options.decode >= 2):
        parser.error("it takes a prefill worker and two decode workers")
    if not 3 <= options.faults <= options.requests / 10:
        parser.error("it takes 3 faults or more, and 10 requests for each")
    if (
        options.longest_conversation
        and not 512 <= options.longest_conversation <= options.kv_cache_tokens
    ):
        parser.error("a conversation takes from 512 tokens up to --kv-cache-tokens, or 0 for none")
    return options


def run(options, model, folder):
    ranks = options.tp * options.dp * (options.prefill + options.decode + 4)
    flags = [
        *("--prefill", options.prefill, "--decode", options.decode, "--device", options.device),
        *("--transport", options.transport, "--dtype", "float32", "--cpu-threads", 1),
        *("--gpu-memory-utilization", round(0.8 / ranks, 3)),
        *("--prefill-tp", options.tp, "--decode-tp", options.tp),
        *("--prefill-dp", options.dp, "--decode-dp", options.dp),
        *("--kv-cache-tokens", options.kv_cache_tokens, "--kv-offloading-size", HOST_TIER_GIB),
        *("--max-num-seqs", 32, "--max-num-batched-tokens", 128, "--min-fetch-tokens", 32),
        *("--speculative-tokens", options.speculative_tokens),
        *("--shared-gpu-step-interval-s", 0, "--drain-grace-s", 0.2),
    ]
    env = environment(Path(__file__).with_name("site"), CHAOS_FOLDER=str(folder))
    sizes = options.requests, options.longest_answer, options.longest_conversation
    requests = list(make_requests(random.Random(options.seed), *sizes))
    report = Report()
    with serve(model, *flags, env=env) as server:
        try:
            asyncio.run(_storm(options, server, folder, requests, report))
        finally:
            if options.log:
                options.log.write_text(server.log)
    failed = [f"{request.id}: {request.failure}" for request in requests if request.failure]
    report.check(
        not failed, f"{len(failed)} of {len(requests):,} requests failed {failed[:5] or ''}"
    )
    print(f"{len(failed)} requests failed; the oracle now reads every answer")
    verdict = judge(model, requests)
    report.check(
        verdict.tokens and not verdict.wrong,
        f"{len(verdict.wrong)} answers differ from the oracle, in {verdict.tokens:,} tokens with "
        f"{verdict.near_ties} near ties forgiven {verdict.wrong[:5] or ''}",
    )
    return report


async def _storm(options, server, folder, requests, report):
    draws, began = random.Random(f"faults {options.seed}"), time.monotonic()
    faults = deal(draws, options.faults, options.kinds)
    seats = asyncio.Semaphore(options.clients)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        saboteur = Saboteur(server, session, folder, draws)
        founders = saboteur.workers  # a later worker may still be warming up
        watching, clients = asyncio.create_task(saboteur.watch()), []

        async def client(request):
            while request.follows and not request.follows.ended:
                await asyncio.sleep(0.05)
            async with seats:
                await send(session, server.url, server.model, request)

        for number, fault in enumerate(faults):
            if number == round(WARM_SHARE * len(faults)):
                warm = _memory(server, founders)
            await saboteur.prepare(fault)
            first, end = (len(requests) * n // len(faults) for n in (number, number + 1))
            batch = requests[first:end]
            clients += [asyncio.create_task(client(request)) for request in batch]
            if fault == "corrupt":  # it lies in wait for the batch's first write
                outcome = await saboteur.inflict(fault)
            await until(lambda batch=batch: _is_under_way(batch), "answers to begin")
            if fault != "corrupt":
                outcome = await saboteur.inflict(fault)
            print(f"{time.monotonic() - began:6.1f} s  {number + 1:3}. {fault} {outcome or ''}")
            if fault == "kill decode":  # so that the next fault is not timed with it
                await _until_each_advances([r for r in requests if r.heard_at and not r.ended])
        await asyncio.gather(*clients)
        seconds = time.monotonic() - began
        await until(saboteur.is_whole, "the pools to be whole again")
        with contextlib.suppress(AssertionError):  # what is still held is reported below
            await asyncio.to_thread(server.wait_until_idle)
        watching.cancel()

    hang_ups = sum(request.hangs_up_after is not None for request in requests)
    report.note(f"seed {options.seed}: {len(faults)} faults and {hang_ups} client disconnects")
    report.note(", ".join(f"{count} x {kind}" for kind, count in Counter(faults).most_common()))
    workers = server.workers()
    report.note(f"{seconds:.0f} s on {workers[0]['device']}, over {workers[0]['transport']}")
    _report_moves(server.log, saboteur.kills, requests, report)
    caught, damaged = saboteur.total("checksum_failures"), faults.count("corrupt")
    report.check(
        caught or not damaged,
        f"checksums were seen to refuse {caught} of {damaged} damaged handoffs",
    )
    _report_coverage(options, saboteur, requests, report)
    held = sum(worker["pages"]["held"] for worker in workers)
    report.check(not held, f"{held} pages are held at the end")
    growth = {
        name: (now - warm[name, process]) / 2**20
        for (name, process), now in _memory(server, founders).items()
        if (name, process) in warm
    }
    report.check(
        max(growth.values()) < options.most_growth_mib,
        "memory over the last two thirds, in MiB: "
        + ", ".join(f"{name} {mib:+.1f}" for name, mib in growth.items()),
    )


def _is_under_way(batch):
    streaming = (not r.ended and len(r.heard_at) >= TOKENS_BEFORE_A_FAULT for r in batch)
    return sum(streaming) >= 4 or 2 * sum(request.ended for request in batch) > len(batch)


async def _until_each_advances(streams):
    await asyncio.sleep(0.05)  # for the tokens that were on their way
    heard = {stream: len(stream.heard_at) for stream in streams}
    await until(lambda: all(s.ended or len(s.heard_at) > heard[s] for s in streams), "the streams")


def _report_coverage(options, saboteur, requests, report):
    """A run in which one of these never happened says nothing about it."""
    paths = Counter(request.dialect.path for request in requests if request.dialect)
    report.note(", ".join(f"{count:,} turns by {path}" for path, count in sorted(paths.items())))
    for counter, expected in (
        ("fetched_tokens", options.longest_conversation),
        ("reloaded_tokens", options.longest_conversation),
        ("accepted_drafts", options.speculative_tokens),
    ):
        report.check(
            saboteur.total(counter) or not expected, f"{saboteur.total(counter):,} {counter}"
        )


def _report_moves(log, kills, requests, report):
    by_id = {request.id: request for request in requests}
    moves = re.findall(r"(chaos-\d+) is placed again: ([\w-]+)", log)
    report.note(f"a request was placed again {len(moves):,} times")
    killed_at = dict(kills)
    pauses = [longest_pause(by_id[r], killed_at[w]) for r, w in moves if w in killed_at]
    if pauses := [pause for pause in pauses if pause]:
        report.note(
            f"{len(pauses)} streams on killed workers resumed, recomputation included, after "
            f"{statistics.median(pauses):.2f} s (median) and {max(pauses):.2f} s at most"
        )


def _memory(server, workers):
    """The private memory of the router, the controller and those of the workers that live."""
    names = {worker["pid"]: worker["id"] for worker in workers}
    names[server.process.pid] = "router"
    sizes = {}
    for process in alive([psutil.Process(server.process.pid), *server.descendants()]):
        with contextlib.suppress(psutil.NoSuchProcess):
            is_controller = process.name().startswith("ray::Controller")
            if name := "controller" if is_controller else names.get(process.pid):
                memory = process.memory_info()
                sizes[name, process] = memory.rss - memory.shared
    return sizes


def main():
    options = parse()
    sys.stdout.reconfigure(line_buffering=True)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(min(8, len(os.sched_getaffinity(0))))
    with tempfile.TemporaryDirectory() as folder:
        variant, context = "qwen3-moe" if options.dp > 1 else "llama", options.kv_cache_tokens
        model = save_tiny_model(Path(folder, "model"), variant, max_position_embeddings=context)
        report = run(options, model, Path(folder))
    print(report)
    return bool(report.problems)


if __name__ == "__main__":
    sys.exit(main())
