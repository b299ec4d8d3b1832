# Qwen3-8B on two NVIDIA GPUs of 40 GB or more. Pages cross between the pods over TCP.
config:
  model: Qwen/Qwen3-8B
  transport: tcp
workers:
  gpuResource: nvidia.com/gpu
  resources:
    requests: {cpu: 8, memory: 48Gi}
    limits: {memory: 48Gi}
  shmSize: 8Gi
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
