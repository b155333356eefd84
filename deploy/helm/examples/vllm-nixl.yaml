# Each worker runs a vLLM server. NIXL moves the KV over RDMA, and KEDA sizes both pools.
model: Qwen/Qwen2.5-32B-Instruct
engine: vllm
server:
  args: [--max-model-len=32768]
  rdma: {rdma/ib: 1}
  env:
    - {name: UCX_TLS, value: "rc,cuda_copy,cuda_ipc,tcp"}
prefill:
  gpu: {type: NVIDIA-H100-80GB-HBM3, count: 2}
  autoscaling: {enabled: true, min: 1, max: 8}
decode:
  gpu: {type: NVIDIA-H200, count: 2}
  autoscaling: {enabled: true, min: 2, max: 8}
modelCache: {size: 200Gi}
monitoring:
  serviceMonitor: true
  alerts: true
  dashboard: true
  prometheusURL: http://prometheus-operated.monitoring:9090
