"""Runs inside the rig: answers the prompts in its arguments through a real pair of workers."""

import json
import sys

import msgspec

from tests.handoff.rig import Rig

if __name__ == "__main__":
    folder, prompts = sys.argv[1], json.loads(sys.argv[2])
    with Rig(folder, backend="mori", max_num_batched_tokens=40, cpu_threads=1) as rig:
        answers = [rig.ask(prompt, 6).tokens for prompt in prompts]
        report = {"answers": answers, "decode": rig.decode.status}
    print(msgspec.json.encode(report).decode())
