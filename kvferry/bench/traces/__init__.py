"""Recorded loads as data: no HTTP, clock or model, so that a simulator can replay them too.

A trace may be a JSON or JSONL file, a folder of them, or a tar archive such as `.tar.xz`, which is
read without unpacking. Its format is recognised from its keys. Mooncake's files each have their own
clock and ids, so replay one at a time. Answers have the recorded length, through `ignore_eos`.

In a closed loop, `--max-concurrency` counts live conversations. One keeps its place through its
pauses and until its subagents end, and then the next starts. The seed picks their order. Each run
of a sweep replays the same conversations from a cold cache, because it has a new `cache_salt` and,
for a trace, new tokens. For a server that refuses that field, pass `--extra-body '{"cache_salt":
null}'`.

Turns beyond the context are not failures. The command says how many it leaves out before it starts,
and counts those that the server itself refuses as too long. A failed turn ends a ShareGPT
conversation, while a trace's goes on.

A replay reports these beside the usual figures:

- Best possible: The hit rate of one cache that never evicts, for the turns that completed, in the
  order sent. For ShareGPT, a turn can hit the prompt and answer before it, or what the server
  reports if that is more.
- By turn: TTFT and both hit rates for turns 1, 2, 3-4, 5-8 and so on. Turn 1 is the first that was
  sent of a conversation or subagent. Mooncake's lines name no conversation, so each is a turn 1.
- Send lag: How long after it was due each request was sent. It is not part of TTFT. If it is high,
  the client is short of CPU, or `--max-concurrency` holds back a timed or paced load.

The best possible counts single tokens and needs no time to compute them. A real server stays a
little below it: it caches whole pages, which matters more at a small `--length-scale`, and it may
compute a shared prefix twice if two requests arrive together. Replayed whole, the first 64
conversations of kv-cache-tester can hit 95.1%, and Mooncake's conversation trace 37.4%.

How the files are read
----------------------

- `hash_ids`: Equal ids give equal tokens. Tokens past the last id are shared with nothing. A prompt
  follows the ids alone, so it never contains the server's earlier answer.
- `hash_id_scope`: `local` ids hold within a conversation and its subagents, `global` ones across
  conversations, and `per_context` ones (the default) within one agent. Mooncake's hold across the
  file.
- `think_time`: The pause before a turn, less the time spent waiting for subagents. Without it, the
  pause comes from `t` and `api_time`.
- A `subagent` entry: It starts at `t` less `duration_ms`, since the published `t` is when its
  result came back. The parent waits for it, unless its `status` is `async_launched`.
- An output length of 0: One token.
- ShareGPT's speakers: `human` and `user` ask. `gpt`, `chatgpt`, `bing`, `bard` and `assistant`
  answer. `system` opens the chat. Others are left out, with a warning.
- ShareGPT's irregular conversations: A speaker's messages in a row are joined. Empty messages, an
  answer before any question, a question with no answer, and conversations with nothing left are
  dropped.

ShareGPT's lengths come from the server's `/tokenize` before the run, or else from four characters a
token. With no `/tokenize`, or with `--endpoint /v1/chat/completions`, a trace is sent as words.

An error names the file and its line, or its record in an array, and the entry within a
conversation. The limits are 2 GiB a file, 8 GiB a trace, 16,777,216 tokens a prompt, 1,048,576 an
answer, ids from 0 to 2^63 - 1, subagents 8 deep, and 1,000,000 conversations in a closed loop,
65,536 at once.
"""

from kvferry.bench.traces.best_hit import BestHit
from kvferry.bench.traces.conversation import Conversation, Subagent, Trace, Turn
from kvferry.bench.traces.formats import read_trace
from kvferry.bench.traces.tokens import prompt_tokens

__all__ = ["BestHit", "Conversation", "Subagent", "Trace", "Turn", "prompt_tokens", "read_trace"]
