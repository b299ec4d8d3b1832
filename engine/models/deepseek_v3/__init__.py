"""The models with multi-head latent attention: DeepSeek-V3, R1 and V3.2, Kimi-K2 and GLM-5.

DeepSeek-V3 and the models built like it cache one row for each token and layer, which every TP rank
holds whole. With `--kv-cache-dtype fp8`, its 512 latent channels are FP8 with a scale for each 64,
and its rotated channels stay in bfloat16. `--speculative-tokens` uses the MTP module, if the
checkpoint has one.

A prompt chunk of 192 tokens or more expands the cached rows to keys and values, 256 MiB at a time.
Shorter chunks, decodes and models with an indexer use the absorbed form, which expands nothing but
takes 3.4 times the arithmetic for each row that a token sees.
"""
