"""Runs inside the rig: answers the prompts in its arguments through a real pair of workers."""

import json
import sys

import msgspec

from tests.worker.ranks import ranks
from tests.worker.rig import Rig


def report(rig, prompts):
    answers = [rig.ask(prompt, 6).tokens for prompt in prompts]
    return msgspec.json.encode({"answers": answers, "decode": rig.decode.status}).decode()


if __name__ == "__main__":
    folder, prompts, decode_tp = sys.argv[1], json.loads(sys.argv[2]), int(sys.argv[3])
    if decode_tp == 1:
        with Rig(folder, backend="mori", max_num_batched_tokens=40, cpu_threads=1) as rig:
            result = report(rig, prompts)
    else:
        with ranks(folder, (1, 1), (decode_tp, 1), backend="mori", memory_bytes=1 << 30) as (
            rig,
            *_,
        ):
            result = report(rig, prompts)
    print(result)
