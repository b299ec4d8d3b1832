"""SmolLM2 in float32 on the CPU, 16 x (256 / 64): kvferry against `transformers serve`.

    pip install 'transformers[serving]' accelerate
    python -m benchmarks.cpu_peer [--peer PATH_OF_THE_TRANSFORMERS_COMMAND] [flags of kvferry serve]

The servers run in turn, and get the same prompts from the same client.
"""

import argparse
import contextlib
import json
import os
import socket
import statistics
import subprocess
import sys
import urllib.request
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from benchmarks.clients import measure
from deploy import download
from kvferry.bench.results import Workload
from protocol.cluster import ClusterConfig
from tests.support.serving import serve, wait_for

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BURST = Workload(num_prompts=16, input_len=256, output_len=64)
ROUNDS = 3
PEER_FLAGS = (
    "--host 127.0.0.1 --device cpu --dtype float32 --continuous-batching "
    "--cb-block-size 32 --cb-num-blocks 512 --cb-max-batch-tokens 512"
)
# The peer has no ignore_eos, so it is given an end token that cannot occur.
PEER_BURST = replace(
    BURST, ignore_eos=False, extra_body={"generation_config": json.dumps({"eos_token_id": -1})}
)


@contextlib.contextmanager
def peer_server(command: str, folder: str) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    arguments = [command, "serve", folder, "--port", str(port), *PEER_FLAGS.split()]
    env = os.environ | {"HF_HUB_OFFLINE": "1"}
    with subprocess.Popen(arguments, env=env, stdout=subprocess.DEVNULL) as process:

        def answers() -> bool:
            if process.poll() is not None:
                raise SystemExit("transformers serve ended")
            with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=5):
                return True
            return False

        try:
            wait_for(answers, "transformers serve")
            yield url
        finally:
            process.terminate()


def median_speed(name: str, url: str, model: str, workload: Workload) -> float:
    speeds = []
    for seed in range(ROUNDS):
        run = measure(url, replace(workload, seed=seed), workload.num_prompts, [], model)
        if run.output_tokens != workload.num_prompts * workload.output_len:
            raise SystemExit(f"{name} gave {run.output_tokens} tokens: an answer was cut short")
        speeds.append(run.output_throughput)
        print(
            f"{name}: {run.input_tokens} in, {run.output_throughput:.1f} output tokens/s, "
            f"median TTFT {run.ttft_ms.p50:,.0f} ms and TPOT {run.tpot_ms.p50:,.0f} ms",
            flush=True,
        )
    return statistics.median(speeds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--peer", default=str(Path(sys.executable).with_name("transformers")))
    options, flags = parser.parse_known_args()
    config, path = download.pin_model(ClusterConfig(model=MODEL))
    download.fetch_weights(config, path)
    folder = str(path)
    with peer_server(options.peer, folder) as url:
        theirs = median_speed("transformers serve", url, folder, PEER_BURST)
    with serve(folder, "--device", "cpu", "--dtype", "float32", *flags) as server:
        ours = median_speed("kvferry", server.url, folder, BURST)
    print(f"kvferry {ours:.1f}, transformers serve {theirs:.1f} tokens/s: {ours / theirs:.2f} x")


if __name__ == "__main__":
    main()
