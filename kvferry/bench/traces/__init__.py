"""Recorded loads as data: no HTTP, clock or model, so that a simulator can replay them too."""

from kvferry.bench.traces.best_hit import BestHit
from kvferry.bench.traces.conversation import Conversation, Subagent, Trace, Turn
from kvferry.bench.traces.formats import read_trace
from kvferry.bench.traces.tokens import prompt_tokens

__all__ = ["BestHit", "Conversation", "Subagent", "Trace", "Turn", "prompt_tokens", "read_trace"]
