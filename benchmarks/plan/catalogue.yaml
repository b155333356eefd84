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

  # A mixture of experts has expert_parameters in its routed experts, and each token uses active_experts of each layer's experts.
  # A hybrid model has full attention in kv_layers. The other layers keep state_bytes for each sequence: a window or a recurrent state.
  # Latent attention caches latent_size values for a token in a layer.
  # These dimensions are from the models' config.json files, as NVIDIA's aiconfigurator has them, and the parameters are added up
  # from those, without vision and draft layers. qwen3-30b-a3b has those of Qwen3-VL-30B-A3B's text model, with a shorter context.
  # gpt-oss-120b has those of gpt-oss-20b, with the layers and experts of its own configuration class.
  qwen3-30b-a3b: {parameters: 30.5e9, active_parameters: 2.73e9, layers: 48, width: 2048, heads: 32, kv_heads: 4, head_size: 128, context: 32768, experts: 128, active_experts: 8, expert_parameters: 29.0e9, source: Qwen/Qwen3-30B-A3B}
  qwen3-235b-a22b: {parameters: 235.1e9, active_parameters: 20.95e9, weight_bits: 8, layers: 94, width: 4096, heads: 64, kv_heads: 4, head_size: 128, context: 40960, experts: 128, active_experts: 8, expert_parameters: 227.1e9, source: Qwen/Qwen3-235B-A22B-FP8}
  deepseek-v3.1: {parameters: 671e9, active_parameters: 35.7e9, weight_bits: 8, layers: 61, width: 7168, heads: 128, kv_heads: 1, head_size: 160, context: 163840, experts: 256, active_experts: 8, expert_parameters: 653.9e9, latent_size: 576, source: deepseek-ai/DeepSeek-V3.1}
  gpt-oss-20b: {parameters: 20.9e9, active_parameters: 3.03e9, weight_bits: 5.26, layers: 24, width: 2880, heads: 64, kv_heads: 8, head_size: 64, context: 131072, experts: 32, active_experts: 4, expert_parameters: 19.1e9, kv_layers: 12, state_bytes: 3.15e6, source: openai/gpt-oss-20b}
  gpt-oss-120b: {parameters: 116.8e9, active_parameters: 4.55e9, weight_bits: 4.46, layers: 36, width: 2880, heads: 64, kv_heads: 8, head_size: 64, context: 131072, experts: 128, active_experts: 4, expert_parameters: 114.7e9, kv_layers: 18, state_bytes: 4.72e6, source: openai/gpt-oss-120b}
  qwen3-next-80b-a3b: {parameters: 79.7e9, active_parameters: 3.25e9, layers: 48, width: 2048, heads: 16, kv_heads: 2, head_size: 256, context: 262144, experts: 512, active_experts: 10, expert_parameters: 77.3e9, kv_layers: 12, state_bytes: 79.0e6, source: Qwen/Qwen3-Next-80B-A3B-Thinking}
  qwen3.5-122b-a10b: {parameters: 122.1e9, active_parameters: 8.24e9, layers: 48, width: 3072, heads: 32, kv_heads: 2, head_size: 256, context: 262144, experts: 256, active_experts: 8, expert_parameters: 116.0e9, kv_layers: 12, state_bytes: 156e6, source: Qwen/Qwen3.5-122B-A10B}
  nemotron-3-nano-30b-a3b: {parameters: 31.6e9, active_parameters: 2.87e9, layers: 52, width: 2688, heads: 32, kv_heads: 2, head_size: 128, context: 262144, experts: 128, active_experts: 6, expert_parameters: 29.4e9, kv_layers: 6, state_bytes: 49.9e6, source: nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16}
