"""Real workers in this process, turned by hand, so that a test can hold or damage one event."""

import itertools
import time
from array import array
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import torch
from msgspec.structs import replace

from engine.runner.startup import load_runner
from protocol.config import HandoffConfig
from protocol.requests import (
    CacheEvents,
    Cancel,
    Delta,
    Failed,
    Generate,
    Outputs,
    SamplingParams,
)
from tests.support.workers import SECRET, worker_config
from transport.channel import ZmqChannel
from worker.worker import Worker

# Quick to repeat itself, and too patient for a slow machine to trip.
HANDOFF = HandoffConfig(min_remote_tokens=0, repeat_s=0.05, peer_timeout_s=600, drain_timeout_s=600)


@dataclass
class Answer:
    request_id: int
    open_choices: set
    choices: dict = field(default_factory=lambda: defaultdict(list))
    logprobs: dict = field(default_factory=lambda: defaultdict(list))
    finish_reasons: dict = field(default_factory=dict)
    prefilled: object = None
    failed: Failed | None = None

    @property
    def tokens(self):
        assert self.failed is None, self.failed
        return self.choices[0]

    @property
    def done(self):
        return self.failed is not None or not self.open_choices


class Node:
    def __init__(self, stack, config, load):
        self.worker = Worker(config, SECRET, load)
        self.loop = self.worker.build(stack)
        self.engine = self.loop.engine
        self.frozen = False
        # Sees each message that this worker sends, and returns those to send instead.
        self.tamper = lambda message: [message]
        send = self.loop.channel.send
        self.loop.channel.send = lambda to, message: all(
            [send(to, replacement) for replacement in self.tamper(message)]  # noqa: C419
        )
        self._poison_unused_pages()

    @property
    def id(self):
        return self.worker.status().id

    @property
    def status(self):
        self.worker.refresh(self.loop)
        return self.worker.status()

    @property
    def link(self):
        """Its link to the only peer that it writes to."""
        [[rank_link]] = self.loop.rank_group.transfer_worker.links.values()
        return rank_link.link

    def page_bytes(self, kv_group, page):
        layout = self.engine.runner.layout
        size = layout.kv_groups[kv_group].page_bytes
        return self.engine.runner.pool.tensor[layout.offset(kv_group) + page * size :][:size]

    def _poison_unused_pages(self):
        """A page is all NaN when it is handed out, so a row read too early spoils the answer."""
        for kv_group, pages in enumerate(self.engine.cache.pages):

            def allocate(count, kv_group=kv_group, allocate=pages.allocate):
                fresh = allocate(count)
                for page in fresh:
                    self.page_bytes(kv_group, page).fill_(0xFF)
                if self.engine.runner.pool.gpu is not None:
                    torch.cuda.synchronize()
                return fresh

            pages.allocate = allocate


class Rig:
    """Plays the router and the controller. Leaving it checks that no page is still held."""

    def __init__(self, folder, prefill=1, decode=1, handoff=HANDOFF, load=load_runner, **engine):
        self._stack = ExitStack()
        self._settings = {"folder": folder, "handoff": handoff, **engine}
        self._load = load
        self._ids = itertools.count()
        self._answers = {}
        self._lines = {}
        self.cache_events = []
        self.channel = ZmqChannel("127.0.0.1", SECRET, Outputs | CacheEvents)
        self._stack.callback(self.channel.close)
        self.nodes = []
        with self._closing_on_failure():
            for role in ["prefill"] * prefill + ["decode"] * decode:
                self.add(role)

    def __enter__(self):
        with self._closing_on_failure():
            self.pair_up()
        return self

    @contextmanager
    def _closing_on_failure(self):
        """A ZMQ context that is left to the garbage collector hangs some later test."""
        with ExitStack() as on_failure:
            on_failure.push(self._stack)
            yield
            on_failure.pop_all()

    def __exit__(self, kind, *_):
        with self._stack:
            if kind is None:
                self.settle()

    @property
    def prefill(self):
        return next((node for node in self.nodes if node.id.startswith("prefill")), None)

    @property
    def decode(self):
        return next(node for node in self.nodes if node.id.startswith("decode"))

    def add(self, role, **overrides):
        config = worker_config(f"{role}-{next(self._ids)}", **{**self._settings, **overrides})
        self.nodes.append(Node(self._stack, config, self._load))
        return self.nodes[-1]

    def announce(self):
        statuses = [node.status for node in self.nodes]
        for node in self.nodes:
            node.worker.set_peers(statuses)
            node.worker.refresh(node.loop)

    def pair_up(self):
        self.announce()
        self.run_until(lambda: all(pair.healthy for n in self.nodes for pair in n.status.pairs))

    def turn(self):
        moved = [node.loop.run_once() for node in self.nodes if not node.frozen]
        for _, message in self.channel.receive(0 if any(moved) else 0.001):
            if isinstance(message, CacheEvents):
                self.cache_events.append(message)
            else:
                for event in message.events:
                    self._record(self._answers[event.request_id], event)

    def run_until(self, condition):
        deadline = time.monotonic() + 240
        while not condition():
            assert time.monotonic() < deadline, [node.status for node in self.nodes]
            self.turn()

    def run_for(self, seconds):
        end = time.monotonic() + seconds
        self.run_until(lambda: time.monotonic() > end)

    def settle(self):
        def idle(status):
            return status.pages.held == status.running == status.waiting == 0

        self.run_until(lambda: all(idle(node.status) for node in self.nodes))

    def send(self, node, message):
        if node not in self._lines:
            self._lines[node] = self.channel.dial(node.status.address)
        assert self.channel.send(self._lines[node], message)

    def hang_up(self, node):
        self.channel.hang_up(self._lines.pop(node))

    def submit(self, prompt, max_tokens=8, decode=None, request=None, **sampling):
        message = Generate(
            request_id=next(self._ids),
            prompt=array("I", prompt).tobytes(),
            sampling=SamplingParams(max_tokens=max_tokens, **sampling),
            prefill=self.prefill and self.prefill.id,
        )
        message = replace(message, **(request or {}))
        self._answers[message.request_id] = Answer(message.request_id, set(message.choices))
        self.send(decode or self.decode, message)
        return self._answers[message.request_id]

    def cancel(self, answer, choice=None):
        self.send(self.decode, Cancel(request_id=answer.request_id, choice=choice))

    def finish(self, *answers):
        self.run_until(lambda: all(answer.done for answer in answers))

    def ask(self, prompt, max_tokens=8, **settings):
        self.finish(answer := self.submit(prompt, max_tokens, **settings))
        return answer

    def _record(self, answer, event):
        assert not answer.done, f"{event} came after the end"
        if isinstance(event, Failed):
            answer.failed = event
        elif isinstance(event, Delta):
            assert answer.prefilled and event.choice in answer.open_choices
            answer.choices[event.choice] += event.token_ids
            answer.logprobs[event.choice] += event.logprobs or []
            if event.finish_reason:
                answer.finish_reasons[event.choice] = event.finish_reason
                answer.open_choices.remove(event.choice)
        else:
            assert answer.prefilled is None
            answer.prefilled = event
