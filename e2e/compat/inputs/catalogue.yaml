version: 1
gpus:
  own:
    price: 2.5
    tflops: 500
    memory: 64
    bandwidth: 2000
    peer_bandwidth: 100
    host_bandwidth: 32
    compute_share: 0.5
    bandwidth_share: 0.7
    product: Own-GPU
models:
  own:
    parameters: 3e9
    active_parameters: 2e9
    weight_bits: 8
    layers: 24
    width: 2048
    heads: 16
    kv_heads: 4
    head_size: 128
    context: 8192
    source: owner/name
