# DeepSeek-V4-Flash-0731 on two nodes of 8 MI300X, one for each pool, joined by MORI.
# This has never run: see docs/testing.md. The lines marked "site" depend on your cluster.
image:
  repository: kvferry-rocm # site: built from deploy/Dockerfile.rocm
config:
  model: deepseek-ai/DeepSeek-V4-Flash-0731
  transport: mori
  kv_cache_dtype: fp8
  kv_offloading_size: 1344 # site: GiB of each pod's memory. This suits a node of 2 TiB
  startup_stall_timeout_s: 1800
  drain_grace_s: 120
  max_surge: 0 # site: 1 if there is a spare node, on which a new worker loads while the old serves
  prefill: {workers: 1, dp: 8}
  decode: {workers: 1, dp: 8}
  same_rail: false # site: true if a NIC reaches only those of its own rail
workers:
  gpuResource: amd.com/gpu
  resources:
    requests: {cpu: 64, memory: 1728Gi} # site
    limits: {memory: 1728Gi} # site
  shmSize: 64Gi
  tolerations: &tolerations
    - {key: amd.com/gpu, operator: Exists, effect: NoSchedule}
# The other pods share the GPU nodes only if they must: the loss of the head reloads every model.
head: &anywhere
  tolerations: *tolerations
  affinity:
    nodeAffinity:
      preferredDuringSchedulingIgnoredDuringExecution:
        - weight: 100
          preference:
            matchExpressions: [{key: feature.node.kubernetes.io/amd-gpu, operator: DoesNotExist}]
controller: *anywhere
router: *anywhere
cache:
  volume:
    hostPath: {path: /var/cache/kvferry, type: DirectoryOrCreate} # site: with 200 GB free
network:
  hostNetwork: true
rdma:
  enabled: true
  resources: {rdma/hca_shared_devices_a: 1} # site
  gidIndex: 3 # site: the RoCE v2 entry that `ibv_devinfo -v` lists
networkPolicy:
  lookupNodes: true # site: `helm template` sees no cluster, and needs nodeCidrs or cilium instead
