"""Prompt logprobs as a worker sends them, for tests whose workers compute none."""

import struct

from protocol.requests import PromptLogprobs


def packed(entries):
    top = len(entries[0].top_ids) if entries else 0
    pack = struct.Struct(f"<fI{top}I{top}f").pack
    parts = (pack(each.logprob, each.rank, *each.top_ids, *each.top_logprobs) for each in entries)
    return PromptLogprobs(top, bytearray().join(parts))
