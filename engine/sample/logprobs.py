"""Logprobs on their way from the device to the host."""

import torch
from torch import Tensor

from protocol.requests import LOWEST_LOGPROB, Logprobs


class LogprobsTensors:
    """Starts copying logprobs to the host. They can be read once their step is done."""

    def __init__(
        self, logprobs: Tensor, tokens: Tensor, alternatives: list[int], ranked: bool = False
    ) -> None:
        """Each row reports its token in `tokens`, and its `alternatives` likeliest ones."""
        self._alternatives = alternatives
        chosen = logprobs.gather(1, tokens.long()[:, None])[:, 0]
        self._ranks = None
        if ranked:
            likelier = (logprobs > chosen[:, None]).sum(1, dtype=torch.int32)
            self._ranks = (likelier + 1).to("cpu", non_blocking=True)
        top, ids = logprobs.topk(min(max(alternatives), logprobs.shape[1]), dim=1)
        chosen, top = (each.nan_to_num(LOWEST_LOGPROB, 0, LOWEST_LOGPROB) for each in (chosen, top))
        self._parts = [part.to("cpu", non_blocking=True) for part in (chosen, ids, top)]

    def to_lists(self) -> list[Logprobs]:
        chosen, ids, top = (part.tolist() for part in self._parts)
        ranks = [0] * len(chosen) if self._ranks is None else self._ranks.tolist()
        return [
            Logprobs(chosen[i], ids[i][:count], top[i][:count], ranks[i])
            for i, count in enumerate(self._alternatives)
        ]
