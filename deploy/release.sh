#!/usr/bin/env bash
# Makes an archive for each platform, and their checksums: deploy/release.sh VERSION [FOLDER]
# PLATFORMS narrows the list, as in PLATFORMS=linux/amd64.
set -euo pipefail
version=${1:-}
[[ $version =~ ^v?[0-9]+\.[0-9]+\.[0-9]+(-[0-9A-Za-z.-]+)?$ ]] ||
  { echo "usage: $0 VERSION [FOLDER], with a version such as 1.2.3" >&2; exit 2; }
version=${version#v}
root=$(cd "$(dirname "$0")/.." && pwd)
mkdir -p "${2:-$root/dist}"
out=$(cd "${2:-$root/dist}" && pwd)
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
cd "$root"

# Prints the C compiler for a platform, if there is one. Only the NVML binding needs a C compiler.
compiler() {
  case $1 in
    darwin/*) ;;
    "$(go env GOHOSTOS)/$(go env GOHOSTARCH)") command -v "$(go env CC)" || true ;;
    linux/amd64) command -v x86_64-linux-gnu-gcc || true ;;
    linux/arm64) command -v aarch64-linux-gnu-gcc || true ;;
  esac
}

archives=()
for platform in ${PLATFORMS:-linux/amd64 linux/arm64 darwin/arm64}; do
  name=baton-$version-${platform/\//-} cc=$(compiler "$platform") cgo=1
  if [ -z "$cc" ]; then
    cgo=0
    [[ $platform != linux/* ]] ||
      echo "warning: $name has no NVML, since there is no C compiler for it; install gcc-aarch64-linux-gnu or gcc-x86-64-linux-gnu" >&2
  fi
  mkdir "$stage/$name"
  CGO_ENABLED=$cgo CC=$cc GOOS=${platform%/*} GOARCH=${platform#*/} \
    go build -trimpath -ldflags "-s -w -X main.version=$version" -o "$stage/$name/baton" ./cmd/baton
  cp -R LICENSE README.md docs deploy "$stage/$name"
  sed -E "s/^(version|appVersion):.*/\1: $version/" deploy/helm/baton/Chart.yaml >"$stage/$name/deploy/helm/baton/Chart.yaml"
  tar -C "$stage" -czf "$out/$name.tar.gz" "$name"
  archives+=("$name.tar.gz")
done

cd "$out"
if command -v sha256sum >/dev/null; then sha256sum "${archives[@]}"; else shasum -a 256 "${archives[@]}"; fi | tee SHA256SUMS
