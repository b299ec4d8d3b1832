"""transformers, in float32 and without a cache, as the judge of every token."""

import functools
import json
import random
import warnings
from pathlib import Path

import torch
import transformers

NEAR_TIE = 1e-4


@functools.lru_cache(maxsize=8)
def load_oracle(folder):
    options = {"dtype": torch.float32}
    if stored := json.loads(Path(folder, "config.json").read_text()).get("quantization_config"):
        mxfp4 = stored.get("quant_method") == "mxfp4"
        method = transformers.Mxfp4Config if mxfp4 else transformers.FineGrainedFP8Config
        options["quantization_config"] = method(dequantize=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options).eval()
    if model.config.model_type == "gpt_oss":  # transformers 5.17 ignores these two settings.
        for layer in model.model.layers:
            layer.mlp.experts.limit = model.config.swiglu_limit
            layer.mlp.experts.alpha = getattr(model.config, "swiglu_alpha", 1.702)
    return model


@torch.inference_mode()
def oracle_logits(folder, token_ids):
    """Row i predicts token i + 1."""
    return load_oracle(folder)(torch.tensor([token_ids]), use_cache=False).logits[0]


def assert_greedy(folder, prompt, answer):
    """Every token is the oracle's choice. Near ties are forgiven, and counted in a warning."""
    assert answer, "the answer is empty"
    logits = oracle_logits(folder, list(prompt) + list(answer[:-1]))[len(prompt) - 1 :]
    shortfall = logits.max(dim=1).values - logits[range(len(answer)), list(answer)]
    expected = logits.argmax(dim=1).tolist()
    assert shortfall.max() <= NEAR_TIE, f"got {list(answer)}, but the oracle says {expected}"
    if forgiven := sum(ours != theirs for ours, theirs in zip(answer, expected, strict=True)):
        warnings.warn(f"forgave {forgiven} near ties in {len(answer)} tokens", stacklevel=2)


def random_prompt(length, seed=0, vocab_size=256):
    draws = random.Random(f"{length}/{seed}")
    return [draws.randrange(3, vocab_size) for _ in range(length)]
