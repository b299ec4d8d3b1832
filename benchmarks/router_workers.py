"""Workers for benchmarks/router.py: the real wire protocol, with a clock in place of a model."""

import asyncio
import itertools
import time
from array import array
from collections import OrderedDict
from collections.abc import Iterator

import zmq
import zmq.asyncio

from protocol.prefix import PrefixHashes, short_hashes
from protocol.requests import CacheEvents, Cancel, Delta, Generate, Outputs, Prefilled, WatchCache
from protocol.status import Membership, ModelInfo, PairStatus, WorkerStatus
from protocol.wire import Codec

SECRET = "benchmark"
BLOCK = 16
CACHE_TOKENS = 1 << 16
MODEL = ModelInfo(max_model_len=1 << 15, vocab_size=1 << 18, eos_token_ids=(), prefix_block=BLOCK)


class Port:
    def __init__(self, name: str) -> None:
        self.name = name
        self.codec = Codec(SECRET, Generate | Cancel | WatchCache)
        self.socket = zmq.asyncio.Context.instance().socket(zmq.ROUTER)
        self.address = f"tcp://127.0.0.1:{self.socket.bind_to_random_port('tcp://127.0.0.1')}"
        self.watchers: list[bytes] = []
        self.tasks = {asyncio.create_task(self._listen())}

    def send(self, peer: bytes, message: Outputs | CacheEvents) -> None:
        self.socket.send_multipart([peer, self.codec.encode(message)])

    def generate(self, peer: bytes, request: Generate) -> None:
        raise ValueError(f"{self.name} is no decode worker")

    def close(self) -> None:
        for task in self.tasks:
            task.cancel()
        self.socket.close(linger=0)

    async def _listen(self) -> None:
        while True:
            peer, frame = await self.socket.recv_multipart()
            message = self.codec.decode(frame)
            if isinstance(message, WatchCache):
                self.watchers.append(peer)
            elif isinstance(message, Generate):
                self.generate(peer, message)


class PrefillWorker(Port):
    """Reads prompts in turn at a fixed rate, and keeps the most recently used blocks."""

    def __init__(self, name: str, tokens_per_s: float) -> None:
        super().__init__(name)
        self.computed = 0
        self._tokens_per_s = tokens_per_s
        self._cache: OrderedDict[int, None] = OrderedDict()
        self._busy = asyncio.Lock()

    async def read(self, request: Generate) -> int:
        """Compute a prompt, and return how many of its tokens were cached."""
        prompt, hashes = array("I", request.prompt), PrefixHashes(BLOCK)
        hashes.extend(prompt, len(prompt) - 1)
        names = short_hashes(hashes.digests)
        async with self._busy:
            hits = len(list(itertools.takewhile(self._cache.__contains__, names)))
            self.computed += len(prompt) - hits * BLOCK
            await asyncio.sleep((len(prompt) - hits * BLOCK) / self._tokens_per_s)
            for name in reversed(names):
                self._cache[name] = None
                self._cache.move_to_end(name)
            excess = len(self._cache) - CACHE_TOKENS // BLOCK
            evicted = [self._cache.popitem(last=False)[0] for _ in range(excess)]
        for peer in self.watchers:
            self.send(peer, CacheEvents(evicted=evicted, stored=names[hits:]))
        return hits * BLOCK


class DecodeWorker(Port):
    """Sends a first token at once, and then one message a step with a token for each request."""

    def __init__(self, answer: list[int], step_s: float, prefills: list[PrefillWorker]) -> None:
        super().__init__("decode")
        self.prefills = {worker.name: worker for worker in prefills}
        self.most_running = 0
        self._answer = answer
        self._peer = b""
        self._running: list[Iterator[Delta]] = []
        self.tasks.add(asyncio.create_task(self._step(step_s)))

    def membership(self) -> Membership:
        statuses = [
            WorkerStatus(
                id=worker.name,
                role="decode" if worker is self else "prefill",
                state="ready",
                address=worker.address,
                model=MODEL,
                pairs=[PairStatus(peer=name, healthy=True) for name in self.prefills],
                max_num_seqs=4096,
                max_num_batched_tokens=2048,
                kv_cache_tokens=1 << 24,
                min_remote_tokens=0,  # Every prompt goes to a prefill worker, if there is one.
            )
            for worker in [self, *self.prefills.values()]
        ]
        return Membership(workers=statuses, unified=not self.prefills)

    def generate(self, peer: bytes, request: Generate) -> None:
        task = asyncio.create_task(self._admit(peer, request))
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)

    async def _admit(self, peer: bytes, request: Generate) -> None:
        cached = await self.prefills[request.prefill].read(request) if request.prefill else 0
        deltas = self._deltas(request)
        prefilled = Prefilled(request_id=request.request_id, cached_tokens=cached)
        self.send(peer, Outputs(events=[prefilled, next(deltas)]))
        if request.sampling.max_tokens > 1:
            self._peer = peer
            self._running.append(deltas)

    def _deltas(self, request: Generate) -> Iterator[Delta]:
        count = request.sampling.max_tokens
        for i in range(count):
            yield Delta(
                request_id=request.request_id,
                token_ids=[self._answer[i % len(self._answer)]],
                finish_reason="length" if i == count - 1 else None,
            )

    async def _step(self, step_s: float) -> None:
        while True:
            began = time.monotonic()
            if deltas := [next(running) for running in self._running]:
                self.most_running = max(self.most_running, len(deltas))
                self.send(self._peer, Outputs(events=[*deltas]))
                pairs = zip(self._running, deltas, strict=True)
                self._running = [running for running, delta in pairs if not delta.finish_reason]
            await asyncio.sleep(max(0, began + step_s - time.monotonic()))
