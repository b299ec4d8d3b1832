"""Speculative decoding: where draft tokens come from.

A draft is accepted only if it equals the token sampled before it, so the text is the one that the
same seed gives without speculation. Rolling back is a matter of position alone: the rows of
rejected drafts are overwritten before anything reads or shares them.

A checkpoint's drafter (`engine/models/drafter.py`) stores KV rows of its own for every token. They
are one more KV group, so they are cached, fetched and handed off with the rest. An MTP row depends
on the following token, which is therefore part of its block's hash. Acceptance and drafting run on
the device, and replay in CUDA graphs after the model's. Drafts are drawn with the model's own
seeded noise, so they stay likely at any temperature.

- The device keeps each sequence's length and drafts, so these steps overlap like any other. The
  scheduler reserves pages as if every draft in flight were accepted.
- A step verifies only the likeliest drafts, as many as give the most tokens per second, and the
  drafter is skipped while its drafts do not repay it. The worker learns step times and acceptance
  while it serves. Each data-parallel rank chooses for itself, but all run the drafter if one does.
- The host plans a step before it has read the last. So it goes by a request's recent confidences,
  and an n-gram is matched one step late.
"""
