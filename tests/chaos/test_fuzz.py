"""A peer that knows the secret but is broken: one value of each of its messages may be anything."""

import random
import time
from collections import Counter

import msgspec
import pytest
from msgspec.structs import replace

from protocol.requests import CacheEvents, Outputs
from tests.support.network import only_loopback
from tests.support.oracle import assert_greedy, random_prompt
from tests.worker.rig import HANDOFF, Rig

QUICK = replace(HANDOFF, repeat_s=0.01, proof_interval_s=0.02)
TURNS = 80  # in each phase, however slow the machine
NUMBERS = [-1, 0, 1, 17, 1 << 20, (1 << 31) - 1, (1 << 63) - 1, -(1 << 63)]


def mutate(value, draws):
    """Keeps the type, so that the result gets past the decoder."""
    match value:
        case bool():
            return not value
        case int():
            # A peer may echo a damaged number, and its neighbour must still fit on the wire.
            return draws.choice([*NUMBERS, value + 1, max(value - 1, min(NUMBERS))])
        case float():
            return draws.choice([-1.0, 0.0, 1e308, float("inf"), float("nan")])
        case str():
            return draws.choice(["", value + "x", "\0"])
        case bytes():
            flipped = bytearray(value or b"\0")
            flipped[draws.randrange(len(flipped))] = draws.randrange(256)
            return draws.choice([b"", value[:-1], value * 2, bytes(flipped)])
        case dict() if value:
            key = draws.choice([key for key in value if key != "type"])
            return value | {key: mutate(value[key], draws)}
        case list() | tuple() if value:
            i, items = draws.randrange(len(value)), list(value)
            changed = [*items[:i], mutate(items[i], draws), *items[i + 1 :]]
            return draws.choice([[], items[:-1], items * 2, changed, changed, changed])
    return value


def tampering(seed, damaged):
    """Repeats depend on the clock, so each kind of message has its own series of draws."""
    sent = Counter()

    def tamper(message):
        kind = type(message).__name__
        sent[kind] += 1
        draws = random.Random(f"{seed}/{kind}/{sent[kind]}")
        if isinstance(message, Outputs | CacheEvents) or draws.random() < 0.7:
            return [message]
        damaged.add(kind)
        return [mutate(msgspec.msgpack.decode(msgspec.msgpack.encode(message)), draws)]

    return tamper


@pytest.mark.parametrize("seeds", [range(6), pytest.param(range(6, 200), marks=pytest.mark.slow)])
def test_no_message_of_a_peer_crashes_a_worker_or_leaks_a_page(tiny_model, seeds):
    damaged = set()
    for seed in seeds:
        # A damaged offer names any address, so there must be nowhere else to connect to.
        with only_loopback(), Rig(tiny_model(), handoff=QUICK) as rig:
            rig.prefill.tamper = rig.decode.tamper = tampering(seed, damaged)
            answers = [rig.submit(random_prompt(50, i), 2) for i in range(8)]
            for _ in range(TURNS):
                rig.turn()
            for session in rig.decode.loop.connector.receiver.sessions.values():
                session.close("to fuzz the pairing too", time.monotonic())
            for _ in range(TURNS):
                rig.turn()
            for node in rig.nodes:
                node.worker.set_peers([])
                node.worker.refresh(node.loop)
            rig.finish(*answers)
            prompt = random_prompt(50, "afterwards")
            assert_greedy(tiny_model(), prompt, rig.ask(prompt, request={"prefill": None}).tokens)
    assert len(damaged) >= 6
