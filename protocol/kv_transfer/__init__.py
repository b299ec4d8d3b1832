"""The messages and state machines by which KV pages move between workers.

Messages may be lost, repeated or reordered: the decode worker repeats itself, and the prefill
worker answers from its state.

One attempt
-----------

Each grant opens a numbered attempt (`handoff.py`). An abort can overtake its grant, so the prefill
worker remembers closed attempts and refuses their grants.

The decode worker's attempt changes as follows:

- Once granted, a commit that covers every row starts its verification. `Drained` means that the
  prefill worker refused it, and releases it. An abort, too short a commit or the loss of the pair
  quarantines it.
- While verifying, equal checksums make it readable, or release it if it was aborted meanwhile.
  Unequal ones quarantine it.
- In quarantine, `Drained` or a fence of the writer releases it.

Pairing
-------

`receiver_pairing.py` and `holder_pairing.py` are the two ends. The decode worker asks each
question.

- `Hello` is answered by `Welcome`. The fingerprints match: weights, tokenizer, dtype, RoPE and pool
  layout. A refusal names the field.
- `Open` is answered by `Linked`. The prefill worker has connected to the decode worker's pool.
- `Probe` is answered by `ProbeAck`. It has written 1 KiB of known bytes there. The pair is healthy,
  and gets grants, only once the decode worker has read them back. This recurs every 10 seconds.
- `Close` is answered by `Closed`. The prefill worker writes no more, and says whether every write
  is known to be complete.

A pair closes when a question goes unanswered for `--peer-timeout-s`, its link completes no write in
that time, a probe or a write fails, or either worker leaves or changes its role. A worker on a CPU
answers only between steps, so the time-out must be longer than its longest step.

Closing quarantines the granted pages, and time alone never releases them:

- If `Closed` says that every write is complete, the decode worker releases them.
- If `Closed` says that a write failed, the peer has left the cluster, or the transport has revoked
  its access, the decode worker fences the writer at once, and then releases them.
- If nothing is heard for `--drain-timeout-s`, the decode worker fences the writer, and then
  releases them.

The decode worker then pairs again, after a pause that doubles from 0.25 s up to 30 s.
"""
