decode:
  dp: 8
  max_workers: 8
  ray_resource: kvferry-decode
  tp: 1
  workers: 1
device: cuda
drain_grace_s: 120
kv_cache_dtype: fp8
max_workers: 8
model: deepseek-ai/DeepSeek-V4-Pro
prefill:
  dp: 8
  max_workers: 8
  ray_resource: kvferry-prefill
  tp: 1
  workers: 1
same_rail: false
speculative_tokens: 3
startup_stall_timeout_s: 1800
transport: mori
version: 1
