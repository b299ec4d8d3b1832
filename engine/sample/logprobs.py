"""Logprobs on their way from the device to the host."""

import torch
from torch import Tensor

from protocol.requests import LOWEST_LOGPROB, Logprobs, PromptLogprobs


class LogprobsTensors:
    """Starts copying logprobs to the host. They can be read once their step is done."""

    def __init__(self, logprobs: Tensor, tokens: Tensor, alternatives: list[int]) -> None:
        """Each row reports its token in `tokens`, and its `alternatives` likeliest ones."""
        self._alternatives = alternatives
        chosen = logprobs.gather(1, tokens.long()[:, None])[:, 0]
        top, ids = logprobs.topk(min(max(alternatives), logprobs.shape[1]), dim=1)
        parts = _finite(chosen), ids, _finite(top)
        self._parts = [part.to("cpu", non_blocking=True) for part in parts]

    def to_lists(self) -> list[Logprobs]:
        chosen, ids, top = (part.tolist() for part in self._parts)
        return [
            Logprobs(chosen[i], ids[i][:count], top[i][:count])
            for i, count in enumerate(self._alternatives)
        ]


def pack_prompt_logprobs(logprobs: Tensor, tokens: Tensor, alternatives: int) -> Tensor:
    """Start copying each row's entry of `PromptLogprobs` to the host, in 32-bit words.

    A step can score thousands of tokens, and every stream would wait for the host to pack them.
    """
    chosen = logprobs.gather(1, tokens.long()[:, None])
    ranks = 1 + (logprobs > chosen).sum(1, keepdim=True, dtype=torch.int32)
    top, ids = logprobs.topk(min(alternatives, logprobs.shape[1]), dim=1)
    words = _finite(chosen).view(torch.int32), ranks, ids.int(), _finite(top).view(torch.int32)
    return torch.cat(words, dim=1).to("cpu", non_blocking=True)


def read_prompt_logprobs(words: Tensor) -> PromptLogprobs:
    """Take a result of `pack_prompt_logprobs`, once its step is done."""
    # A row has the token's logprob and rank, and then an id and a logprob for each alternative.
    return PromptLogprobs((words.shape[1] - 2) // 2, bytearray(words.numpy()))


def _finite(logprobs: Tensor) -> Tensor:
    return logprobs.nan_to_num(LOWEST_LOGPROB, 0, LOWEST_LOGPROB)
