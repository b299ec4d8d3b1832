"""A tiny DeepSeek-V4 with DSpark, and an oracle for that drafter.

transformers has no DSpark. But its stages are ordinary window-only layers, so a model of just those
stands in for them. It gets stand-in tokens for the window, whose inputs are replaced by the context
in every layer, and then the block. No mask hides anything.
"""

from contextlib import ExitStack
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch.nn.functional import rms_norm

from tests.engine.deepseek_v4.official import dequantized, save_official
from tests.engine.deepseek_v4.published import FLASH, add_dspark
from tests.engine.deepseek_v4.tiny import FLASH_LIKE
from tests.support.oracle import load_oracle
from tests.support.tiny_models import save_byte_tokenizer

TINY = add_dspark(FLASH | FLASH_LIKE | {"num_hidden_layers": 3}, targets=2, rank=16)


class ModelWithDSpark:
    def __init__(self, parent, config=TINY):
        model, stages = Path(parent, "model"), Path(parent, "stages")
        model.mkdir()
        stages.mkdir()
        self.folder, self._config = save_official(model, config), config
        save_byte_tokenizer(model)
        stored = {n: t for file in model.glob("*.safetensors") for n, t in load_file(file).items()}
        ratios = config["compress_ratios"][config["num_hidden_layers"] :]
        last = f"mtp.{len(ratios) - 1}."
        self._weights = {}
        own = {}
        for name, tensor in stored.items():
            if any(part in name for part in ("main_", "markov", "confidence")):
                self._weights[name.split(".")[-2], name.endswith("scale")] = tensor
            elif name.startswith((last + "hc_head", last + "norm")):
                own[name.removeprefix(last)] = tensor
            elif name.startswith("mtp."):
                own[name.replace("mtp.", "layers.")] = tensor
        alone = {key: value for key, value in config.items() if "dspark" not in key}
        alone |= {"num_hidden_layers": len(ratios), "compress_ratios": ratios}
        alone |= {"num_hash_layers": 0, "num_nextn_predict_layers": 0}
        self._stages = load_oracle(save_official(stages, alone, own))
        self._main = load_oracle(self.folder)

    @torch.inference_mode()
    def draft(self, tokens, drafts):
        """The logits and confidence of each draft, after `tokens`. The last was only sampled."""
        x, base_logits = self._block(tokens)
        embedded = self._weight("markov_w1")[[tokens[-1], *drafts[:-1]]]
        logits = base_logits[: len(drafts)] + embedded @ self._weight("markov_w2").T
        features = torch.cat([x[: len(drafts)], embedded], dim=1)
        return logits, (features @ self._weight("proj")[0]).sigmoid()

    def draft_logits(self, tokens, drafts):
        return self.draft(tokens, drafts)[0]

    def _weight(self, name):
        weight, scale = self._weights[name, False], self._weights.get((name, True))
        return weight.float() if scale is None else dequantized(weight, scale)

    def _context(self, tokens):
        outputs = []
        with ExitStack() as hooks:
            for index in self._config["dspark_target_layer_ids"]:
                layer = self._main.model.layers[index]
                hooks.enter_context(layer.register_forward_hook(lambda *a: outputs.append(a[2])))
            self._main(torch.tensor([tokens]), use_cache=False)
        means = torch.cat([streams[0].mean(dim=1) for streams in outputs], dim=1)
        context = means @ self._weight("main_proj").T
        return rms_norm(context, context.shape[1:], self._weight("main_norm"), eps=1e-6)

    def _block(self, tokens):
        config, known, model = self._config, len(tokens) - 1, self._stages.model
        context = self._context(tokens[:-1])[-config["sliding_window"] :]
        size, window = config["dspark_block_size"], len(context)
        ids = [0] * window + [tokens[-1]] + [config["dspark_noise_token_id"]] * (size - 1)

        def put_context(module, inputs, normed):
            normed[0, :window] = context

        summed = []
        with ExitStack() as hooks:
            for layer in model.layers:
                hooks.enter_context(layer.input_layernorm.register_forward_hook(put_context))
            hooks.enter_context(model.hc_head.register_forward_hook(lambda *a: summed.append(a[2])))
            logits = self._stages(
                torch.tensor([ids]),
                position_ids=torch.arange(known - window, known + size)[None],
                attention_mask={"sliding_attention": torch.zeros(1, 1, len(ids), len(ids))},
                use_cache=False,
            ).logits
        return summed[0][0, window:], logits[0, window:]
