"""A tiny DeepSeek-V4 with a drafting head, and an oracle for that head.

transformers has no such head. But its block is an ordinary window-only layer, so a one-layer model
stands in for it, with the fused streams put in place of that layer's input.
"""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import rms_norm

from tests.engine.deepseek_v4.tiny import FLASH_LIKE, random_model, save_tiny_v4
from tests.support.oracle import load_oracle

SETTINGS = FLASH_LIKE | {"num_hidden_layers": 3, "compress_ratios": [0, 4, 128, 0]}
HIDDEN = SETTINGS["hidden_size"]


def add_tensors(folder, tensors):
    save_file(tensors, Path(folder, "drafter.safetensors"))
    index = Path(folder, "model.safetensors.index.json")
    contents = json.loads(index.read_text())
    contents["weight_map"] |= dict.fromkeys(tensors, "drafter.safetensors")
    index.write_text(json.dumps(contents))


class ModelWithHead:
    def __init__(self, parent):
        self.folder = save_tiny_v4(parent / "model", SETTINGS)
        self._main = load_oracle(self.folder)
        one_layer = {"num_hidden_layers": 1, "compress_ratios": [0], "num_hash_layers": 0}
        self._block = random_model(SETTINGS | one_layer).eval()
        draws = torch.Generator().manual_seed(1)
        for name, weight in self._block.named_parameters():
            if "embed_tokens" not in name and "lm_head" not in name:  # those are shared
                weight.data *= 1 + 0.3 * torch.randn(weight.shape, generator=draws)
        self._fusion = {}
        for kind in "eh":
            self._fusion[f"{kind}norm"] = 1 + 0.2 * torch.randn(HIDDEN, generator=draws)
            self._fusion[f"{kind}_proj"] = (
                torch.randn(HIDDEN, HIDDEN, generator=draws) / HIDDEN**0.5
            )

        self._block.save_pretrained(parent / "block")
        tensors = {f"mtp.0.{name}.weight": tensor for name, tensor in self._fusion.items()}
        for name, tensor in load_file(parent / "block" / "model.safetensors").items():
            tensors["mtp.0." + name.removeprefix("model.").removeprefix("layers.0.")] = tensor
        add_tensors(self.folder, tensors)

    @torch.inference_mode()
    def draft_logits(self, tokens, drafts):
        """Of each draft in turn, after `tokens`, of which the last has not been an input yet."""
        streams = self._streams_before_the_head(self._main, tokens[:-1])[0]
        following, rows = tokens[1:], []
        for draft in drafts:
            embedded = self._main.model.embed_tokens(torch.tensor([following]))
            fused = self._fuse("h", streams) + self._fuse("e", embedded)[:, :, None]
            with self._block.model.layers[0].register_forward_pre_hook(
                lambda _, inputs, fused=fused: (fused, *inputs[1:])
            ):
                own, logits = self._streams_before_the_head(self._block, following)
            rows.append(logits[0, -1])
            streams, following = torch.cat([streams, own[:, -1:]], dim=1), [*following, draft]
        return torch.stack(rows)

    def _fuse(self, kind, x):
        normed = rms_norm(x, (HIDDEN,), self._fusion[f"{kind}norm"], eps=1e-6)
        return normed @ self._fusion[f"{kind}_proj"].T

    @staticmethod
    def _streams_before_the_head(model, tokens):
        seen = []
        with model.model.hc_head.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs)):
            logits = model(torch.tensor([tokens]), use_cache=False).logits
        return seen[0], logits
