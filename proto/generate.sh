#!/usr/bin/env bash
# Regenerates the Go code and the OpenAPI file. Arguments go to `buf generate`.
set -euo pipefail
cd "$(dirname "$0")/.."
source .ci/tools.sh
need_proto_tools
buf generate --template proto/buf.gen.yaml "$@"
