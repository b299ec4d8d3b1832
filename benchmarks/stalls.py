"""Measures how long the worst legal requests hold up a real router's event loop.

Run `python -m benchmarks.stalls [WORD...]`, where the words choose cases. A timer on the loop notes
the longest gap between two of its turns: by the clock, which is what a stream sees on a quiet
machine, and in the CPU time of the router's threads, which other load hardly changes. It exits
with 1 if a gap is over 100 ms.
"""

import argparse
import asyncio
import contextlib
import io
import itertools
import json
import multiprocessing
import resource
import socket
import tempfile
import time
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
import psutil
import uvloop
from huggingface_hub import snapshot_download
from msgspec.structs import replace

from benchmarks.router_workers import MODEL, SECRET, DecodeWorker, Port
from benchmarks.stall_cases import CONTEXT, Case, cases
from protocol.requests import Delta, Generate, Logprobs, Outputs, Prefilled
from protocol.status import Membership
from router.config import RouterConfig
from router.server import serve
from router.text.tokenizer import Tokenizer
from tests.support.logprobs import packed

LIMIT_MS = 100
# The tokenizer's own template would leave tools and calls out.
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)
LONG_ANSWER_STEP = 64  # An answer of over 1,000 tokens gets this many a step, to save time.


class Worker(DecodeWorker):
    """Answers every choice with one token over and over, and with all logprobs that are asked."""

    def __init__(self, token: int) -> None:
        Port.__init__(self, "decode")
        self.prefills, self._token = {}, token

    def membership(self) -> Membership:
        [status] = super().membership().workers
        model = replace(MODEL, max_model_len=CONTEXT)
        return Membership(workers=[replace(status, model=model, max_num_seqs=256)], unified=True)

    async def _admit(self, peer: bytes, request: Generate) -> None:
        def scores(top: int | None, count: int) -> list[Logprobs] | None:
            if top is None:
                return None
            return [Logprobs(-1.2345678, [*range(1000, 1000 + top)], [-2.3456789] * top, 1)] * count

        id, sampling = request.request_id, request.sampling
        of_prompt = packed(scores(sampling.prompt_logprobs, request.prompt_length - 1) or [])
        prefilled = Prefilled(request_id=id, cached_tokens=0, prompt_logprobs=of_prompt)
        self.send(peer, Outputs(events=[prefilled]))
        left = sampling.max_tokens
        while left:
            left -= (count := min(left, LONG_ANSWER_STEP if sampling.max_tokens > 1000 else 1))
            step = Delta(
                request_id=id,
                token_ids=[self._token] * count,
                logprobs=scores(sampling.logprobs, count),
                finish_reason=None if left else "length",
            )
            self.send(peer, Outputs(events=[replace(step, choice=c) for c in request.choices]))
            await asyncio.sleep(0.002)


def run_router(
    config: RouterConfig, listener: socket.socket, members: Membership, gaps: Any
) -> None:
    async def updates() -> AsyncIterator[Membership]:
        yield members
        while True:
            began = time.perf_counter(), time.process_time()
            await asyncio.sleep(0.002)
            gaps[0] = max(gaps[0], time.perf_counter() - began[0])
            gaps[1] = max(gaps[1], time.process_time() - began[1])

    uvloop.run(serve(config, SECRET, listener, updates()))


async def send(session: aiohttp.ClientSession, path: str, body: bytes) -> tuple[int, int]:
    """Return the reply's status and size."""
    async with session.post(path, data=io.BytesIO(body)) as reply:
        return reply.status, sum([len(chunk) async for chunk in reply.content.iter_any()])


async def measure(folder: str, template: str, chosen: list[Case]) -> list[tuple[float, float]]:
    worker = Worker(Tokenizer(folder).encode("a", False)[0])
    config = RouterConfig(
        folder=folder, served_model_name="model", tool_call_parser="hermes", chat_template=template
    )
    spawn, results = multiprocessing.get_context("spawn"), []
    gaps = spawn.Array("d", 2, lock=False)
    with socket.create_server(("127.0.0.1", 0)) as listener, contextlib.closing(worker):
        router = spawn.Process(
            target=run_router, args=(config, listener, worker.membership(), gaps), daemon=True
        )
        router.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        async with aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout()) as session:
            await send(session, "/v1/completions", b'{"prompt": "Warm up"}')
            print(f"{'':58}{'clock, ms':>10}{'CPU, ms':>9}{'reply, MB':>11}{'router, MB':>12}")
            for case in chosen:
                body = json.dumps(case.body(), separators=(",", ":")).encode()
                gaps[:] = 0, 0
                replies = await asyncio.gather(
                    *itertools.starmap(send, [(session, case.path, body)] * case.at_once)
                )
                await asyncio.sleep(0.1)  # Freeing a request takes time too.
                if any(status != case.status for status, _ in replies):
                    raise RuntimeError(f"{case.name} was answered with {replies}")
                results.append((clock_ms := 1000 * gaps[0], cpu_ms := 1000 * gaps[1]))
                size, memory = (
                    replies[0][1] >> 20,
                    psutil.Process(router.pid).memory_info().rss >> 20,
                )
                print(
                    f"{case.name:58}{clock_ms:10.0f}{cpu_ms:9.0f}{size:11}{memory:12}", flush=True
                )
        router.kill()
        router.join()
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", help="only the cases whose names hold one of these")
    parser.add_argument("--busy-machine", action="store_true", help="judge by CPU time")
    options = parser.parse_args()
    folder = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.jinja"]
    )
    chosen = [c for c in cases() if any(word in c.name for word in options.words or [""])]
    with tempfile.NamedTemporaryFile("w") as template:
        print(TEMPLATE, file=template, flush=True)
        results = uvloop.run(measure(folder, template.name, chosen))
    worst = max(gaps[options.busy_machine] for gaps in results)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10
    print(f"The longest gap was {worst:.0f} ms, and the router's memory peaked at {peak} MB.")
    raise SystemExit(worst > LIMIT_MS)


if __name__ == "__main__":
    main()
