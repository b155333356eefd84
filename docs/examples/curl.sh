#!/bin/sh
# Asks over OpenAI's API and over REST.
set -eu
ask() {
  curl -sS --fail-with-body "http://${BATON_HTTP:-127.0.0.1:8000}$1" -H "Authorization: Bearer ${BATON_API_KEY:-none}" -d "$2"
  echo
}
messages='"messages": [{"role": "user", "content": "What is the capital of Japan?"}]'

ask /v1/chat/completions "{$messages, \"temperature\": 0}"
ask /baton/v1/chat "{$messages, \"parameters\": {\"temperature\": 0}}"
