#!/bin/sh
# Streams an answer over gRPC. The gateway describes its API by reflection.
grpcurl -plaintext -H "authorization: Bearer ${BATON_API_KEY:-none}" \
  -d '{"messages": [{"role": "user", "content": "What is the capital of Japan?"}], "parameters": {"temperature": 0}}' \
  "${BATON_GRPC:-127.0.0.1:9000}" baton.v1.InferenceService/ChatStream
