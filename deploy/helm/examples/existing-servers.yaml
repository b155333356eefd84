# Workers for vLLM servers that already run, with your own NATS and Secret. Each URL must be one server, not a balancer.
engine: vllm
modelName: qwen
prefill:
  urls: [http://vllm-prefill-0.vllm:8000]
decode:
  urls: [http://vllm-decode-0.vllm:8000, http://vllm-decode-1.vllm:8000]
nats: {url: nats://nats.messaging:4222}
secrets: {existing: baton}
