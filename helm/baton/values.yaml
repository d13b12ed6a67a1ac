# A name on the Hugging Face hub, or a folder in the pods.
model: HuggingFaceTB/SmolLM2-135M-Instruct

# Flags of `baton head`, without their first dashes: {dtype: bfloat16, decode-set: {num-blocks: 4096}}.
settings: {}

# More variables for Baton's containers, in Kubernetes' own form. A gated model needs HF_TOKEN here.
env: []

# More volumes for Baton's containers, in Kubernetes' own form, such as one that holds the model's folder.
volumes: []
volumeMounts: []

# Of every pod. Where the cluster assigns the ids, as OpenShift does, set the three to null.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}

# Baton never calls Kubernetes, so no pod gets the account's token.
serviceAccount:
  create: false
  name: ""  # Default: the release's name if it is created, and else the namespace's default account.
  annotations: {}

# No image is published. Build one from the Dockerfile, and push it to where your cluster can pull it.
image:
  repository: baton
  tag: ""  # Default: the chart's appVersion.
  pullPolicy: IfNotPresent
  pullSecrets: []  # Names of Secrets.

# The first controller is the head.
controller:
  replicas: 2
  resources:
    requests: {cpu: 500m, memory: 1536Mi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  runtimeClassName: ""
  priorityClassName: ""
  podAnnotations: {}
  podLabels: {}

# Each of these pods runs one node, which sizes its threads and its KV pool from the pod's limits.
# With settings.device set to cuda, a pod asks for tensorParallelSize GPUs.
prefill:
  replicas: 1
  tensorParallelSize: 1
  resources:
    limits: {cpu: 2, memory: 4Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  runtimeClassName: ""
  priorityClassName: ""
  podAnnotations: {}
  podLabels: {}
decode:
  replicas: 1
  tensorParallelSize: 1
  resources:
    limits: {cpu: 2, memory: 4Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  runtimeClassName: ""
  priorityClassName: ""
  podAnnotations: {}
  podLabels: {}

# Who sets the replicas of prefill and decode, from the metric baton_wanted_nodes. It needs settings.autoscale.
autoscaling:
  kind: none  # keda or hpa makes the objects for that. own only leaves the replicas to an autoscaler of yours.
  prometheus: ""  # For keda: the URL of a Prometheus that scrapes the controllers.

# Mounted at /cache.
modelCache:
  size: 10Gi  # Of each node's own claim. With "", a pod downloads the model whenever it is made.
  existingClaim: ""  # A ReadWriteMany claim for all pods, in place of those.

# For the claims of the model cache and of etcd. Default: the cluster's.
storageClass: ""

auth:
  requireApiKey: true
  existingSecret: ""  # With the keys cluster-token and api-key. Default: both are generated.
  apiKeysSecret: ""  # With the key api-keys, which has one a line and replaces api-key. It may change while pods run.

# What clients see. `tls` is between the pods.
https:
  existingSecret: ""  # With the keys tls.crt and tls.key. It may change while pods run. Default: plain HTTP.

tls:
  enabled: true
  existingSecret: ""  # With the keys tls.crt, tls.key and ca.crt. Default: they are generated.

# With `enabled: false` and no endpoints, the head runs a private etcd.
etcd:
  enabled: true
  endpoints: []  # Of your own etcd.
  resources:
    requests: {cpu: 100m, memory: 128Mi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  runtimeClassName: ""
  priorityClassName: ""
  podAnnotations: {}
  podLabels: {}

service:
  type: ClusterIP
  annotations: {}

networkPolicy:
  enabled: true
  clients: []  # The NetworkPolicy peers that may reach HTTP. Default: all.

# A ConfigMap that Grafana's sidecar picks up.
dashboard:
  enabled: false
