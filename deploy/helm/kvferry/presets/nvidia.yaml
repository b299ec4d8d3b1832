# Qwen3-8B on two NVIDIA GPUs of 40 GB or more. Pages cross between the pods over TCP.
config:
  model: Qwen/Qwen3-8B
  transport: tcp
  kv_offloading_size: 64 # GiB of each pod's memory. Keep it above the size of the KV pool
  max_surge: 0 # 1 if there is a third GPU, on which a new worker loads while the old serves
workers:
  gpuResource: nvidia.com/gpu
  resources:
    requests: {cpu: 8, memory: 112Gi}
    limits: {memory: 112Gi}
  shmSize: 8Gi
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
