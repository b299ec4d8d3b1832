# The defaults are a demo on CPUs. presets/ has the values for GPUs. An unknown value is refused.
# So is an empty section, such as a bare `network:`, which tells Helm to drop its defaults.

image:
  repository: kvferry # build it from deploy/Dockerfile, and push it to your registry
  tag: "" # by default, the chart's appVersion
  digest: "" # sha256:..., in place of the tag
  pullPolicy: IfNotPresent
  pullSecrets: [] # names
  rayVersion: 2.61.0 # of the Ray in the image

# The cluster, as in a file for `kvferry serve --config`. Each worker gets a pod of its own, or
# several if it has over 8 ranks, or over its pool's ranks_per_node. The chart sets `device`,
# `ray_resource` and the addresses. Quote text such as `on` and `1.10`, and numbers in `env`.
config:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  max_workers: 8 # the most workers that `kvferry scale` or the autoscaler may ask for in each pool

secrets:
  requireApiKey: true
  # A Secret with the keys cluster_secret, auth_token and api_key. By default the chart makes one.
  existing: ""
  # Your Secret with the key tenants.yaml, for --tenants-file. Routers follow its changes.
  tenants: ""
  admin: "" # your Secret with the key admin_key, for --admin-key

# For every pod, as Kubernetes writes them: HF_TOKEN, say, or a certificate authority.
env: []
envFrom: []
volumes: []
volumeMounts: []

# These three and `workers` also take these, as Kubernetes writes them:
#   env, envFrom, volumes, volumeMounts, initContainers
#   podLabels, podAnnotations (or annotations)
#   nodeSelector, tolerations, affinity, topologySpreadConstraints
#   priorityClassName, schedulerName, runtimeClassName
#   serviceAccountName, automountServiceAccountToken, podSecurityContext, securityContext
# Each takes an `image` too, with any key of the one above except rayVersion. All but the router
# need the same versions of Ray and Python. Lists add to those for every pod, and the last of a name
# wins. A field of a security context replaces the chart's, and null drops it. Make any service
# account yourself. The head must mount its token, for the autoscaler's rights.
head:
  minAvailable: 1 # losing the head reloads every model, so by default it cannot be evicted
  resources:
    requests: {cpu: 500m, memory: 2Gi}
controller:
  resources:
    requests: {cpu: 250m, memory: 1Gi}
router:
  replicas: 2
  image: {} # as in {repository: kvferry-router}, built from deploy/Dockerfile.router
  minAvailable: null # by default, all but one
  resources:
    requests: {cpu: 500m, memory: 512Mi}

workers:
  gpuResource: "" # nvidia.com/gpu or amd.com/gpu. A pod gets one for each of its ranks
  workersPerPod: 1 # more lets small workers fill a node under hostNetwork. Their host tiers add up
  resources:
    requests: {cpu: 2, memory: 4Gi}
    limits: {memory: 4Gi}
  shmSize: 1Gi # of /dev/shm, which counts as the pod's memory
  hugePages: "" # how much memory in 2 MiB pages to mount at /dev/hugepages
  minAvailable: null # by default, all but one of each pool's pods
  supplementalGroups: [] # without rdma.enabled, AMD GPUs need the id of the nodes' group `render`
# Any key of `workers`, for one pool. Its variables, volumes and init containers are added.
prefill: {}
decode: {}

# Models that are there already, for a cluster with no internet. Nothing is downloaded then.
# config.model is a folder under /srv/models, or the id of a model if this is a cache of the hub.
# Workers, the controller and routers mount it, as user 10001. For the `cache` of an earlier install,
# set subPath to huggingface/hub, and config.revision to the folder's name under `snapshots`.
models:
  volume: {} # any volume, as in {persistentVolumeClaim: {claimName: models, readOnly: true}}
  subPath: "" # the folder in it to mount at /srv/models

# Where workers keep models and compiled kernels. By default it is lost with each pod.
cache:
  size: "" # makes one claim that all workers share, which outlives the release
  storageClass: "" # of that claim. It must offer ReadWriteMany
  volume: {} # or any volume, as in {persistentVolumeClaim: {claimName: models}}

# For worker pods.
network:
  hostNetwork: false # allows one such pod on each node. See networkPolicy
  attachments: [] # Multus networks
  interface: "" # whose address workers advertise, in place of the pod's. Every pod must reach it

rdma:
  enabled: false # workers then run as root, since no other user gets IPC_LOCK
  resources: {} # from the NIC's device plugin, as in {rdma/hca_shared_devices_a: 1}
  gidIndex: null
  trafficClass: null
  serviceLevel: null
  # The node's verbs provider, mounted at the same paths: its entry in /etc/libibverbs.d, and its
  # library in /usr/lib/x86_64-linux-gnu/libibverbs.
  hostFiles: []

service:
  type: ClusterIP
  port: 8000
  annotations: {}

# It exposes /v1, /tokenize and /detokenize. Turn its buffering off, or streams arrive all at once.
ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  annotations: {}

networkPolicy:
  enabled: true
  clients: [] # the peers that may reach the API. Empty means all
  # Workers on the host's network have none of their pods' labels, so they need one of these three.
  # Cilium matches no node by its address. On an overlay network, nodeCidrs must have each GPU node's
  # tunnel address. lookupNodes needs the right to list nodes, and `helm upgrade` after you add one.
  # Other pods on an admitted node's network get in too, and only the secrets keep them out.
  cilium: null # a CiliumNetworkPolicy admits the nodes. By default, if that kind is installed
  nodeCidrs: [] # the workers' addresses, if they are not on the pod network. Keep pods out of these
  lookupNodes: false # without the other two, admits the GPU nodes that Helm finds in the cluster
  # Workers' metrics ports are not fixed, so these peers may reach every port.
  prometheus:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
      podSelector:
        matchLabels: {app.kubernetes.io/name: prometheus}

monitoring:
  # Scrape targets and alert rules, each if the Prometheus Operator's kind for it is installed.
  prometheus: true
  labels: {} # what your Prometheus selects those by, as in {release: kube-prometheus-stack}
  runbookUrl: "" # where you publish docs/monitoring.md, for each alert's runbook_url
  dashboards: true
  dashboardLabels: {grafana_dashboard: "1"} # what Grafana's sidecar selects them by
