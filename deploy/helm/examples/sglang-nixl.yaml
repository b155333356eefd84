# Each worker runs an SGLang server. SGLang's decode servers cannot prefill, so keep two prefill workers.
model: Qwen/Qwen2.5-7B-Instruct
engine: sglang
server:
  rdma: {rdma/ib: 1}
prefill:
  replicas: 2
  gpu: {type: NVIDIA-H100-80GB-HBM3, count: 1}
decode:
  gpu: {type: NVIDIA-H200, count: 1}
