version: 1
keys:
  - plain
  - key: "0123"
    name: Ann
    tenant: 007
    class: batch
    concurrency: 2
  - {key: one-request, requests-per-minute: 1}
  - {key: few-tokens, tokens_per_minute: 1}
  - {key: operator, operator: true}
