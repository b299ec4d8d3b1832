"""`kvferry bench`: a load generator for any OpenAI-compatible server.

Lengths are exact, with no tokenizer on the client: prompts are token ids, drawn from those that the
server's `/tokenize` gives for a hundred common words. For chat, for `multi_turn`, and on a server
without that route, prompts are those words, at about one token each. The first line printed says
which. Synthetic requests set `ignore_eos`; `--no-ignore-eos` suits a server that refuses that
field.

A record of a file has a `prompt` (text or token ids) or `messages`, and may have `output_tokens`:

    {"prompt": "Summarise this report: ...", "output_tokens": 200}

Files may be UTF-8 or UTF-16, with a byte-order mark, CRLF, blank lines or quoted numbers. Records
may be pretty-printed, or in one array. Anything else is refused, with its line. A file is read
whole, and may have up to 2 GiB.

Figures
-------

- TTFT: From sending a request to its first token. A wait for `--max-concurrency` is not included.
- TPOT: For each request, the time from its first token to its last, over the tokens after the
  first.
- ITL: Every gap between two events that carry tokens.
- E2EL: From sending a request to its last token.
- Throughput: Completed requests and their tokens, by the server's `usage`, over the run's duration.
- Tokens/s per user: 1,000 over the median TPOT in ms: how fast one answer streams.
- Drafts: If the server is a kvferry that speculates: of its steps with drafts, the share that
  accepted their first, their second, and so on. Other clients' requests count too.
- Hit rate: The share of input tokens that `usage.prompt_tokens_details.cached_tokens` reports.
- Goodput: Requests a second that completed within every limit of `--goodput` (`ttft`, `tpot`,
  `e2el`, in ms).

An HTTP error, an error event, a stream that ends early and a time-out each fail a request. Failures
are listed by cause, count against throughput and goodput, and make the exit status 1.

Saved results
-------------

`--result-filename` writes JSON after each run, and `--plot FILE` draws the runs. Within a version,
fields may be added, but none is renamed or changes its meaning. tests/kvferry/bench/results-v1.json
is an example.

- `format`, `version`: `kvferry-bench` and 1.
- `label`, `date`, `url`, `model`, `token_id_prompts`, `workload`: What was measured, with the seed.
- `runs[].load`: `max_concurrency` and `request_rate`; null is unlimited.
- `runs[].duration_s`, `completed`, `failed`, `errors`: `errors` counts each cause.
- `runs[].input_tokens`, `output_tokens`, `cached_tokens`, `usage_reported`: Without `usage`, input
  is uncounted and each event counts as a token.
- `runs[].request_throughput`, `output_throughput`, `total_token_throughput`, `request_goodput`:
  Each per second.
- `runs[].ttft_ms`, `tpot_ms`, `itl_ms`, `e2el_ms`: `mean`, `p50`, `p90`, `p95`, `p99` and `max`, or
  null with no sample.
- `runs[].hit_rate`, `user_throughput`: A share from 0 to 1, or null if the server reports no cached
  tokens; tokens/s per user.
- `runs[].acceptance_by_position`: The drafts' shares from 0 to 1, or null.
- `runs[].best_hit_rate`, `conversations`, `self_timed`, `send_lag_ms`: For a replay. `self_timed`
  says that timestamps set the arrivals.
- `runs[].by_turn[]`: `first`, `last`, `completed`, `input_tokens`, `hit_rate`, `best_hit_rate` and
  `ttft_ms`.
- `runs[].turns_left_out`, `turns_too_long`: Turns of the data set beyond the stated context; turns
  of the run lost to the server's refusal for length.
"""
