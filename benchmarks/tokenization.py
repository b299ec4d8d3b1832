"""Measures what a turn of a long conversation costs a real router, and the streams beside it.

Run `python -m benchmarks.tokenization`. It exits with 1 if a figure misses its target.
"""

import argparse
import asyncio
import contextlib
import functools
import gc
import io
import itertools
import json
import multiprocessing
import socket
import sysconfig
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

import aiohttp
import psutil
import uvloop
from huggingface_hub import snapshot_download
from msgspec.structs import replace

from benchmarks.router import TEXT, Figure, Rig, chat, run_router
from benchmarks.router_workers import MODEL, DecodeWorker
from router.config import RouterConfig
from router.text.tokenizer import Tokenizer

TURN_TOKENS = 1000
TURNS = 20
FIRST_TURNS = 5
STEP_S = 0.002
PAUSE_S = 0.02
TOOLS = [{"type": "function", "function": {"name": "read", "parameters": {"type": "object"}}}]
Body = dict[str, Any]


def source_code(tokenizer: Tokenizer, count: int) -> list[str]:
    """Return pieces of Python's own library, of a turn's length each."""
    pieces: list[str] = []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        tokens = tokenizer.encode(path.read_text("utf-8"), False)
        for end in range(TURN_TOKENS, len(tokens), TURN_TOKENS):
            pieces.append(tokenizer.decode(tokens[end - TURN_TOKENS : end]))
            if len(pieces) == count:
                return pieces
    raise SystemExit(f"Python's library has only {len(pieces) * TURN_TOKENS} tokens")


def agent(pieces: list[str]) -> Body:
    """Build a coding agent's loop, with a tool call and its result for each piece."""
    messages: list[Body] = [{"role": "user", "content": "Find the bug."}]
    for i, piece in enumerate(pieces):
        call = {"id": f"{i}", "function": {"name": "read", "arguments": json.dumps({"part": i})}}
        messages.append({"role": "assistant", "content": "I will read on.", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": f"{i}", "content": piece})
    return {"messages": messages, "tools": TOOLS, "tool_choice": "none"}


def document(pieces: list[str]) -> Body:
    """Build one text without special tokens, which grows at its end."""
    return {"prompt": "".join(pieces)}


@contextlib.asynccontextmanager
async def rig(folder: str, answer: list[int], block: int) -> AsyncIterator[Rig]:
    decode = DecodeWorker(answer, STEP_S, [])
    model = replace(MODEL, max_model_len=1 << 20, prefix_block=block)
    membership = decode.membership()
    membership = replace(membership, workers=[replace(membership.workers[0], model=model)])
    config = RouterConfig(folder=folder, served_model_name="model")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        process = multiprocessing.get_context("spawn").Process(
            target=run_router, args=(config, listener, membership)
        )
        process.start()
    try:
        async with aiohttp.ClientSession(url) as session:
            await (await session.post("/v1/completions", json={"prompt": "Warm up"})).read()
            yield Rig(session, psutil.Process(process.pid), decode)
    finally:
        process.kill()
        process.join()
        decode.close()


async def send(session: aiohttp.ClientSession, path: str, bodies: list[bytes]) -> None:
    for body in bodies:
        async with session.post(path, data=io.BytesIO(body)) as reply:
            reply.raise_for_status()
            await reply.read()
        await asyncio.sleep(PAUSE_S)


async def cpu_ms(
    under_test: Rig, path: str, bodies: list[bytes], yardstick: Callable[[], object]
) -> tuple[float, float]:
    """Return the mean for a request over all the router's threads, and the mean for `yardstick`.

    The two take turns, because a shared machine's speed drifts.
    """
    router_s = yardstick_s = 0.0
    for body in bodies:
        before = sum(under_test.router.cpu_times()[:2])
        await send(under_test.session, path, [body])
        router_s += sum(under_test.router.cpu_times()[:2]) - before
        before = time.process_time()
        yardstick()
        yardstick_s += time.process_time() - before
    return round(1000 * router_s / len(bodies), 1), round(1000 * yardstick_s / len(bodies), 1)


async def pause_ms(session: aiohttp.ClientSession, path: str, bodies: list[bytes]) -> float:
    """Return a stream's longest gap, including a step and the simulated worker's own delays."""
    async with session.post("/v1/chat/completions", json=chat(TEXT, 100_000)) as reply:
        sending, times = asyncio.create_task(send(session, path, bodies)), [time.perf_counter()]
        while not sending.done():
            await reply.content.readany()
            times.append(time.perf_counter())
        await sending
    return round(1000 * max(later - earlier for earlier, later in itertools.pairwise(times)), 1)


async def conversation(
    folder: str, path: str, shape: Callable[[list[str]], Body], tokens: int, block: int
) -> list[Figure]:
    tokenizer = Tokenizer(folder)
    first = tokens // TURN_TOKENS - TURNS // 2  # The later turns then average `tokens`.
    pieces = source_code(tokenizer, first + TURNS)
    text = "".join(pieces[: tokens // TURN_TOKENS])
    encode_whole = functools.partial(tokenizer.encode, text, False)

    def body(length: int, salt: str) -> bytes:
        return json.dumps(shape(pieces[:length]) | {"max_tokens": 1, "cache_salt": salt}).encode()

    def cold(salt: str) -> list[bytes]:
        return [body(tokens // TURN_TOKENS, f"{salt} {i}") for i in range(FIRST_TURNS)]

    async def later(salt: str) -> list[bytes]:
        await send(session, path, [body(first, salt)])
        return [body(first + 1 + i, salt) for i in range(TURNS)]

    gc.freeze()  # A garbage collection here would look like a pause in the router.
    async with rig(folder, tokenizer.encode(" ferry", False), block) as under_test:
        session = under_test.session
        cold_cpu, _ = await cpu_ms(under_test, path, cold("cpu"), encode_whole)
        later_cpu, whole = await cpu_ms(under_test, path, await later("cpu"), encode_whole)
        cold_pause = await pause_ms(session, path, cold("pause"))
        later_pause = await pause_ms(session, path, await later("pause"))
    name = shape.__name__
    return [
        Figure(f"{name}: encoding the whole text, and nothing else: CPU ms", whole),
        Figure(f"{name}: first turn: router's CPU ms", cold_cpu),
        Figure(f"{name}: later turn: router's CPU ms", later_cpu, at_most=round(whole / 10, 1)),
        Figure(f"{name}: first turn: longest pause in a stream, ms", cold_pause, at_most=20),
        Figure(f"{name}: later turn: longest pause in a stream, ms", later_pause, at_most=20),
    ]


async def measure(folder: str, tokens: int, block: int) -> bool:
    met = []
    for path, shape in ("/v1/chat/completions", agent), ("/v1/completions", document):
        met += [each.report() for each in await conversation(folder, path, shape, tokens, block)]
    return all(met)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tokenizer",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a model's name or folder",
    )
    parser.add_argument("--tokens", type=int, default=135_000, help="of a conversation")
    parser.add_argument(
        "--prefix-block", type=int, default=256, help="tokens a prefix hash; 256 is DeepSeek-V4's"
    )
    options = parser.parse_args()
    if options.tokens < TURNS * TURN_TOKENS:
        parser.error(f"--tokens must be at least {TURNS * TURN_TOKENS}")
    folder = options.tokenizer
    if not Path(folder).is_dir():
        folder = snapshot_download(folder, allow_patterns=["*.json", "*.jinja"])
    raise SystemExit(0 if uvloop.run(measure(folder, options.tokens, options.prefix_block)) else 1)


if __name__ == "__main__":
    main()
