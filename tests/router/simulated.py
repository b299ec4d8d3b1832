"""A real router, and workers that speak the real wire protocol but follow a script."""

import asyncio
import contextlib
import functools
import http.client
import itertools
import json
import socket
import threading
import time
from array import array

import openai
import uvloop
import zmq
import zmq.asyncio
from llguidance import LLMatcher, LLTokenizer
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from protocol.prefix import PrefixHashes, short_hashes
from protocol.requests import (
    CacheEvents,
    Cancel,
    Delta,
    Failed,
    Generate,
    Logprobs,
    Outputs,
    Prefilled,
    WatchCache,
)
from protocol.status import Membership, ModelInfo, PairStatus, WorkerStatus
from protocol.wire import Codec
from router.config import RouterConfig
from router.server import serve
from router.text.tokenizer import Tokenizer
from tests.support.logprobs import packed

SECRET = "the cluster's secret"
MODEL = "model"
EOS = 2
BLOCK = 16
HELLO = [{"role": "user", "content": "Hello"}]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)
    return value


def logprobs_of(token_id, alternatives):
    """Made up, but different for each token."""
    if alternatives is None:
        return None
    ranks = range(alternatives)
    return Logprobs(
        -token_id / 1024, [40 + rank for rank in ranks], [-1.0 - r for r in ranks], token_id
    )


class SimulatedWorker:
    def __init__(self, cluster, name, role, **status):
        self.id, self.role, self.status = name, role, status
        self.state = "ready"
        self.group = None  # the id of the worker that it is a data-parallel rank of
        self.max_model_len = cluster.max_model_len
        self.unhealthy = set()  # peers
        self.generates, self.cancels = [], []
        self.active = {}  # the open choices, by request
        self.cached = set()
        self.watchers = []
        self._cluster = cluster
        self._codec = Codec(SECRET, Generate | Cancel | WatchCache)
        self._socket = cluster.context.socket(zmq.ROUTER)
        self._socket.set(zmq.SNDHWM, 0)
        self.address = f"tcp://127.0.0.1:{self._socket.bind_to_random_port('tcp://127.0.0.1')}"
        self._tasks = [asyncio.create_task(self._listen())]

    def describe(self, prefills):
        model = ModelInfo(
            max_model_len=self.max_model_len,
            vocab_size=self._cluster.tokenizer.size + 5,
            eos_token_ids=(EOS,),
            sampling_defaults=self._cluster.sampling_defaults,
            prefix_block=BLOCK,
        )
        sizes = {"max_num_seqs": 256, "max_num_batched_tokens": 2048, "kv_cache_tokens": 1 << 20}
        sizes["min_remote_tokens"] = 0
        return WorkerStatus(
            id=self.id,
            role=self.role,
            state=self.state,
            address=self.address,
            model=model,
            pairs=[PairStatus(peer=p, healthy=p not in self.unhealthy) for p in prefills],
            running=sum(map(len, self.active.values())),
            **sizes | self.status,
        )

    def close(self):
        for task in self._tasks:
            task.cancel()
        self._socket.close(linger=0)

    def send_frame(self, router, frame):
        if not self._socket.closed:  # a decode worker may still name a killed one as its source
            self._socket.send_multipart([router, frame])

    def remember(self, request):
        """Caches the prompt, and returns how many of its tokens were cached before."""
        hashes = PrefixHashes(BLOCK, request.cache_salt)
        hashes.extend(request.prompt, len(request.prompt) - 1)
        names = short_hashes(hashes.digests)
        hits = len(list(itertools.takewhile(self.cached.__contains__, names)))
        self.cached.update(names)
        for router in self.watchers:
            self.send_frame(router, self._codec.encode(CacheEvents(stored=names[hits:])))
        return hits * BLOCK

    def _emit(self, router, event):
        self.send_frame(router, self._codec.encode(Outputs(events=[event])))

    async def _listen(self):
        while True:
            router, frame = await self._socket.recv_multipart()
            message = self._codec.decode(frame)
            if isinstance(message, WatchCache):
                self.watchers.append(router)
                events = CacheEvents(reset=True, stored=list(self.cached))
                self.send_frame(router, self._codec.encode(events))
            elif isinstance(message, Generate):
                message = replace(message, prompt=array("I", message.prompt).tolist())
                self.generates.append(message)
                self.active[router, message.request_id] = set(message.choices)
                self._tasks.append(asyncio.create_task(self._generate(router, message)))
            else:
                self.cancels.append(message)
                choices = self.active.get((router, message.request_id), set())
                choices -= choices if message.choice is None else {message.choice}

    async def _generate(self, router, request):
        cluster, sampling = self._cluster, request.sampling
        choices = self.active[router, request.request_id]
        source = cluster.workers.get(request.prefill, self)
        while cluster.hold_prefill and choices:
            await asyncio.sleep(0.002)
        if choices and cluster.failures:
            cause = cluster.failures.pop(0)
            if cluster.computes_in_vain:
                (self if cluster.computes_in_vain == "decode" else source).remember(request)
            self._emit(router, Failed(request_id=request.request_id, cause=cause, message="ouch"))
        elif choices:
            cached = max(source.remember(request), 0 if source is self else self.remember(request))
            scores = None
            if (top := sampling.prompt_logprobs) is not None:
                scores = packed([logprobs_of(token, top) for token in request.prompt[1:]])
            prefilled = Prefilled(
                request_id=request.request_id,
                cached_tokens=cached,
                prompt_logprobs=scores,
            )
            self._emit(router, prefilled)
            await asyncio.gather(*(self._decode(router, request, c, choices) for c in choices))
        del self.active[router, request.request_id]

    async def _decode(self, router, request, choice, choices):
        cluster, sampling = self._cluster, request.sampling
        script = itertools.chain(cluster.script(request, choice), itertools.repeat(EOS))
        answer, reason = list(itertools.islice(script, sampling.max_tokens)), "length"
        for i, token_id in enumerate(answer):
            if token_id in sampling.stop_token_ids and i >= sampling.min_tokens:
                answer, reason = answer[: i + 1], "stop"
                break
        done = len(emitted := request.emitted_by(choice))
        assert emitted == answer[:done]
        while choice in choices:
            if cluster.hold_after is not None and done >= cluster.hold_after:
                await asyncio.sleep(0.002)
                continue
            token_ids = answer[done : done + cluster.tokens_per_step]
            done += len(token_ids)
            scores = [logprobs_of(token_id, sampling.logprobs) for token_id in token_ids]
            delta = Delta(
                request_id=request.request_id,
                choice=choice,
                token_ids=token_ids,
                logprobs=None if sampling.logprobs is None else scores,
                finish_reason=reason if done == len(answer) else None,
            )
            self._emit(router, delta)
            if delta.finish_reason:
                choices.discard(choice)
            await asyncio.sleep(0)


