decode:
  dp: 1
  max_workers: 8
  ray_resource: kvferry-decode
  tp: 1
  workers: 1
device: cpu
drain_grace_s: 30
max_workers: 8
model: HuggingFaceTB/SmolLM2-135M-Instruct
prefill:
  dp: 1
  max_workers: 8
  ray_resource: kvferry-prefill
  tp: 1
  workers: 1
version: 1
