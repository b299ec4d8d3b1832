"""`kvferry eval`, which scores a served model.

It asks GSM8K's questions through `/v1/completions`, greedily, after worked examples, and prints
accuracy, invalid answers and the benchmark's figures. An answer is the first number after `####`,
or else the last number in the text; one with no number is invalid. Invalid answers and failed
requests count as wrong.

The saved JSON (`format` `kvferry-gsm8k`, `version` 1) has `accuracy`, `correct`, `invalid`, a `run`
as in `kvferry bench`, and `answers`, with each one's `expected`, `given`, `text` and `error`.
Reading from the hub has been tested against a local copy of its cache layout, not against the hub.
"""
