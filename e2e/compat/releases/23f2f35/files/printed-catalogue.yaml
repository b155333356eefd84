# Change what you like, and pass the file to `baton plan --catalogue`. Entries that you leave out stay as they are.
version: 1

# price is for one GPU and hour. These are examples: put in your own.
# tflops is the dense 16-bit peak; memory is in GB, and the bandwidths are in GB/s.
# peer_bandwidth is between the GPUs of one worker, and host_bandwidth to host memory, both in one direction.
# compute_share and bandwidth_share, which default to 0.6 and 0.8, are the parts of the peaks that an engine reaches.
# product is the node label nvidia.com/gpu.product.
gpus:
  h100: {price: 3.00, tflops: 989, memory: 80, bandwidth: 3350, peer_bandwidth: 450, host_bandwidth: 64, product: NVIDIA-H100-80GB-HBM3}
  h200: {price: 3.80, tflops: 989, memory: 141, bandwidth: 4800, peer_bandwidth: 450, host_bandwidth: 64, product: NVIDIA-H200}
  b200: {price: 6.00, tflops: 2250, memory: 180, bandwidth: 7700, peer_bandwidth: 900, host_bandwidth: 64, product: NVIDIA-B200}
  a100: {price: 1.80, tflops: 312, memory: 80, bandwidth: 2039, peer_bandwidth: 300, host_bandwidth: 32, product: NVIDIA-A100-SXM4-80GB}
  h20: {price: 1.60, tflops: 148, memory: 96, bandwidth: 4000, peer_bandwidth: 450, host_bandwidth: 64, product: NVIDIA-H20}
  l40s: {price: 1.20, tflops: 362, memory: 48, bandwidth: 864, peer_bandwidth: 32, host_bandwidth: 32, product: NVIDIA-L40S}
  l4: {price: 0.50, tflops: 121, memory: 24, bandwidth: 300, peer_bandwidth: 32, host_bandwidth: 32, product: NVIDIA-L4}
  rtx4090: {price: 0.60, tflops: 165, memory: 24, bandwidth: 1008, peer_bandwidth: 16, host_bandwidth: 32, product: NVIDIA-GeForce-RTX-4090}

# active_parameters are those that each token is multiplied with. weight_bits defaults to 16.
models:
  llama-3.1-8b: {parameters: 8.03e9, active_parameters: 6.98e9, layers: 32, width: 4096, heads: 32, kv_heads: 8, head_size: 128, context: 131072, source: meta-llama/Llama-3.1-8B-Instruct}
  llama-3.1-70b: {parameters: 70.6e9, active_parameters: 68.5e9, layers: 80, width: 8192, heads: 64, kv_heads: 8, head_size: 128, context: 131072, source: meta-llama/Llama-3.1-70B-Instruct}
  qwen2.5-7b: {parameters: 7.62e9, active_parameters: 6.53e9, layers: 28, width: 3584, heads: 28, kv_heads: 4, head_size: 128, context: 32768, source: Qwen/Qwen2.5-7B-Instruct}
  qwen2.5-32b: {parameters: 32.8e9, active_parameters: 31.2e9, layers: 64, width: 5120, heads: 40, kv_heads: 8, head_size: 128, context: 32768, source: Qwen/Qwen2.5-32B-Instruct}
  opt-13b: {parameters: 12.85e9, active_parameters: 12.58e9, layers: 40, width: 5120, heads: 40, kv_heads: 40, head_size: 128, context: 2048, source: facebook/opt-13b}
