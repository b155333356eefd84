#!/usr/bin/env bash
# Builds a release, runs it, and records what it offers in releases/COMMIT. See compat.go.
# Usage: e2e/compat/record.sh COMMIT
set -euo pipefail
cd "$(dirname "$0")/../.."
source .ci/tools.sh
need_proto_tools

commit=$(git rev-parse --short=7 "${1:?give the commit of the release}^{commit}")
record=$PWD/e2e/compat/releases/$commit
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
tree=$work/tree
rm -rf "$record"
mkdir -p "$record" "$tree"
git archive "$commit" | tar -x -C "$tree"
(cd "$tree" && go build -o "$work/baton" ./cmd/baton)

(cd "$tree" && buf build --exclude-source-info --output "$record/proto.json")

# The flags are read from the release's own flag model, so this test is compiled into the release.
mkdir -p "$tree/e2e/compat"
cp e2e/compat/compat.go "$tree/e2e/compat/"
cp cmd/baton/compat_test.go "$tree/cmd/baton/"
(cd "$tree" && go test ./cmd/baton -count 1 -run '^TestCompat' -record "$record")

# A server cannot list its routes, so their patterns are taken from the source. The test adds how the release answers each.
{
  grep -rhoP --include '*.go' --exclude '*_test.go' 'Handle(Func)?\("\K(GET|POST) /[^"]*' "$tree/gateway" "$tree/services/telemetry"
  sed -nE 's/^ *(get|post): (.*)/\U\1\E \2/p' "$tree/proto/http.yaml"
} >"$record/routes.tsv"

# The release needs its own llama.cpp. Installing that also gives its index of installations.
library=$("$work/baton" engine install --cache-dir "$work/cache")
mkdir "$record/cache"
(cd "$work/cache" && cp --parents engines/*/installed.json "$record/cache")

BATON_LLAMA_LIB=$library go test ./e2e -count 1 -run '^TestCompat' -record "$record" -binary "$work/baton"
