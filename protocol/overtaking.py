"""When a short prompt may be computed ahead of a long one.

The scheduler decides by this rule, and the router uses it to foresee a prompt's wait.
"""

from typing import NamedTuple

# Short prompts may go before a long one until they add up to this share of its work.
OVERTAKING_SHARE = 1 / 12
# After this much context, a token of DeepSeek-V4 takes about twice as long as the first.
CONTEXT_TOKENS = 1 << 18


class PromptWork(NamedTuple):
    """What is to be computed of a prompt: the last `uncached` of its `tokens`."""

    tokens: int
    uncached: int

    def delay_to(self, long: "PromptWork") -> float:
        """Estimate how long `long` waits while this goes first, counted in its own tokens."""
        own, its = (CONTEXT_TOKENS + work.tokens - work.uncached / 2 for work in (self, long))
        return self.uncached * max(1.0, own / its)

    def may_overtake(self, long: "PromptWork", overtaken: float, step_tokens: int) -> bool:
        """Whether it may pass `long`, which others have already delayed by `overtaken`."""
        allowance = long.uncached * OVERTAKING_SHARE - overtaken
        # A prompt of several steps must leave most of the allowance to shorter ones.
        return self.delay_to(long) <= (allowance if self.uncached <= step_tokens else allowance / 4)
