decode:
  dp: 1
  max_workers: 4
  ray_resource: kvferry-decode
  tp: 2
  workers: 2
device: cuda
drain_grace_s: 30
max_workers: 4
min_remote_tokens: 0
model: mark-model
prefill:
  dp: 1
  max_workers: 4
  ray_resource: kvferry-prefill
  tp: 1
  workers: 1
version: 1
