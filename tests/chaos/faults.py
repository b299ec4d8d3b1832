"""What the chaos run does to a cluster, all of it from outside."""

import asyncio
import contextlib
import random
import signal
import time
from collections import Counter, defaultdict

import psutil

from protocol.admin import ADMIN_PREFIX
from router.admin_auth import admin_headers
from tests.support.serving import PATIENCE_S

# How often each is dealt, in a deck of 100. A pause is a SIGSTOP that ends, and a freeze one that
# does not. Client disconnects come on top of these.
DECK = {
    "corrupt": 26,
    "kill decode": 13,
    "scale": 13,
    "pause decode": 10,
    "kill prefill": 8,
    "pause prefill": 8,
    "drain decode": 5,
    "drain prefill": 4,
    "terminate decode": 3,
    "terminate prefill": 2,
    "freeze decode": 3,
    "freeze prefill": 2,
    "kill controller": 3,
}
PAUSE_S = 0.5
WATCHED = "checksum_failures", "fetched_tokens", "reloaded_tokens", "accepted_drafts"


def deal(draws, count, kinds):
    """Every kind comes once before any comes twice."""
    rest = [kind for kind in kinds for _ in range(DECK[kind] - 1)]
    dealt = draws.sample(kinds, len(kinds))
    while len(dealt) < count:
        dealt += draws.sample(rest, len(rest))
    return dealt[:count]


async def until(condition, what):
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {PATIENCE_S} s in vain for {what}"
        await asyncio.sleep(0.01)
    return value


class Saboteur:
    def __init__(self, server, session, folder, draws):
        self._server, self._session, self._draws = server, session, draws
        self._corruption_order = folder / "corrupt"
        self.workers = server.workers()
        self._first_sizes = self.sizes = Counter(worker["role"] for worker in self.workers)
        # One worker of each large pool is left alone, so that its memory can be watched.
        self._spared = {w["pid"] for r, n in self.sizes.items() if n > 2 for w in self._pool(r)[:1]}
        self._harmed = set()
        self.kills = []  # of decode workers, as (id, time)
        self._counters = defaultdict(Counter)  # by process, as counters die with it

    async def watch(self):
        while True:
            async with self._session.get(f"{self._server.url}/v1/cluster") as reply:
                self.workers = (await reply.json())["workers"]
            for worker in self.workers:
                self._counters[worker["pid"]] |= Counter({name: worker[name] for name in WATCHED})
            await asyncio.sleep(0.1)

    def total(self, counter):
        return sum(counters[counter] for counters in self._counters.values())

    def fit(self, role):
        """Those that are ready and paired, and that no fault is known to be on its way to."""

        def ready(role):
            pool = self._pool(role)
            return {
                w["id"]: w for w in pool if w["state"] == "ready" and w["id"] not in self._harmed
            }

        sources = ready("prefill")
        paired = [
            (decode, sources[peer])
            for decode in ready("decode").values()
            for pair in decode["pairs"]
            if pair["healthy"] and (peer := pair["peer"].partition(".")[0]) in sources
        ]
        return list({w["id"]: w for pair in paired for w in pair if w["role"] == role}.values())

    def is_whole(self):
        sizes = Counter(worker["role"] for worker in self.workers)
        return sizes == self.sizes and all(len(self.fit(r)) == n for r, n in sizes.items())

    async def prepare(self, fault):
        """Waits until the cluster can bear the fault: a pool of several always keeps a worker."""
        role = fault.partition(" ")[2]
        if role in self.sizes:
            least = min(2, self.sizes[role])
            await until(lambda: len(self.fit(role)) >= least, f"a spare {role} worker")
        else:
            await until(lambda: self.fit("decode"), "a pair")

    async def inflict(self, fault):
        verb, _, role = fault.partition(" ")
        if role == "controller":
            return await self._kill_controller()
        if not role:
            return await getattr(self, f"_{verb}")()
        await self.prepare(fault)
        fit = self.fit(role)
        candidates = [worker for worker in fit if worker["pid"] not in self._spared] or fit
        victim = random.choice([w for w in candidates if w["running"]] or candidates)
        rank = random.choice(victim["pids"] or [victim["pid"]])
        if verb != "pause":
            self._harmed.add(victim["id"])
        # A scale-down or a fence may have got there first.
        with contextlib.suppress(psutil.NoSuchProcess):
            await getattr(self, f"_{verb}")(victim, psutil.Process(rank))
        return victim["id"]

    def _pool(self, role):
        return [worker for worker in self.workers if worker["role"] == role]

    async def _kill(self, victim, process):
        process.kill()
        if victim["role"] == "decode":
            self.kills.append((victim["id"], time.monotonic()))

    async def _terminate(self, victim, process):
        process.send_signal(signal.SIGTERM)

    async def _pause(self, victim, process):
        process.suspend()
        await asyncio.sleep(PAUSE_S)
        process.resume()

    async def _freeze(self, victim, process):
        process.suspend()
        await until(lambda: not process.is_running(), f"{victim['id']} to be ended")

    async def _drain(self, victim, process):
        await self._command("drain", {"worker": victim["id"]})

    async def _scale(self):
        """Within one worker of the first sizes, so that many changes are switches of role."""
        prefill, decode = self._first_sizes["prefill"], self._first_sizes["decode"]
        shifts = [(0, 0), (1, -1), (-1, 1), (0, 1), (-1, 0)]
        options = [Counter(prefill=prefill + p, decode=decode + d) for p, d in shifts]
        options = [o for o in options if o != self.sizes and o["prefill"] and o["decode"] > 1]
        self.sizes = self._draws.choice(options)
        await self._command("scale", self.sizes)

        def shown():
            staying = (w["role"] for w in self.workers if w["state"] != "draining")
            return Counter(staying) <= self.sizes

        await until(shown, "the surplus to drain")
        return str(dict(self.sizes))

    async def _corrupt(self):
        self._corruption_order.touch()

    async def _kill_controller(self):
        def controller():
            for process in self._server.descendants():
                with contextlib.suppress(psutil.NoSuchProcess):
                    if (
                        process.name().startswith("ray::Controller")
                        and process.status() != "zombie"
                    ):
                        return process
            return None

        (await until(controller, "a controller")).kill()

    async def _command(self, action, body):
        """Asks again while the controller is being replaced."""
        url, deadline = self._server.url + ADMIN_PREFIX + action, time.monotonic() + PATIENCE_S
        while True:
            async with self._session.post(url, json=body, headers=admin_headers()) as reply:
                if reply.status != 503 or time.monotonic() > deadline:
                    assert reply.status == 200, f"{action} {body}: {await reply.text()}"
                    return
            await asyncio.sleep(0.2)
