"""A tensor-parallel rank without a scheduler, which repeats the steps of its leader."""

from dataclasses import replace

import msgspec
import torch
from torch import Tensor

from engine.core.scheduler_output import SchedulerOutput
from engine.runner.model_runner import ModelRunner


def encode_step(plan: SchedulerOutput) -> bytes:
    """Only the leader draws tokens, so its followers need no sampling settings."""
    return msgspec.msgpack.encode(replace(plan, new_requests=[]))


class TPFollower:
    def __init__(self, runner: ModelRunner) -> None:
        self.runner = runner
        self.event: torch.cuda.Event | None = None  # the end of the newest step, on a GPU
        self._decoder = msgspec.msgpack.Decoder(SchedulerOutput)

    @property
    def busy(self) -> bool:
        return self.event is not None and not self.event.query()

    def replay(self, frame: bytes) -> None:
        """Launch the step that the leader relayed, with the same collectives in the same order."""
        plan = self._decoder.decode(frame)

        def inspect(hidden: Tensor) -> None:
            for first, end in plan.inspected:
                self.runner.logits(hidden[first:end])

        self.event = self.runner.launch(
            plan,
            process_logits=(lambda logits: None) if plan.adjusted else None,
            inspect_hidden=inspect if plan.inspected else None,
        ).event
