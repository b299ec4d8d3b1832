# These values differ from the chart's defaults. Each word that begins with "mark" is traced
# into the manifests, which shows that the chart still uses its value.
image: {repository: mark-image, tag: mark-tag, pullPolicy: Always, pullSecrets: [mark-pull]}
config: {model: mark-model, max_workers: 4, decode: {workers: 2, tp: 2}, min_remote_tokens: 0}
secrets: {existing: mark-secret}
env: [{name: EVERY_POD, value: mark-env}]
volumes: [{name: extra, configMap: {name: mark-volume}}]
volumeMounts: [{name: extra, mountPath: /mark-mount}]
head:
  env: [{name: OWN, value: mark-head-env}]
  annotations: {note: mark-head-note}
  nodeSelector: {pool: mark-head-node}
  tolerations: [{key: mark-head-taint}]
  resources: {limits: {example.com/mark-head-resource: 1}}
controller:
  env: [{name: OWN, value: mark-controller-env}]
  annotations: {note: mark-controller-note}
  nodeSelector: {pool: mark-controller-node}
  tolerations: [{key: mark-controller-taint}]
  resources: {limits: {example.com/mark-controller-resource: 1}}
router:
  replicas: 3
  env: [{name: OWN, value: mark-router-env}]
  annotations: {note: mark-router-note}
  nodeSelector: {pool: mark-router-node}
  tolerations: [{key: mark-router-taint}]
  resources: {limits: {example.com/mark-router-resource: 1}}
workers:
  gpuResource: example.com/mark-gpu
  shmSize: 2Gi
  hugePages: 1Gi
  env: [{name: OWN, value: mark-workers-env}]
  annotations: {note: mark-workers-note}
  tolerations: [{key: mark-workers-taint}]
  resources: {limits: {example.com/mark-workers-resource: 1}}
  affinity: {podAffinity: {requiredDuringSchedulingIgnoredDuringExecution: [{topologyKey: mark-near}]}}
prefill: {nodeSelector: {pool: mark-prefill-node}}
decode: {nodeSelector: {pool: mark-decode-node}}
cache: {size: 10Gi, storageClass: mark-storage}
network: {attachments: [mark-network], interface: mark-interface}
rdma:
  enabled: true
  resources: {rdma/mark-nic: 1}
  gidIndex: 3
  trafficClass: 104
  serviceLevel: 5
  hostFiles: [/mark-provider]
service: {type: NodePort, port: 8080, annotations: {note: mark-service-note}}
ingress:
  enabled: true
  className: mark-class
  host: mark-host.example.com
  tlsSecret: mark-tls
  annotations: {note: mark-ingress-note}
networkPolicy:
  clients: [{podSelector: {matchLabels: {app: mark-client}}}]
  nodeCidrs: [192.0.2.0/24]
  prometheus: [{podSelector: {matchLabels: {app: mark-prometheus}}}]
monitoring: {labels: {release: mark-monitoring}, dashboardLabels: {folder: mark-dashboards}}
