# Llama-3.2-1B in 16 bits on one H100 SXM, as a draft for h100-8b. These are estimates from
# data sheets, never measured, and the agreement is an assumption.
#
# The device is as in h100-8b.
# The model: 2.47 GB of weights, 0.97e9 of them in 16 layers of 32 heads, with 8 KV heads of 64.
version: 1
model: llama-3.2-1b
context: 131072
kv_bytes_per_token: 32768 # K and V × 16 layers × 8 × 64 × 2 bytes
agreement: 0.7
prefill:
  kv_tokens: 425984 # the same as the target model
  slots: 128
  batch: 4096
  call_seconds: &call 0.92e-3 # the weights are read once
  token_seconds: &token 3.3e-6 # 2 × 0.97e9 FLOP
  pair_seconds: &pair 0.265e-9 # 4 × 16 layers × 32 × 64 FLOP
  context_token_seconds: &read 12.2e-9 # a token's KV is read once for each sequence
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
