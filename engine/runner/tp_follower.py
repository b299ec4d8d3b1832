"""A tensor-parallel rank without a scheduler, which repeats the steps of its leader."""

from dataclasses import replace

import msgspec
import torch
from torch import Tensor

from engine.core.scheduler_output import SchedulerOutput
from engine.runner.model_runner import ModelRunner

Slices = list[tuple[int, int]]  # Each is the index of a step's token, and a number of tokens.


def encode_step(plan: SchedulerOutput, needs_logits: bool, prompt_slices: Slices) -> bytes:
    """Describe a step, with what makes the leader leave its graphs or run the LM head again.

    Only the leader samples, so its followers need no sampling settings.
    """
    return msgspec.msgpack.encode((replace(plan, new_requests=[]), needs_logits, prompt_slices))


class TPFollower:
    """Launches each step that its leader relays, with the same collectives in the same order."""

    def __init__(self, runner: ModelRunner) -> None:
        self.runner = runner
        self.event: torch.cuda.Event | None = None  # On a GPU, it marks the newest step's end.
        self._decoder = msgspec.msgpack.Decoder(tuple[SchedulerOutput, bool, Slices])

    @property
    def busy(self) -> bool:
        return self.event is not None and not self.event.query()

    def replay(self, frame: bytes) -> None:
        plan, needs_logits, prompt_slices = self._decoder.decode(frame)

        def score_prompts(hidden: Tensor) -> None:
            for first, count in prompt_slices:
                self.runner.logits(hidden[first : first + count])

        self.event = self.runner.launch(
            plan,
            process_logits=(lambda logits: None) if needs_logits else None,
            inspect_hidden=score_prompts if prompt_slices else None,
        ).event
