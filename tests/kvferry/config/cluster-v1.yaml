# Version 1 of the format. Every later release must read this file: never edit it.
version: 1
model: Qwen/Qwen3-8B
revision: "1e10"
served_model_name: Qwen für alle
port: 8080
max_body_bytes: 64MiB
queue_timeout_s: 2m
gpu_memory_utilization: 0.85
enable_prefix_caching: false
transport: mori
rdma_devices: [rdma0, rdma1]
rdma_region_bytes: 2147483648
kernels:
  norm: torch
env:
  MORI_IB_GID_INDEX: 3
prefill: 2
decode:
  workers: 4
  tp: 2
  max_num_seqs: 128
  env:
    TORCH_LOGS: recompiles
