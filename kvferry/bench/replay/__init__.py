"""Replays recorded conversations against an OpenAI-compatible server."""

from kvferry.bench.replay.runner import Replay, read_dataset, replay

__all__ = ["Replay", "read_dataset", "replay"]
