"""Counts what the kernels compile to on AMD's cards. It needs no card, and times nothing.

    python -m benchmarks.amd_kernels [PATTERN ...] [--arch gfx950] [--step decode] [--opcodes]

It builds each model without memory, as a worker on that card would, and catches the launches of
one step. A PATTERN is a regular expression, sought in a row's "model layer kernel". With none, it
lists the kernels that use the matrix units. It exits with 1 if a row misses a target.
"""

import argparse
import inspect
import json
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.shapes import MODELS
from engine.batch import Span
from engine.model_loader import WeightLoader
from engine.model_loader.sources import DummyWeights
from engine.models import Model
from engine.models.loader import default_block_size
from engine.models.registry import read_config
from engine.runner.request_state import RequestState
from hardware.platform import ResolvedConfig
from protocol.config import EngineConfig
from tests.cdna.emulator.assembly import Assembly
from tests.cdna.emulator.cards import CARDS, worker_setup
from tests.cdna.emulator.launches import Launch, in_new_process, intercepting, triton
from tests.engine.deepseek_v3.published import R1, V32
from tests.engine.deepseek_v4.published import FLASH, FP4, FP8

META = torch.device("meta")
CONTEXT = 32768
POOL_BYTES = 16 << 30  # Triton addresses a tensor of over 2 GiB with other instructions.
STEPS = {"decode": 32, "prefill": 8192}  # A step has this many tokens.

# These are the most VALU instructions that a hot loop may have for each MFMA.
FP4_EXPERTS_TARGET = {"gfx942": 13, "gfx950": 7}
QUANTIZED_GEMM_TARGET = 25

# V4's three layers have a window only, compressed sparse and heavily compressed attention.
V4_LAYERS = {"num_hidden_layers": 3, "compress_ratios": [0, 4, 128], "num_hash_layers": 0}
MLA_LAYERS = {"num_hidden_layers": 2, "first_k_dense_replace": 1}
V4_RANK = V4_LAYERS | {"num_attention_heads": 8, "o_groups": 1}
MLA_RANK = MLA_LAYERS | {"num_attention_heads": 16, "num_key_value_heads": 16}
WITH_DRAFTS = {"kv_cache_dtype": "fp8", "speculative_method": "ngram"}
GPT_OSS_LAYERS = {"num_hidden_layers": 3, "layer_types": None}
DENSE = MODELS["8B"] | {"num_hidden_layers": 2}
SUBJECTS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "flash": (FLASH | FP4 | V4_LAYERS, {"kv_cache_dtype": "fp8"}),
    "r1": (R1 | FP8 | MLA_LAYERS, {"kv_cache_dtype": "fp8"}),
    # With the heads of one rank in eight, a token's drafts share its tile.
    "flash-drafts": (FLASH | FP4 | V4_RANK, WITH_DRAFTS | {"speculative_tokens": 5}),
    "r1-drafts": (R1 | FP8 | MLA_RANK, WITH_DRAFTS | {"speculative_tokens": 1}),
    "v3.2": (V32 | FP8 | MLA_LAYERS, {}),
    "gpt-oss": (MODELS["gpt-oss"] | GPT_OSS_LAYERS, {"kv_cache_dtype": "fp8"}),
    "8b": (DENSE, {}),
    "8b-fp8": (DENSE, {"quantization": "fp8", "kv_cache_dtype": "fp8"}),
    "8b-fp8-blocks": (DENSE | FP8, {}),
}
# An instruction's kind is the first here that its opcode starts with.
KINDS = {
    "MFMA": ("v_mfma", "v_smfmac"),
    "AGPR moves": ("v_accvgpr",),
    "VALU": ("v_",),
    "SALU": ("s_",),
    "DS": ("ds_",),
    "VMEM": ("buffer_", "global_", "flat_", "scratch_"),
}
COLUMNS = {"Card": 6, "Step": 7, "Model": 13, "Layer": 28, "Kernel": 20, "VALU": 4, "MFMA": 4}
COLUMNS |= {"Ratio": 5, "Target": 6, "AGPR moves": 10, "SALU": 4, "DS": 3, "VMEM": 4, "VGPRs": 5}
COLUMNS |= {"Spills": 6, "LDS KiB": 7, "Matrix instruction": 28, "Misses": 6}


