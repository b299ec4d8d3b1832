"""The whole stack over HTTP (router, prefill worker, decode worker), with dummy weights.

    python -m benchmarks.stack [--tiny] [--no-engine] [flags of kvferry serve]

Measures a token's time, the first token of 8,192, and 16 x (8192 / 1024), beside one bare engine.
"""

import argparse
import json
import re
import statistics
import tempfile
from pathlib import Path

from msgspec.structs import replace
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks.clients import measure
from benchmarks.engines import start_kvferry
from benchmarks.shapes import MODELS
from benchmarks.timer import Timer
from kvferry.bench.results import Workload
from kvferry.report import print_run
from tests.support.serving import Server, serve

TINY = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 8,
    "head_dim": 16,
    "vocab_size": 1024,
}
BATCH = 16
REPEATS = 5
# On one 80 GB card, the decode worker needs more than half to hold the whole batch.
SHARES = ("--prefill-gpu-memory-utilization", 0.36, "--decode-gpu-memory-utilization", 0.58)


def save_model(folder: Path, config: dict) -> None:
    """With a tokenizer that has a text for every id, since random weights may choose any."""
    (folder / "config.json").write_text(json.dumps(config))
    symbols = sorted(pre_tokenizers.ByteLevel.alphabet())
    symbols += [f"Ġw{i}" for i in range(len(symbols), config["vocab_size"])]
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))


def print_stages(log: str) -> None:
    """Say where the last requests' time went, from the router's log."""
    lines = [line for line in log.splitlines() if " prefill_s=" in line][-REPEATS:]
    stages = [dict(re.findall(r" (\w+)_s=([\d.]+)", line)) for line in lines]
    for name in stages[0]:
        median_ms = 1000 * statistics.median(float(each[name]) for each in stages)
        print(f"{name}: {median_ms:.1f} ms")


def measure_stack(server: Server, vocab_size: int, batch: Workload) -> tuple[float, float, float]:
    ids = list(range(vocab_size))
    short = Workload(num_prompts=REPEATS, input_len=128, output_len=257, seed=1)
    long = replace(batch, num_prompts=REPEATS, output_len=1, seed=2)
    runs = []
    for workload, concurrency in ((short, 1), (long, 1), (batch, BATCH)):
        runs.append(measure(server.url, workload, concurrency, token_ids=ids))
        print_run(runs[-1])
        if workload is long:
            print_stages(server.log)
    server.wait_until_idle()
    for worker in server.workers():
        fields = ("transport", "kv_cache_tokens", "grants", "prompt_tokens_computed", "preemptions")
        print(worker["id"], {field: worker[field] for field in fields})
    return runs[0].tpot_ms.p50, runs[1].ttft_ms.p50, runs[2].total_token_throughput


def measure_engine(config: dict, batch: Workload) -> tuple[float, float, float]:
    timer = Timer(start_kvferry(config), config["vocab_size"])
    return (
        timer.step_ms(1, 128, REPEATS),
        timer.first_token_ms(batch.input_len, runs=REPEATS),
        timer.tokens_per_second(BATCH, batch.input_len, batch.output_len),
    )


def report(subject: str, figures: tuple[float, float, float]) -> None:
    template = "{}: {:.2f} ms per token, {:.1f} ms to first token, {:,.0f} tokens/s"
    print(template.format(subject, *figures), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--tiny", action="store_true", help="a small shape and load, for a CPU")
    parser.add_argument("--no-engine", action="store_true", help="skip our single engine")
    options, flags = parser.parse_known_args()
    config = MODELS["8B"] | (TINY if options.tiny else {})
    prompt, answer = (256, 32) if options.tiny else (8192, 1024)
    batch = Workload(num_prompts=BATCH, input_len=prompt, output_len=answer, seed=3)
    with tempfile.TemporaryDirectory() as folder:
        save_model(Path(folder), config)
        with serve(folder, "--load-format", "dummy", *SHARES, *flags) as server:
            print(server.log.partition("Try:")[0])
            device = server.workers()[0]["device"]
            figures = measure_stack(server, config["vocab_size"], batch)
    report(f"\nWhole stack on {device}", figures)
    if not options.no_engine:
        report("One engine", measure_engine(config, batch))


if __name__ == "__main__":
    main()
