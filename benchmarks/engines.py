"""kvferry's engine and vLLM's behind one call, each in this process and with random weights."""

import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

# It takes prompts, the length of every answer, and sampling parameters. No token stops an answer.
Generate = Callable[..., list[list[int]]]


def build_engine(model: dict[str, Any], **settings: Any) -> Any:
    # vLLM's environment need not have kvferry's dependencies.
    from engine.engine import Engine
    from engine.models.loader import default_block_size
    from engine.runner.startup import load_runner
    from protocol.config import EngineConfig

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(model))
        settings.setdefault("block_size", default_block_size(Path(folder)))
        return Engine(load_runner(EngineConfig(folder=folder, load_format="dummy", **settings)))


def generator_of(engine: Any) -> Generate:
    from protocol.requests import SamplingParams

    def generate(prompts: list[list[int]], tokens: int, **sampling: Any) -> list[list[int]]:
        return engine.generate(prompts, SamplingParams(max_tokens=tokens, **sampling))

    return generate


def start_kvferry(model: dict[str, Any], **settings: Any) -> Generate:
    return generator_of(build_engine(model, **settings))


def start_vllm(model: dict[str, Any], **settings: Any) -> Generate:
    """It is written for vLLM 0.26.0. The variables keep it in this process and off the network."""
    os.environ.update(
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_NO_USAGE_STATS="1",
        DO_NOT_TRACK="1",
        HF_HUB_OFFLINE="1",
        VLLM_HOST_IP="127.0.0.1",
        VLLM_USE_FLASHINFER_SAMPLER="0",
        VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER="0",  # It takes minutes to compile.
        VLLM_DEEP_GEMM_WARMUP="skip",
    )
    from vllm import LLM, SamplingParams

    graph_sizes = [1, 8, 16, 32, 64, 128, 192, 256, 512]
    if model["model_type"] == "deepseek_v4":
        graph_sizes = [1, 32, 128, 256, 512]  # Each size adds to its 8 minutes of compilation.
        settings |= {"block_size": 256, "kv_cache_memory_bytes": 24 << 30}
        settings |= {"gpu_memory_utilization": 0.5}
        # vLLM's dummy loader leaves out a step that its V4 needs after any load.
        _before_repacking(lambda loaded: loaded.model.finalize_mhc_broadcast_weights())
    elif "kv_lora_rank" in model:
        graph_sizes = [1, 32]  # No row has another batch, and each size compiles for 24 s.
    elif model["model_type"] == "gpt_oss":
        _before_repacking(_randomize)  # Once they are repacked, its experts are no parameters.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(model))
        llm = LLM(
            folder,
            load_format="dummy",
            skip_tokenizer_init=True,
            max_num_batched_tokens=8192,
            disable_log_stats=True,
            enable_flashinfer_autotune=False,
            compilation_config={"cudagraph_capture_sizes": graph_sizes},
            **settings,
        )
    llm.apply_model(_randomize)

    def generate(prompts: list[list[int]], tokens: int, **sampling: Any) -> list[list[int]]:
        sampling = {"temperature": 0} | sampling
        params = SamplingParams(max_tokens=tokens, ignore_eos=True, detokenize=False, **sampling)
        inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
        results = llm.generate(inputs, params, use_tqdm=False)
        return [list(result.outputs[0].token_ids) for result in results]

    return generate


def _before_repacking(step: Callable[[Any], None]) -> None:
    """Have vLLM run `step` on a model as soon as it has its dummy weights."""
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    load = DummyModelLoader.load_weights

    def load_weights(loader: Any, model: Any, config: Any) -> None:
        load(loader, model, config)
        step(model)

    DummyModelLoader.load_weights = load_weights


def _randomize(model: torch.nn.Module) -> None:
    """vLLM's dummy weights are nearly zero, so they draw less power and choose few experts."""
    for name, parameter in model.named_parameters():
        values = parameter.data
        if any(part in name for part in ("tid2eid", "workspace", "g_idx", "hc_")):
            continue
        if "scale" in name:
            if values.itemsize == 1:
                values.view(torch.uint8).fill_(120)
            elif values.is_floating_point() and values.dim() > 1:
                values.fill_(2**-6)
        elif "bias" in name:
            values.zero_()
        elif "norm" in name:
            values.fill_(1)
        elif not values.is_floating_point():
            if "experts" in name and values.is_contiguous():
                values.view(torch.uint8).random_(256)
        elif values.itemsize == 1:
            for part in values if values.dim() == 3 else [values]:  # All experts would not fit.
                part.copy_(torch.randn(part.shape, device=part.device))
        else:
            is_v4_embedding = "embed" in name and "Deepseek" in type(model).__name__
            values.normal_(0, 1 if is_v4_embedding else 0.02)