class Site(NamedTuple):
    """A launch, with the path in the model of its weight, or else of the layer that made it."""

    launch: Launch
    path: str
    quantized: bool

    @property
    def is_fp4(self) -> bool:
        return self.launch.arguments.get("BITS") == 4


def build(arch: str, subject: str) -> tuple[Model, ResolvedConfig]:
    raw, settings = SUBJECTS[subject]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(raw))
        settings = {"block_size": default_block_size(Path(folder))} | settings
        setup = worker_setup(arch, EngineConfig(folder=folder, load_format="dummy", **settings))
        model_class, config = read_config(Path(folder))
        source = DummyWeights(config, getattr(torch, setup.dtype), META)
        loader = WeightLoader(setup, config, source, META)
        model = model_class(loader)
    for prepare in loader.after_load:
        prepare()
    return model, setup


def run_step(model: Model, setup: ResolvedConfig, step: str) -> None:
    """Run the tokens that end a long context: one for each of many requests, or a prompt chunk."""
    tokens, groups = STEPS[step], model.kv_layout.groups
    decodes = tokens if step == "decode" else 0
    spans = [Span(index, CONTEXT - 1, 1, index) for index in range(decodes)]
    spans = spans or [Span(0, CONTEXT - tokens, tokens, 0)]
    state = RequestState(groups, setup.max_num_seqs, CONTEXT, META, setup.speculative_tokens)
    batch = state.batch(state.last_tokens.new_empty(3, tokens), tokens, decodes, spans)
    pages = [
        torch.empty(POOL_BYTES // size, size, dtype=torch.uint8, device=META)
        for size in (group.page_bytes for group in groups)
    ]
    model.forward(batch, pages)


def parts_of(part: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield every layer and tensor that a model holds, with its path."""
    yield path, part
    if hasattr(part, "_asdict"):
        children = part._asdict()
    elif isinstance(part, list):
        children = dict(enumerate(part))
    elif type(part).__module__.startswith("engine."):
        children = getattr(part, "__dict__", {})
    else:
        children = part if isinstance(part, dict) else {}
    for name, child in children.items():
        if not str(name).startswith("_"):
            yield from parts_of(child, f"{path}.{name}".lstrip("."))


def sites_of(arch: str, model: Model, setup: ResolvedConfig, step: str) -> list[Site]:
    def identity(part: Any) -> int:
        return part.untyped_storage()._cdata if isinstance(part, Tensor) else id(part)

    paths = {identity(part): path for path, part in reversed(list(parts_of(model)))}
    paths.pop(id(None))
    sites = []

    def note(launch: Launch) -> None:
        held = [
            part
            for _, part in parts_of(launch.arguments)
            if isinstance(part, Tensor) and part.dim() > 1 and identity(part) in paths
        ]
        weight = max(held, key=lambda tensor: tensor.nbytes, default=None)
        callers = [frame.frame.f_locals.get("self") for frame in inspect.stack(0)]
        path = next(paths[key] for key in map(identity, [weight, *callers]) if key in paths)
        path = re.sub(r"^layers\.|\.(method|weight|values)\b", "", path)
        floats = torch.bfloat16, torch.float32
        sites.append(Site(launch, path, weight is not None and weight.dtype not in floats))

    with intercepting(arch, note):
        run_step(model, setup, step)
    return sites


def hot_loop(assembly: Assembly) -> Counter[str]:
    """Count the opcodes of the loop with the most MFMAs, or of the whole kernel if it has none."""

    def mfmas(lines: list[str]) -> int:
        return sum(line.startswith(KINDS["MFMA"]) for line in lines)

    loops = [loop for loop in assembly.loops if mfmas(loop) or not mfmas(assembly.lines)]
    lines = max(loops, key=lambda loop: (mfmas(loop), len(loop)), default=assembly.lines)
    return Counter(line.split()[0] for line in lines)


def kind_of(opcode: str) -> str:
    return next(kind for kind, prefixes in KINDS.items() if opcode.startswith(prefixes))


def measure(arch: str, site: Site, binary: Any) -> dict[str, Any]:
    assembly = Assembly(binary.asm["amdgcn"])
    opcodes = hot_loop(assembly)
    kinds = Counter(map(kind_of, opcodes.elements()))
    ratio = kinds["VALU"] / kinds["MFMA"] if kinds["MFMA"] else None
    target = None
    if site.quantized and ratio is not None:
        target = FP4_EXPERTS_TARGET[arch] if site.is_fp4 else QUANTIZED_GEMM_TARGET
    spills, lds_bytes = assembly.metadata[".vgpr_spill_count"], binary.metadata.shared
    misses = {
        "ratio": target and ratio and ratio > target,
        "spills": spills,
        "LDS": lds_bytes > CARDS[arch].lds_bytes,
    }
    mfmas = [opcode.removeprefix("v_mfma_") for opcode in opcodes if kind_of(opcode) == "MFMA"]
    return {kind: kinds[kind] for kind in KINDS} | {
        "Layer": site.path,
        "Kernel": site.launch.name,
        "Ratio": "" if ratio is None else f"{ratio:.1f}",
        "Target": target or "",
        "VGPRs": assembly.metadata[".vgpr_count"],
        "Spills": spills,
        "LDS KiB": f"{lds_bytes / 1024:.3g}",
        "Matrix instruction": ", ".join(mfmas),
        "Misses": ", ".join(name for name, missed in misses.items() if missed),
        "opcodes": opcodes,
        "assembly": binary.asm["amdgcn"],
    }


def rows(arch: str, steps: list[str], patterns: list[str]) -> Iterator[dict[str, Any]]:
    """Yield a row for each distinct binary that a step launches, compiling only those asked for."""
    for subject in SUBJECTS:
        model, setup = build(arch, subject)
        for step in steps:
            met = set()
            for site in sites_of(arch, model, setup, step):
                name = f"{subject} {site.path} {site.launch.name}"
                if patterns and not any(re.search(pattern, name) for pattern in patterns):
                    continue
                with intercepting(arch, lambda launch: None):
                    binary = site.launch.compile()
                if binary.hash not in met and (patterns or "v_mfma" in binary.asm["amdgcn"]):
                    met.add(binary.hash)
                    yield {"Card": arch, "Step": step, "Model": subject} | measure(
                        arch, site, binary
                    )


def print_row(cells: dict[str, Any]) -> None:
    padded = (str(cells[column]).ljust(width) for column, width in COLUMNS.items())
    print("|", " | ".join(padded), "|", flush=True)


def report(arch: str, options: argparse.Namespace) -> list[bool]:
    """Print one card's rows, and tell for each whether it misses a target."""
    misses = []
    for row in rows(arch, options.step or list(STEPS), options.patterns):
        print_row(row)
        misses.append(bool(row["Misses"]))
        if options.opcodes:
            print("   ", ", ".join(f"{n} {name}" for name, n in row["opcodes"].most_common()))
        if options.save:
            name = "-".join(row[column] for column in list(COLUMNS)[:5])
            options.save.mkdir(parents=True, exist_ok=True)
            (options.save / f"{name}.s").write_text(row["assembly"])
    return misses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("patterns", nargs="*", metavar="PATTERN", type=re.compile)
    parser.add_argument("--arch", choices=CARDS, action="append")
    parser.add_argument("--step", choices=STEPS, action="append")
    parser.add_argument("--opcodes", action="store_true", help="list each hot loop's opcodes")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="write each row's assembly")
    options = parser.parse_args()
    print(f"Triton {triton.__version__}. Instructions are counted over one turn of the hot loop.\n")
    print_row({column: column for column in COLUMNS})
    print_row({column: "-" * width for column, width in COLUMNS.items()})
    cards = options.arch or CARDS
    misses = [missed for arch in cards for missed in in_new_process(report, arch, options)]
    if not misses:
        parser.error("no kernel matches; the pattern . lists them all")
    print(f"\n{sum(misses)} of {len(misses)} rows miss a target.")
    sys.exit(any(misses))


if __name__ == "__main__":
    main()
