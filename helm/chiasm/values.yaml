# A Hugging Face model id, or a folder under /cache. Required. A change of this, the revision or the
# adapters is a rolling upgrade, if there are spare GPUs or several replicas.
model: ""
# Pin a commit in production: pods that download different revisions refuse each other.
revision: ""
# The name that clients use. Default: the model as given, which then changes with it.
modelName: ""
# LoRA adapters: the name that clients use for each, and its hub id or folder under /cache.
adapters: {}

# No image is published. Build them from the Dockerfile, and push them where the cluster can pull.
image:
  # Put before each name, as in registry.example.com/team.
  registry: ""
  gpu: chiasm
  gateway: chiasm-gateway
  # Without gpu.enabled, it takes the GPU image's place. Default: the GPU image, which runs on CPUs too.
  cpu: ""
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

gpu:
  # With false, everything runs on CPUs.
  enabled: true
  resource: nvidia.com/gpu
  runtimeClassName: ""

# The longest that a pod may take to download and load the model.
startupTimeoutSeconds: 3600
# The time that running requests get to finish when a pod is stopped.
drainTimeoutSeconds: 120
# When the model changes, the longest that an old pod serves on while the new model's other pods start.
handoverTimeoutSeconds: 1800
# "::" in an IPv6 cluster.
listenAddress: 0.0.0.0

# Each secret is either given here, or the name of an existing Secret.
hub:
  token: ""
  # With the key `token`.
  existingSecret: ""
apiKeys:
  keys: []
  # With the key `keys`, one on each line. A line may go on with its tenant's name and limits.
  existingSecret: ""
  # Lets an Ingress, NodePort or LoadBalancer expose a server that has no keys.
  allowAnonymous: false
tls:
  # With tls.crt and tls.key. Puts the gateway's HTTP and gRPC behind TLS.
  existingSecret: ""
mtls:
  # With tls.crt, tls.key and ca.crt. Puts mutual TLS between the services.
  existingSecret: ""

# /cache, for downloads. By default each LLM and encoder pod has its own, with the whole model, on its
# node's disk. Reserve that with `ephemeral-storage` in their resources.requests.
cache:
  # The gateways mount it too, so with several nodes it must be ReadWriteMany.
  existingClaim: ""
  # Creates a claim that the LLM and encoder pods share, and that an uninstall leaves in place.
  persistent: false
  size: 200Gi
  storageClass: ""
  # ReadWriteOnce serves only pods on one node.
  accessMode: ReadWriteMany

logs:
  level: info
  # text or json.
  format: text
tracing:
  # An OTLP/gRPC collector, as in http://collector.monitoring:4317.
  endpoint: ""

# gateway, encoder and llm each also take these keys, which go into their pods unchanged: env, volumes,
# volumeMounts, nodeSelector, tolerations, affinity, topologySpreadConstraints, priorityClassName,
# podLabels and podAnnotations. `args` are more options for the command (docs/options.md).
gateway:
  replicas: 2
  args: []
  resources:
    requests: {cpu: 1, memory: 1Gi}
    # A gateway stays within its --request-memory-mib, 4096 by default, and 1 GiB more. Up to 8
    # workers each keep a document or video of up to 128 MiB open.
    limits: {memory: 8Gi}
  # Pods that an eviction or an upgrade may take away at once: a number or a percentage.
  maxUnavailable: 1
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 16
    # A percentage of the CPU request. Keep the request at 1 core, all that an event loop can use.
    cpuPercent: 60
    behavior: {}

encoder:
  # Turn it off for a text-only model.
  enabled: true
  # Runs one encoder process in each LLM container, on its GPUs. Of the values below, only `args` is
  # then used. It is added to llm.args, so an option that both services have applies to both.
  colocate: false
  replicas: 1
  args: []
  resources:
    # For heavy use of documents and videos, add 4Gi: their files and the workers that read them.
    requests: {cpu: 4, memory: 8Gi}
  maxUnavailable: 1
  # Whether an upgrade starts a new pod before it stops an old one, which takes spare GPUs. `auto`
  # does so only for a single replica.
  surge: auto
  # This autoscaler and the LLM's need a custom metrics API, such as prometheus-adapter's.
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 8
    # `auto` is 16, or 2 if the model has Qwen in its name: there a whole picture is one tile.
    tilesWaiting: auto
    behavior:
      scaleDown: {stabilizationWindowSeconds: 600}

llm:
  replicas: 1
  # `tp` is a replica's number of GPUs, and `nodes` the number of pods that share them equally.
  tp: 1
  nodes: 1
  args: []
  # Default requests: a core for each rank and two more, and 4Gi for each rank and 8Gi more.
  resources: {}
  # NCCL's ranks exchange data through /dev/shm.
  shmSize: 8Gi
  maxUnavailable: 1
  surge: auto
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 8
    requestsWaiting: 8
    kvCacheUsage: 0.8
    # A new replica takes minutes to load, and loses its prefix cache when it goes.
    behavior:
      scaleUp:
        policies: [{type: Percent, value: 100, periodSeconds: 300}]
      scaleDown: {stabilizationWindowSeconds: 900}

service:
  type: ClusterIP
  port: 23333
  grpcPort: 23334
  # For HTTP, with the type NodePort. 0 lets Kubernetes choose.
  nodePort: 0
  annotations: {}

ingress:
  enabled: false
  className: ""
  host: ""
  # "/" adds the playground, and /metrics.
  paths: [/v1]
  tlsSecret: ""
  # Let the controller pass 128 MiB bodies, wait for long answers, and not buffer streams, as
  # examples/tenants.yaml does.
  annotations: {}

networkPolicy:
  enabled: true
  # NetworkPolicy peers that may call the gateway, and that may read metrics. Empty means anyone.
  clients: []
  monitors: []

monitoring:
  # These two need the Prometheus Operator. `labels` are those that its selectors look for.
  serviceMonitor:
    enabled: false
    interval: 15s
    labels: {}
  rules:
    enabled: false
    labels: {}
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard:
    enabled: false
    labels: {grafana_dashboard: "1"}

# On OpenShift, set the three ids to null.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
