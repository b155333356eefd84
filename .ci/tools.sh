# Sourced by the project's scripts. Builds each pinned tool once, outside go.mod,
# and puts it on PATH.
need() {
  local dir="${XDG_CACHE_HOME:-$HOME/.cache}/baton-tools/${1##*/}"
  local name="${1##*/}"
  [ -x "$dir/${name%@*}" ] || GOBIN="$dir" go install "$1"
  PATH="$dir:$PATH"
}

need_proto_tools() {
  need github.com/bufbuild/buf/cmd/buf@v1.75.0
  need google.golang.org/protobuf/cmd/protoc-gen-go@v1.36.12
  need google.golang.org/grpc/cmd/protoc-gen-go-grpc@v1.6.2
  need github.com/grpc-ecosystem/grpc-gateway/v2/protoc-gen-grpc-gateway@v2.34.0
  need github.com/grpc-ecosystem/grpc-gateway/v2/protoc-gen-openapiv2@v2.34.0
}

need_linter() {
  need github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v2.15.0
}

as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi; }

# Installs Debian packages. Elsewhere, install the same yourself.
need_packages() {
  if command -v apt-get >/dev/null && ! dpkg -s "$@" >/dev/null 2>&1; then
    as_root apt-get update -q
    as_root apt-get install -qy --no-install-recommends "$@"
  fi
}

need_system() { need_packages gcc libc6-dev libffi8 iproute2; }

# Unpacked and not installed, since before Debian 13 it comes with a server that would start.
need_promtool() {
  local dir="${XDG_CACHE_HOME:-$HOME/.cache}/baton-tools/promtool"
  PATH="$PATH:$dir/usr/bin"
  command -v promtool >/dev/null && return
  as_root apt-get update -q
  mkdir -p "$dir"
  (cd "$dir" && { apt-get download promtool 2>/dev/null || apt-get download prometheus; } && dpkg -x ./*.deb . && rm ./*.deb)
}

# What docs/examples, the console and the completion scripts run on.
need_clients() {
  need_packages curl chromium zsh fish python3-venv node-typescript
  need_promtool
  local pins=(openai==3.76.1 grpcio-tools==1.86.0 mypy==2.5.0 types-grpcio==1.85.0.20261028)
  local dir="${XDG_CACHE_HOME:-$HOME/.cache}/baton-tools/python"
  if [ "$(cat "$dir/pins" 2>/dev/null)" != "${pins[*]}" ]; then
    python3 -m venv --clear "$dir"
    "$dir/bin/pip" install --quiet "${pins[@]}"
    echo "${pins[*]}" >"$dir/pins"
  fi
  PATH="$dir/bin:$PATH"
  need github.com/fullstorydev/grpcurl/cmd/grpcurl@v1.9.3
}

# Shows Mesa's software Vulkan driver to llama.cpp as two GPUs.
need_software_gpus() {
  local dir="${XDG_CACHE_HOME:-$HOME/.cache}/baton-tools/lavapipe-26.2.3"
  local driver="$dir/share/vulkan/icd.d/lvp_icd.$(uname -m).json"
  if [ ! -f "$driver" ]; then
    command -v micromamba >/dev/null || { echo "the GPU tests need micromamba on PATH" >&2; return 1; }
    micromamba create --yes --quiet --prefix "$dir" --override-channels --channel conda-forge "mesa-lavapipe=${dir##*-}"
  fi
  export VK_DRIVER_FILES="$driver" GGML_VK_VISIBLE_DEVICES=0,0
}
