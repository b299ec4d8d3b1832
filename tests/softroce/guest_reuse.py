"""Runs inside the rig: two turns of each conversation, through a prefill pool that holds one."""

import contextlib
import json
import sys

import msgspec

from protocol.requests import HeldPrefix
from tests.support.groups import Group, pair_up
from tests.support.workers import worker_config
from tests.worker.ranks import look_at
from tests.worker.rig import HANDOFF, Rig

POOLS = {"prefill-0": 384, "decode-0": 2048}


def converse(rig, prompts):
    histories = [prompt + rig.ask(prompt, 6).tokens for prompt in prompts]
    for history in histories:
        held = HeldPrefix(rig.decode.id, len(history) - 1)
        answer = rig.ask(turn := [*history, 5, 6, 7], 6, request={"held_prefix": held})
        yield turn, answer.prefilled.cached_tokens, answer.tokens


if __name__ == "__main__":
    folder, backend, prompts = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
    settings = {"handoff": HANDOFF, "cpu_threads": 1, "memory_bytes": 1 << 30}
    with contextlib.ExitStack() as stack:
        groups = []
        for name, tokens in POOLS.items():
            config = worker_config(name, folder, backend, kv_cache_tokens=tokens, **settings)
            groups.append(stack.enter_context(contextlib.closing(Group(config))))
        pair_up(groups)
        with Rig(folder, 0, 0) as rig:
            look_at(rig, groups)
            turns = list(converse(rig, prompts))
        report = {"turns": turns, "prefill": groups[0].status(), "decode": groups[1].status()}
    print(msgspec.json.encode(report).decode())
