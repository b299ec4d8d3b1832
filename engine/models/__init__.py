"""The base class of all models, which is also all that the runner knows of them.

To add a model with a design of its own, subclass `Model` and register it.

1. `parse_config` returns your subclass of `ModelConfig`. Its `expert_count`, `head_groups` and
   `split_channels` say which parallel sizes divide the model. Its fields go into the fingerprint,
   so workers that differ in one refuse to pair.
2. The constructor builds the layers, and sets `vocabulary`, `kv_layout` and `moe_layers`. Give
   `Linear` a `Shard` for each dimension that TP divides. A new kind of block declares its working
   memory with `loader.reserve_activations`.
3. `kv_layout` declares the state as KV groups. Allocation, prefix caching, the handoff and its
   checksums follow from that. State that is updated in place, such as Mamba's, does not fit them.
4. `forward(batch, pages)` writes the batch's rows and returns hidden states. A decode step is
   captured in a CUDA graph, so it may read only the batch's device tensors, and never wait for the
   host. Under TP, an all-reduce must follow a step's last use of a page. Under DP, it must call
   every layer of `moe_layers` in order, since an idle rank does the same. Short prompts are
   captured too, so work that depends on their spans goes through `batch.outside_graphs`. At
   start-up it also runs on the meta device, without `after_load`, to find its kernels.
5. Test a tiny random model against transformers in float32, through the pair.
   `tests/engine/deepseek_v4/test_pair.py` shows which boundaries to cross.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import ClassVar

import msgspec
import torch
from torch import Tensor

from engine.batch import Batch
from engine.layers.embedding import Vocabulary
from engine.layers.kv_layout import KVLayout
from engine.layers.moe import MoE
from engine.model_loader import WeightLoader
from engine.model_loader.config import ModelConfig, RawConfig
from engine.model_loader.digest import digest
from engine.model_loader.generation import read_generation, vocabulary_of, with_tokenizer_eos
from engine.models.drafter import Drafter
from engine.tokenizer_files import read_tokenizer, tokenizer_file


class Model(ABC):
    """A causal language model on one rank.

    A subclass builds its layers in its constructor, which gets a `WeightLoader`, sets the three
    attributes below, and implements `parse_config` and `forward`.
    """

    # This names a checkpoint format that only this family has, and that its own code reads.
    own_quant_method: ClassVar[str | None] = None
    eos_tokens: ClassVar[tuple[str, ...]] = ()  # These end an answer, whatever the configs say.

    vocabulary: Vocabulary
    kv_layout: KVLayout
    moe_layers: list[MoE]  # They are listed in the order in which `forward` calls them.
    drafter: Drafter | None = None  # A model has one only if speculation was asked for.

    def __init__(self, loader: WeightLoader) -> None:
        self.kernels, self.tp_group = loader.kernels, loader.setup.ranks.tensor
        self.vocab_size = loader.config.vocab_size
        self.max_positions = loader.config.max_position_embeddings

    @classmethod
    @abstractmethod
    def parse_config(cls, raw: RawConfig) -> ModelConfig:
        """Validate the contents of config.json. Raise ValueError for a model that cannot run."""

    @staticmethod
    def weight_name(stored_name: str, config: ModelConfig, with_drafter: bool) -> str | None:
        """Return the model's name for a checkpoint's tensor, or None if it is not to be read."""
        # Some exporters save the rotary frequencies, which follow from the config.
        return None if stored_name.endswith("inv_freq") else stored_name

    def load_weights(self, loader: WeightLoader, progress: Callable[[str], None]) -> None:
        """Fill the layers, and note what the runner needs to size the pool and to pair."""
        loader.load(progress)
        self.kv_groups = self.kv_layout.groups
        self.weight_bytes = loader.weight_bytes
        self.activation_bytes_per_token = loader.activation_bytes_per_token
        eos, self.sampling_defaults = read_generation(Path(loader.setup.config.folder))
        path = tokenizer_file(Path(loader.setup.config.tokenizer_folder))
        tokenizer = read_tokenizer(path) if path.exists() else None
        vocabulary = vocabulary_of(tokenizer or {})
        eos += [vocabulary[token] for token in self.eos_tokens if token in vocabulary]
        self.eos_token_ids = with_tokenizer_eos(eos, path.parent, vocabulary, self.vocab_size)
        settings = msgspec.to_builtins(loader.config)
        del settings["max_position_embeddings"]  # It does not change what a KV row means.
        del settings["quantization_rules"]  # The weights' own digest covers their formats.
        ropes = [settings.pop(name) for name in list(settings) if name.endswith("rope")]
        fp8 = torch.float8_e4m3fn if loader.config.grouped_gemm else self.kernels.fp8
        dtypes = loader.dtype, fp8 if loader.fp8_matrices else loader.dtype, loader.kv_dtype
        self.fingerprint = {
            "weights": digest([loader.source.digest.combine(loader.setup.ranks), settings]),
            "tokenizer": "none" if tokenizer is None else digest(tokenizer),
            "dtype": "{}, matrices {}, KV {}".format(*dtypes).replace("torch.", ""),
            "rope": digest(ropes),
        }

    @abstractmethod
    def forward(self, batch: Batch, pages: Sequence[Tensor]) -> Tensor:
        """Write the batch's KV rows, and return the final hidden states that need logits.

        `pages` holds each KV group's part of the pool, as uint8 [page, page_bytes].
        """

    def logits(self, hidden: Tensor) -> Tensor:
        return self.vocabulary.logits(hidden)

    def dummy_forward(self, peer_tokens: Sequence[int]) -> None:
        """Join the all-to-alls of the peers' `forward`, on a DP rank that has no tokens."""
        for moe in self.moe_layers:
            moe.dummy_forward(peer_tokens)
