"""Logprobs on their way from the device to the host."""

from torch import Tensor

from protocol.requests import Logprobs

# Stands in for minus infinity and NaN, which JSON cannot carry.
LOWEST = -9999.0


class PendingLogprobs:
    """Holds its numbers once the work queued on the device so far is done."""

    def __init__(self, logprobs: Tensor, tokens: Tensor, alternatives: list[int]) -> None:
        """For each row of `logprobs`: the token to report, and how many of the likeliest."""
        self._alternatives = alternatives
        chosen = logprobs.gather(1, tokens.long()[:, None])[:, 0]
        top, ids = logprobs.topk(min(max(alternatives), logprobs.shape[1]), dim=1)
        parts = (chosen.nan_to_num(LOWEST, 0, LOWEST), ids, top.nan_to_num(LOWEST, 0, LOWEST))
        self._parts = [part.to("cpu", non_blocking=True) for part in parts]

    def read(self) -> list[Logprobs]:
        chosen, ids, top = (part.tolist() for part in self._parts)
        return [
            Logprobs(chosen[i], ids[i][:count], top[i][:count])
            for i, count in enumerate(self._alternatives)
        ]
