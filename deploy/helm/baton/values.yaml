image:
  # Build the image from deploy/Dockerfile.
  repository: baton
  # By default the chart's appVersion. A pool that runs llama.cpp on GPUs adds -cuda.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

model: HuggingFaceTB/SmolLM2-135M-Instruct
# The name that clients ask for. By default the repository's, folder's or file's.
modelName: ""
# llamacpp, vllm, sglang or sim, unless a pool names its own.
engine: llamacpp
# auto, f16 or, on llamacpp and sim, q8_0.
kvType: auto
# How long a pod that is stopped may finish or move its streams.
drainSeconds: 20

gateway:
  replicas: 2
  split: auto
  # elastic lends a worker to the other role where that pays; fixed keeps each to its role.
  roles: elastic
  # The interactive class's objectives.
  ttft: 1s
  itl: 100ms
  # More flags of `baton gateway`, by name.
  settings: {}
  # keysSecret names a Secret whose keys.yaml has more API keys, and tlsSecret a Secret of the type kubernetes.io/tls.
  keysSecret: ""
  tlsSecret: ""
  service: {type: ClusterIP, annotations: {}}
  env: []
  resources:
    requests: {cpu: 500m, memory: 256Mi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}

prefill: &pool
  # 0 prefill workers is colocated serving.
  replicas: 1
  engine: ""
  # type is the node label nvidia.com/gpu.product, and count the GPUs of each worker.
  gpu: {type: "", count: 0, resource: nvidia.com/gpu}
  # Prompt tokens between two steps: auto, off or a number.
  chunk: auto
  # More flags of `baton worker`, by name.
  settings: {}
  # More arguments for this pool's vLLM or SGLang.
  serverArgs: []
  # Servers that already run. Each gets one worker, in place of replicas and gpu.
  urls: []
  # Needs KEDA and monitoring.prometheusURL.
  autoscaling: {enabled: false, min: 1, max: 8}
  # With no GPU to spare, take maxSurge 0 and maxUnavailable 1.
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  env: []
  resources: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}

decode: *pool

# For vllm and sglang, which run in each worker's container.
server:
  images:
    vllm: vllm/vllm-openai:v0.35.0
    sglang: lmsysorg/sglang:v1.0.1
  # More arguments and variables for both pools.
  args: []
  env: []
  # Requests in a server at once.
  slots: 256
  sharedMemory: 16Gi
  # The resources of an RDMA device plugin, such as {rdma/ib: 1}.
  rdma: {}

nats:
  # Your own NATS servers, with commas, in place of three that the chart runs. With a password, put nats-url in the Secret instead.
  url: ""
  urlFromSecret: false
  image: nats:2.12-alpine
  resources:
    requests: {cpu: 100m, memory: 64Mi}

secrets:
  # Your own Secret, with cluster-secret, api-key and operator-key, and optionally hf-token, engine-key and nats-url.
  # Without your own Secret the chart generates the first three, and keeps them on upgrades.
  existing: ""

# Where models are kept. With none of these, each pod downloads its own.
modelCache:
  existingClaim: ""
  hostPath: ""
  # Makes a ReadWriteMany claim.
  size: ""
  storageClass: ""

networkPolicy:
  enabled: true
  # Peers that may call the gateways, your Prometheus among them. Empty is anyone.
  clients: []

monitoring:
  # serviceMonitor and alerts need the Prometheus Operator, and labels that it selects.
  serviceMonitor: false
  alerts: false
  labels: {}
  # A ConfigMap for Grafana's sidecar.
  dashboard: false
  prometheusURL: ""
  otlpEndpoint: ""
