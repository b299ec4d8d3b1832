decode:
  dp: 1
  max_workers: 8
  ray_resource: kvferry-decode
  tp: 1
  workers: 1
device: cuda
drain_grace_s: 30
max_workers: 8
model: Qwen/Qwen3-8B
prefill:
  dp: 1
  max_workers: 8
  ray_resource: kvferry-prefill
  tp: 1
  workers: 1
transport: tcp
version: 1
