"""Measures a real router process between simulated workers and clients.

Run `python -m benchmarks.router`. It exits with 1 if a figure misses its target.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import multiprocessing
import random
import resource
import socket
import statistics
import time
from array import array
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import psutil
import uvloop
import zmq
import zmq.asyncio
from huggingface_hub import snapshot_download

from benchmarks.router_dialects import DIALECTS, OUTPUTS, Dialect, Output
from benchmarks.router_workers import BLOCK, SECRET, DecodeWorker, PrefillWorker
from protocol.cluster import PolicyName
from protocol.requests import Generate, Outputs, SamplingParams
from protocol.status import Membership
from protocol.wire import Codec
from router.config import RouterConfig
from router.routing.load import Demand, WorkerLoad
from router.routing.policy import POLICIES, place
from router.server import serve
from router.text.tokenizer import Tokenizer

TEXT = "The ferry leaves at 7:45, weather permitting; 渡し船は朝に出ます。 Bring a coat.\n"


class Figure(NamedTuple):
    name: str
    value: float
    at_least: float | None = None
    at_most: float | None = None

    def report(self) -> bool:
        met = (self.at_least or 0) <= self.value <= (self.at_most or self.value)
        target = f">= {self.at_least:g}" if self.at_least else ""
        target += f"<= {self.at_most:g}" if self.at_most else ""
        print(f"{self.name:66}{self.value:10.6g}  {target}{'' if met else '  MISSED'}", flush=True)
        return met


class Rig(NamedTuple):
    session: aiohttp.ClientSession
    router: psutil.Process
    decode: DecodeWorker


def run_router(config: RouterConfig, listener: socket.socket, membership: Membership) -> None:
    async def updates() -> AsyncIterator[Membership]:
        while True:
            yield membership
            await asyncio.sleep(0.25)

    uvloop.run(serve(config, SECRET, listener, updates()))


@contextlib.asynccontextmanager
async def rig(
    folder: str, step_s: float, prefills: int = 0, answer: str = TEXT, **settings: Any
) -> AsyncIterator[Rig]:
    sources = [PrefillWorker(f"prefill-{i}", tokens_per_s=20_000) for i in range(prefills)]
    decode = DecodeWorker(Tokenizer(folder).encode(answer, False), step_s, sources)
    config = RouterConfig(folder=folder, served_model_name="model", **settings)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        process = multiprocessing.get_context("spawn").Process(
            target=run_router, args=(config, listener, decode.membership())
        )
        process.start()
    try:
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(url, connector=connector) as session:
            await (await session.post("/v1/completions", json={"prompt": "Warm up"})).read()
            yield Rig(session, psutil.Process(process.pid), decode)
    finally:
        process.kill()
        process.join()
        for worker in decode, *sources:
            worker.close()


def chat(content: str, max_tokens: int, **fields: Any) -> dict[str, Any]:
    messages = [{"role": "user", "content": content}]
    return {"messages": messages, "max_tokens": max_tokens, "stream": True, **fields}


async def streaming(
    folder: str, streams: int, step_s: float, tokens: int, **fields: Any
) -> list[Figure]:
    async def read(session: aiohttp.ClientSession) -> None:
        async with session.post("/v1/chat/completions", json=chat(TEXT, tokens, **fields)) as reply:
            events = (await reply.read()).split(b"\n\n")
        if len(events) != tokens + 2 or events[-2] != b"data: [DONE]":
            raise RuntimeError(f"a stream ended with {events[-2:]}")

    async with rig(folder, step_s) as (session, router, decode):
        before = sum(router.cpu_times()[:2])
        await asyncio.gather(*(read(session) for _ in range(streams)))
        rate = streams * tokens / (sum(router.cpu_times()[:2]) - before)
        name = f"{streams} streams, {step_s * 1000:g} ms a token" + "".join(
            f", {f}" for f in fields
        )
        return [
            Figure(f"{name}: tokens per CPU-second", round(rate), at_least=30_000),
            Figure(f"{name}: open at once", decode.most_running, at_least=streams),
            Figure(f"{name}: router's MB", router.memory_info().rss >> 20),
        ]


async def agent_streams(folder: str, dialect: Dialect, output: Output) -> list[Figure]:
    """Measure 128 streams that have tools, so that every token passes the parsers."""
    streams, tokens = 128, 1000
    body = dialect.body(TEXT, tokens)

    async def read(session: aiohttp.ClientSession) -> None:
        async with session.post(dialect.path, json=body) as reply:
            events = await reply.read()
        # Some tokens have no delta: they are markup, or part of a character.
        if events.count(dialect.deltas[output.kind]) < tokens / 2 or dialect.end not in events:
            raise RuntimeError(f"a stream of {output.name} ended with {events[-500:]!r}")

    parsers = {"tool_call_parser": output.parser, "reasoning_parser": "think"}
    answer = output.opening + output.text * (tokens // 10)
    async with rig(folder, 0.01, 0, answer, **parsers) as (session, router, _):
        before = sum(router.cpu_times()[:2])
        await asyncio.gather(*(read(session) for _ in range(streams)))
        rate = streams * tokens / (sum(router.cpu_times()[:2]) - before)
    name = f"{dialect.path}, {output.name}: tokens per CPU-second"
    return [Figure(name, round(rate), at_least=30_000)]


async def added_ttft(folder: str, repeats: int) -> list[Figure]:
    """Measure a request through the router, less the same one sent straight to the worker."""
    body = json.dumps(chat(TEXT * repeats, 1))
    prompt = array("I", Tokenizer(folder).encode(TEXT * repeats, False))
    request = Generate(request_id=0, prompt=prompt.tobytes(), sampling=SamplingParams(max_tokens=1))
    codec, routed, direct = Codec(SECRET, Outputs), [], []
    async with rig(folder, step_s=1) as (session, _, decode):
        with zmq.asyncio.Context.instance().socket(zmq.DEALER) as dealer:
            dealer.connect(decode.address)
            for _ in range(500):
                began = time.perf_counter()
                async with session.post("/v1/chat/completions", data=body) as reply:
                    reply.raise_for_status()
                    await reply.content.readline()
                    routed.append(time.perf_counter() - began)
                    await reply.read()
                began = time.perf_counter()
                await dealer.send(codec.encode(request))
                codec.decode(await dealer.recv())
                direct.append(time.perf_counter() - began)
    added = round(1000 * (statistics.median(routed) - statistics.median(direct)), 2)
    return [Figure(f"added TTFT, chat of {len(prompt)} tokens: median ms", added, at_most=2)]


def placement() -> list[Figure]:
    """Time the worst case: every worker has room, and holds a different part of the prompt."""
    draws = random.Random(0)
    hashes = [draws.getrandbits(64) for _ in range(8192 // BLOCK)]
    names = [f"worker-{i}" for i in range(256)]
    loads = [
        WorkerLoad(
            name,
            step_tokens=8192,
            max_sequences=256,
            pool_tokens=1 << 20,
            min_remote_tokens=0,
            partners=set(names[:128]),
            cached={*hashes[: draws.randint(1, len(hashes))], *range(4096)},
            tokens=draws.randrange(8192),
            sequences=draws.randrange(200),
        )
        for name in names
    ]
    times = []
    for _ in range(500):
        began = time.perf_counter()
        demand = Demand(8193, hashes=hashes, block=BLOCK)  # An old one would remember its lookups.
        place(POLICIES["cache-aware"], demand, loads[128:], loads[:128])
        times.append(time.perf_counter() - began)
    median = round(1000 * statistics.median(times), 2)
    return [Figure("placement, 256 workers, 8,192 tokens: median ms", median, at_most=1)]


async def conversations(folder: str, policy: PolicyName) -> tuple[float, float]:
    """Return the share of prompt tokens that were cached, and the busiest worker over the mean.

    48 users hold 4 conversations each, of 4 to 10 turns, under one system prompt of 256 tokens.
    """
    usages = []

    async def user(session: aiohttp.ClientSession, draws: random.Random) -> None:
        for _ in range(4):
            history = list(range(256))
            for _ in range(draws.randint(4, 10)):
                history += draws.choices(range(30_000), k=draws.randint(100, 700))
                body = {"prompt": history, "max_tokens": 1}
                async with session.post("/v1/completions", json=body) as reply:
                    usages.append((await reply.json())["usage"])
                await asyncio.sleep(draws.uniform(0, 0.4))

    async with rig(folder, 1, prefills=8, policy=policy) as (session, _, decode):
        await asyncio.gather(*(user(session, random.Random(seed)) for seed in range(48)))
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    work = [worker.computed for worker in decode.prefills.values()]
    return cached / sum(u["prompt_tokens"] for u in usages), max(work) / statistics.mean(work)


async def affinity(folder: str) -> list[Figure]:
    blind, _ = await conversations(folder, "round-robin")
    aware, busiest = await conversations(folder, "cache-aware")
    name = "conversations, 8 prefill workers"
    return [
        Figure(f"{name}: round-robin's hit rate", round(blind, 3)),
        Figure(f"{name}: cache-aware's hit rate", round(aware, 3)),
        Figure(f"{name}: their ratio", round(aware / blind, 2), at_least=2),
        Figure(f"{name}: busiest over mean", round(busiest, 2), at_most=1.5),
    ]


async def measure(folder: str) -> bool:
    met = [figure.report() for figure in placement()]
    for part in (
        lambda: streaming(folder, 128, 0.01, 1000),
        lambda: streaming(folder, 128, 0.01, 1000, stop=["\nUser:", "The end"]),
        lambda: streaming(folder, 2000, 0.1, 200),
        lambda: added_ttft(folder, 1),
        lambda: added_ttft(folder, 6),
        lambda: added_ttft(folder, 30),
        lambda: affinity(folder),
    ):
        met += [figure.report() for figure in await part()]
    return await measure_dialects(folder) and all(met)


async def measure_dialects(folder: str) -> bool:
    met = []
    for dialect, output in itertools.product(DIALECTS, OUTPUTS):
        met += [figure.report() for figure in await agent_streams(folder, dialect, output)]
    return all(met)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dialects", action="store_true", help="only compare the dialects")
    arguments = parser.parse_args()
    folder, run = arguments.tokenizer, measure_dialects if arguments.dialects else measure
    if not Path(folder).is_dir():
        folder = snapshot_download(folder, allow_patterns=["*.json", "*.jinja"])
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (4096, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )
    raise SystemExit(0 if uvloop.run(run(folder)) else 1)


if __name__ == "__main__":
    main()