class RouterUnderTest:
    """Runs router.server.serve on its own thread. `membership` is called for each update."""

    def __init__(self, folder, membership, secret=SECRET, relay=None, **settings):
        config = RouterConfig(folder=folder, served_model_name=MODEL, **settings)
        listener = socket.create_server(("127.0.0.1", 0))
        self.port = listener.getsockname()[1]
        self.client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{self.port}/v1",
            api_key=config.api_key or "unused",
            max_retries=0,
            timeout=120,
        )
        self.updates = 0

        async def updates():
            while True:
                if members := membership():
                    yield members
                    self.updates += 1
                await asyncio.sleep(0.02)

        self._loop = LoopThread()
        self._stopping = asyncio.Event()
        self._task = self._loop.call(
            asyncio.create_task, serve(config, secret, listener, updates(), relay, self._stopping)
        )

    @functools.cached_property
    def anthropic(self):
        import anthropic

        return anthropic.Anthropic(
            base_url=f"http://127.0.0.1:{self.port}",
            api_key=self.client.api_key,
            max_retries=0,
            timeout=120,
        )

    def stop_gracefully(self):
        self._loop.call(self._stopping.set)

    @property
    def stopped(self):
        return self._task.done()

    def close(self):
        async def stop():
            self._task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await self._task

        if not self.client.is_closed():
            self.client.close()
            self._loop.run(stop())
            self._loop.close()
        assert self._task.cancelled() or self._stopping.is_set()

    def settle(self):
        """Waits until the router has seen the present membership."""
        seen = self.updates
        wait_until(lambda: self.updates > seen + 1)

    def complete(self, prompt="Hello", **options):
        return self.client.completions.create(model=MODEL, prompt=prompt, **options)

    def chat(self, messages=HELLO, **options):
        return self.client.chat.completions.create(model=MODEL, messages=messages, **options)

    def start(self, path, body=None, headers=None):
        """Sends a request on a connection of its own, without waiting for the reply."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        raw = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, raw, headers or {})
        return connection

    def request(self, path, body=None, headers=None):
        return finish(self.start(path, body, headers))

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.request("/metrics").text)
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"kvferry_router_{name}" and labels.items() <= sample.labels.items()
        )

    def wait_until_idle(self):
        gauges = "num_requests_waiting", "num_requests_running", "charged_tokens"
        wait_until(lambda: not any(self.metric(gauge) for gauge in gauges))


def finish(connection):
    with contextlib.closing(connection):
        response = connection.getresponse()
        response.text = response.read().decode()
    is_json = response.headers.get_content_type() == "application/json"
    response.json = json.loads(response.text) if is_json else None
    return response


class LoopThread:
    def __init__(self):
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(60)

    def call(self, function, *arguments, **options):
        async def called():
            return function(*arguments, **options)

        return self.run(called())

    def close(self):
        self.run(asyncio.sleep(0))  # lets cancelled tasks end
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(60)
        self._loop.close()


class SimulatedCluster:
    """Tests steer every worker through the attributes here."""

    def __init__(self, folder, unified=False, max_model_len=4096):
        self.folder, self.unified, self.max_model_len = folder, unified, max_model_len
        self.tokenizer = Tokenizer(folder)
        self.sampling_defaults = {}
        self.say("Hello, world!")
        self.tokens_per_step = 1
        self.hold_prefill = False
        self.hold_after = None  # answer tokens
        self.failures = []  # causes, for the next requests
        self.computes_in_vain = None  # the role that caches a prompt before it fails
        self.controller_away = self.controller_is_new = False
        self.workers = {}
        self.routers = []
        self.context = zmq.asyncio.Context()
        self._numbers = itertools.count()
        self._loop = LoopThread()
        self.call = self._loop.call

    def encode(self, text):
        return self.tokenizer.encode(text, False)

    def say(self, *texts):
        """Choice i answers texts[i], and then EOS."""
        answers = [self.encode(text) for text in texts]
        self.script = lambda request, choice: answers[choice % len(answers)]

    def allows(self, text):
        """Whether a worker could write the text, and end there, under the last grammar."""
        tokenizer = LLTokenizer(f"{self.folder}/tokenizer.json", eos_token=EOS)
        matcher = LLMatcher(tokenizer, self.generates[-1].sampling.grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher.consume_tokens(self.encode(text)) and matcher.is_accepting()

    def add_worker(self, role, name=None, group=None, state="ready", **status):
        name = name or f"{role}-{next(self._numbers)}"
        worker = self.call(SimulatedWorker, self, name, role, **status)
        worker.group, worker.state = group, state
        self.workers = {**self.workers, name: worker}
        return worker

    def add_router(self, **settings):
        self.routers.append(RouterUnderTest(self.folder, self._membership, **settings))
        return self.routers[-1]

    def kill(self, worker, unlist=True):
        self.call(worker.close)
        if unlist:
            self.unlist(worker)

    def unlist(self, worker):
        self.workers = {name: w for name, w in self.workers.items() if w is not worker}

    def role(self, role):
        return [worker for worker in self.workers.values() if worker.role == role]

    @property
    def generates(self):
        return [request for worker in self.role("decode") for request in worker.generates]

    def wait_until_connected(self):
        for router in self.routers:
            router.settle()
            wait_until(lambda router=router: router.metric("workers") == len(self.workers))

    def wait_until_idle(self):
        for router in self.routers:
            router.wait_until_idle()
        wait_until(lambda: not any(worker.active for worker in self.workers.values()))

    def close(self):
        for router in self.routers:
            router.close()
        for worker in self.workers.values():
            self.kill(worker)
        self.call(self.context.destroy, linger=0)
        self._loop.close()

    def _membership(self):
        def describe():
            prefills = [worker.id for worker in self.role("prefill")]
            statuses = [
                worker.describe(prefills if worker.role == "decode" else [])
                for worker in self.workers.values()
            ]
            listed = {}
            for worker, status in zip(self.workers.values(), statuses, strict=True):
                if worker.group:
                    whole = WorkerStatus(id=worker.group, role=status.role, state=status.state)
                    whole = listed.setdefault(worker.group, replace(whole, model=status.model))
                    whole.ranks.append(replace(status, state="ready"))
                else:
                    listed[worker.id] = status
            workers = [] if self.controller_is_new else list(listed.values())
            return Membership(workers=workers, unified=self.unified)

        return None if self.controller_away else self.call(describe)
