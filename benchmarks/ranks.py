"""What one of eight ranks computes of DeepSeek-V4-Flash's first layers, measured on one card.

    python -m benchmarks.ranks [--tiny]

The other ranks are stand-ins that answer at once, so no time on the wire is counted.
"""

import argparse
import random
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.deepseek_v4 import BATCH, Load, Subject, release_memory
from benchmarks.stack import save_model
from engine.runner.absent_peers import AbsentPeers
from hardware.distributed.collectives import ProcessGroup, prove
from hardware.distributed.mesh import Mesh, open_rendezvous
from hardware.distributed.parallel_state import ParallelState
from protocol.config import ParallelConfig
from protocol.requests import SamplingParams
from tests.engine.deepseek_v4.published import FLASH, FP4

RANKS, LAYERS, HOST = 8, 8, "127.0.0.1"


class SpreadingPeers(AbsentPeers):
    """A group whose other ranks have this one's tokens, each bound for other experts."""

    def __init__(self, config: dict) -> None:
        super().__init__(RANKS)
        self._experts, self._per_token = config["n_routed_experts"], config["num_experts_per_tok"]

    def all_to_all(self, x: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        if x.dtype == torch.int32:  # Each row is a token, then its expert ids and their weights.
            words = x.unflatten(0, (RANKS, -1))
            shifts = torch.arange(0, self._experts, self._experts // RANKS, device=x.device)
            chosen = words[:, :, -2 * self._per_token : -self._per_token]
            chosen.add_(shifts[:, None, None]).remainder_(self._experts)
        return x


def cases(config: dict) -> Iterator[tuple[str, ParallelState]]:
    yield "One rank", ParallelState()
    yield (
        f"One of {RANKS} TP ranks",
        ParallelState(ParallelConfig(tp=RANKS), tensor=AbsentPeers(RANKS)),
    )
    yield (
        f"One of {RANKS} DP ranks",
        ParallelState(ParallelConfig(dp=RANKS), data=SpreadingPeers(config)),
    )
    mesh = Mesh(ParallelConfig(rendezvous=open_rendezvous(HOST)), HOST, "a benchmark's secret")
    device, backend = ("cuda", "nccl") if torch.cuda.is_available() else ("cpu", "gloo")
    prove(group := ProcessGroup(mesh, "data", range(1), backend, HOST), torch.device(device))
    yield f"One rank, with all-to-alls over {backend}", ParallelState(mesh=mesh, data=group)


def prompt_ms(subject: Subject, length: int) -> float:
    """Time a prompt, using only tokens whose embeddings the first TP rank holds."""
    vocabulary, times = range(subject.model.vocab_size // RANKS), []
    for seed in range(3):
        prompt = random.Random(seed).choices(vocabulary, k=length)
        started = time.perf_counter()
        subject.engine.generate([prompt], SamplingParams(max_tokens=1))
        times.append(1000 * (time.perf_counter() - started))
    return min(times)


def print_traffic(config: dict, tokens: int) -> None:
    row, routing = 2 * config["hidden_size"], 8 * config["num_experts_per_tok"]
    ring = 2 * (RANKS - 1) / RANKS * tokens * row
    out, back = ((RANKS - 1) * tokens * nbytes for nbytes in (row + routing, row))
    print(
        f"For {tokens} tokens a rank sends, in each layer: {2 * ring / 1e6:.2f} MB in TP's two "
        f"all-reduces; {out / 1e6:.2f} MB to DP's experts and {back / 1e6:.2f} MB back"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tiny", action="store_true", help="a small shape and load, for a CPU")
    config, sizes = FLASH | FP4 | {"num_hidden_layers": LAYERS}, {"long_prompt": 8192}
    if parser.parse_args().tiny:
        from tests.engine.deepseek_v4.tiny import FLASH_LIKE

        config |= FLASH_LIKE | {"num_hidden_layers": 1, "num_attention_heads": RANKS}
        sizes = {"prompt": 16, "answer": 512, "long_prompt": 16}
    elif not torch.cuda.is_available():
        parser.error("the real widths need a GPU; try --tiny")
    else:
        print(torch.cuda.get_device_name(), f"torch {torch.__version__}")
    load = Load(config, **sizes)
    with tempfile.TemporaryDirectory() as folder:
        save_model(Path(folder), config)
        for name, ranks in cases(config):
            subject = Subject(load, folder, ranks)
            full, used = subject.decode_ms(BATCH, load.prompt)
            print(
                f"{name}: a step takes {full:.2f} ms at batch {BATCH} (experts {used}) and "
                f"{subject.decode_ms(1, load.prompt)[0]:.2f} ms at batch 1; "
                f"a prompt of {load.prompt} tokens {prompt_ms(subject, load.prompt):.1f} ms",
                flush=True,
            )
            subject.engine.runner.close()
            del subject
            release_memory()
    for tokens in (BATCH, load.prompt):
        print_traffic(config, tokens)


if __name__ == "__main__":
    main()
