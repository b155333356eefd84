# Every engine call takes no time, so a benchmark on this profile measures only Baton's own overhead.
version: 1
model: instant
context: 131072
kv_bytes_per_token: 64
prefill: &role
  kv_tokens: 1048576
  slots: 128
  batch: 2048
  call_seconds: 0
  token_seconds: 0
  pair_seconds: 0
  context_token_seconds: 0
decode: *role
