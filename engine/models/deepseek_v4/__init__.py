"""DeepSeek-V4, Flash and Pro.

Beyond 524,288 tokens, a pool adds a resume point for every 8,192 tokens. A smaller pool keeps
windows for one sequence in 2,048 tokens, and for at least 16, so it runs fewer short requests at
once. About 5 GiB of the windows' memory (for Flash) grows with `--max-num-batched-tokens`, so lower
that first when memory is short. Activations depend on the chunk size, and not on the length of the
prompt.

`--kv-cache-dtype fp8` packs a row into 584 bytes: 448 channels in FP8, the 64 rotated ones in
bfloat16, and an exponent byte for each 64 FP8 channels. An indexer key takes 132 bytes. Unlike
DeepSeek's reference code, and like transformers, kvferry does not round the indexer's queries and
keys to FP4.

Where two indexer scores are equal up to rounding at the cut, kvferry and transformers may keep
different entries, and later logits then differ by more. The tests' prompts have no such tie.
"""
