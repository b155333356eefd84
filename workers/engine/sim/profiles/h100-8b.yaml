# Llama-3.1-8B in 16 bits on one H100 SXM. These are estimates from data sheets, never measured.
#
# The device: 80 GB; 80% of 3,350 GB/s; 60% of 989 TFLOP/s in matrix products and 50% in
# attention; 80% of the 64 GB/s of PCIe 5.
# The model: 16.1 GB of weights, 7.0e9 of them in 32 layers of 32 heads, with 8 KV heads of 128.
version: 1
model: llama-3.1-8b
context: 131072
kv_bytes_per_token: 131072 # K and V × 32 layers × 8 × 128 × 2 bytes
prefill:
  kv_tokens: 425984 # (90% of 80 GB - the weights) / KV bytes
  slots: 128 # as many as for decode, since an elastic worker may get streams
  batch: 4096
  call_seconds: &call 6.0e-3 # the weights are read once
  token_seconds: &token 23.6e-6 # 2 × 7.0e9 FLOP
  pair_seconds: &pair 1.06e-9 # 4 × 32 layers × 32 × 128 FLOP
  context_token_seconds: &read 48.9e-9 # a token's KV is read once for each sequence
  import_bytes_per_second: &link 51.2e9
  export_bytes_per_second: *link
decode:
  kv_tokens: 425984
  slots: 128
  batch: 2048
  call_seconds: *call
  token_seconds: *token
  pair_seconds: *pair
  context_token_seconds: *read
  import_bytes_per_second: *link
  export_bytes_per_second: *link
