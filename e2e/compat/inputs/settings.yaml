version: 1
engine: sim
sim_profile: sim.yaml
sim-token-bytes: 16
Model-Name: "named"
alias: [other=named]
http: 127.0.0.1:0
grpc: 127.0.0.1:0
api-key-file: keys.yaml
prefill: 1
decode: 2
decode-slots: 3
decode-kv-type: q8_0
kv-store: 1.5MiB
split: always
realtime-ttft: 45s
cors-origin:
  - https://app.example
chunk:
role: prefill # for another command
