"""Replays coding agents' conversations through the whole stack, with DeepSeek-V4 on a GPU.

    python -m benchmarks.agents [TRACES] [--conversations 16] [--duration 300] [flags of serve]

The model is Flash's first 8 layers at their real widths, with random weights, FP4 experts and the
presets' FP8 cache. One prefill and one decode worker share the card. Prompts and answers keep their
recorded lengths. Pauses shrink by 8/43, as the model has.
"""

import argparse
import tempfile
import urllib.request
from pathlib import Path

import uvloop
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.clients import TIMEOUT_S, checked
from benchmarks.conversations import TRACES
from benchmarks.simulator.replay import START_RANGE
from benchmarks.stack import save_model
from kvferry.bench.replay import replay
from kvferry.bench.results import Load, Run, Workload
from kvferry.client import connect
from kvferry.report import print_run
from tests.engine.deepseek_v4.published import FLASH, FP4
from tests.support.serving import Server, serve

LAYERS = 8
SETTINGS = ["--load-format", "dummy", "--kv-cache-dtype", "fp8"]
# Two copies of the weights leave an 80 GB card little room, and the pools need all of it.
SETTINGS += ["--gpu-memory-utilization", "0.48"]


async def measure(url: str, workload: Workload, conversations: int) -> Run:
    async with connect(url, None, None, TIMEOUT_S) as client:
        return await replay(client, workload, Load(max_concurrency=conversations))


def print_counters(server: Server) -> None:
    with urllib.request.urlopen(f"{server.url}/metrics") as reply:
        for family in text_string_to_metric_families(reply.read().decode()):
            if family.name.startswith("kvferry_router_computed") and family.type == "counter":
                print(family.name, {k: s.value for s in family.samples for k in s.labels.values()})
    for worker in server.workers():
        fields = ("device", "kv_cache_tokens", "kv_bytes_received", "preemptions")
        print(worker["id"], {field: worker[field] for field in fields})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("traces", nargs="?", type=Path, default=TRACES)
    parser.add_argument("--conversations", type=int, default=16)
    parser.add_argument("--duration", type=float, default=300, help="in seconds")
    parser.add_argument("--tiny", action="store_true", help="a small shape and load, for a CPU")
    options, flags = parser.parse_known_args()
    config = FLASH | FP4 | {"num_hidden_layers": LAYERS}
    if options.tiny:
        from tests.engine.deepseek_v4.tiny import FLASH_LIKE

        config = FLASH | FLASH_LIKE
    workload = Workload(
        dataset_name="trace",
        dataset_path=str(options.traces),
        start_range=START_RANGE,
        duration_s=options.duration,
        time_scale=LAYERS / FLASH["num_hidden_layers"],
        length_scale=0.01 if options.tiny else 1.0,
    )
    with tempfile.TemporaryDirectory() as folder:
        save_model(Path(folder), config)
        with serve(folder, *SETTINGS, *flags, always_hand_off=False) as server:
            run = uvloop.run(measure(server.url, workload, options.conversations))
            print_run(run)
            print_counters(server)
            checked(run)


if __name__ == "__main__":
    main()
