"""A step on the device, and the way of its results to the host."""

import itertools
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from engine.core.scheduler_output import ModelRunnerOutput
from engine.models.drafter import Drafts


def _start_copy(tensor: Tensor) -> Tensor:
    """Queue a copy into pinned memory, which is valid once the device has come this far."""
    return tensor if tensor.is_meta else tensor.to("cpu", non_blocking=True, copy=True)


class LaunchedStep:
    """A step whose model has been queued on the device. Its sampling may be queued later."""

    token_tensor: Tensor  # The next launch may overwrite it, so queue whatever reads it first.

    def __init__(self, device: torch.device, timed: bool) -> None:
        self.event = torch.cuda.Event() if device.type == "cuda" else None
        self._timed = timed
        self._events: list[torch.cuda.Event] = []
        self._clock: list[float] = []
        self._inputs: Tensor | None = None
        self._sample: Callable[[], None] | None = None
        self._results: dict[str, Tensor] = {}
        self.mark_time()

    @property
    def sampled(self) -> bool:
        """Whether all of the step has been queued."""
        return self._sample is None

    def report_inputs(self, token_ids: Tensor) -> None:
        """Send the host the drafts that the step verifies. Call this before queuing the model."""
        self._inputs = _start_copy(token_ids)
        self.mark_end()

    def defer(self, sample: Callable[[], None]) -> None:
        self._sample = sample

    def inputs(self) -> list[int] | None:
        """Return the reported inputs of a step that is yet to sample, once they have arrived."""
        if self._inputs is None:
            return []
        return None if self.event and not self.event.query() else self._inputs.tolist()

    def sample(self) -> None:
        """Queue the deferred part. No other step may have been launched since this one."""
        sample, self._sample = self._sample, None
        assert sample is not None
        sample()

    def report(
        self, tokens: Tensor, accepted: Tensor | None = None, drafts: Drafts | None = None
    ) -> None:
        """End the step with these results."""
        self.mark_time()
        self.token_tensor = tokens
        results = {"tokens": tokens, "accepted": accepted}
        if drafts:
            results |= {"drafts": drafts.token_ids, "confidences": drafts.confidences}
        self._results = {name: _start_copy(x) for name, x in results.items() if x is not None}
        self.mark_end()

    def mark_time(self) -> None:
        """Note when the device comes this far: at the start, before drafting, and at the end."""
        if self._timed and self.event:
            self._events.append(torch.cuda.Event(enable_timing=True))
            self._events[-1].record()
        elif self._timed:
            self._clock.append(time.perf_counter())

    def mark_end(self) -> None:
        """Count all that has been queued on the device so far as part of this step."""
        if self.event:
            self.event.record()

    def done(self) -> bool:
        return self.sampled and (self.event is None or self.event.query())

    def wait(self) -> None:
        """Block until the host has something to do: to sample the step, or to read it."""
        if self.event:
            self.event.synchronize()

    def result(self) -> ModelRunnerOutput:
        """Wait for a step that has been sampled."""
        assert self.sampled
        self.wait()
        lists: dict[str, Any] = {name: x.tolist() for name, x in self._results.items()}
        output = ModelRunnerOutput(**lists)
        seconds = [a.elapsed_time(b) / 1000 for a, b in itertools.pairwise(self._events)]
        seconds += [b - a for a, b in itertools.pairwise(self._clock)]
        output.model_s, output.drafter_s = (*seconds, 0.0, 0.0)[:2]
        return output
