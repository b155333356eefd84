# Prefill on GPUs with much compute for their price, and decode on GPUs with much bandwidth.
model: Qwen/Qwen2.5-7B-Instruct
prefill:
  replicas: 2
  gpu: {type: NVIDIA-L40S, count: 1}
decode:
  replicas: 2
  gpu: {type: NVIDIA-H20, count: 1}
  settings: {kv-store: 32GiB}
  resources:
    requests: {cpu: 4, memory: 48Gi}
modelCache: {size: 100Gi}
