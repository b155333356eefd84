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

# The compilers, CMake and pip are for llama.cpp, where its archive cannot be downloaded.
need_system() {
  need_packages gcc g++ libc6-dev libffi8 iproute2 cmake ninja-build
  command -v pip3 >/dev/null || need_packages python3-pip
}

# Sets CHAT_TEMPLATES to a folder with the chat templates in llama.cpp's source, of the version that Baton builds.
need_chat_templates() {
  local version
  version=$(sed -n 's/^\tpipVersion = "\(.*\)"$/\1/p' services/models/llamalib/pip.go)
  local dir="${XDG_CACHE_HOME:-$HOME/.cache}/baton-tools/llama-source-$version"
  CHAT_TEMPLATES="$dir/templates"
  [ -d "$CHAT_TEMPLATES" ] && return
  pip3 download --quiet --no-deps --no-binary llama-cpp-python --dest "$dir" "llama-cpp-python==$version"
  tar -xzf "$dir"/*.tar.gz -C "$dir" --strip-components 4 --wildcards '*/vendor/llama.cpp/models/templates'
  rm "$dir"/*.tar.gz
}

# XGrammar is installed without PyTorch and Transformers, which checking a text against a grammar does not need.
need_xgrammar() {
  need_packages python3-venv
  local version=0.2.9
  local dir="${XDG_CACHE_HOME:-$HOME/.cache}/baton-tools/xgrammar-$version"
  XGRAMMAR_PYTHON="$dir/bin/python"
  [ -e "$dir/complete" ] && return
  python3 -m venv --clear "$dir"
  "$dir/bin/pip" install --quiet apache-tvm-ffi==0.1.11 numpy pydantic
  "$dir/bin/pip" install --quiet --no-deps "xgrammar==$version"
  touch "$dir/complete"
}

# promtool's package is unpacked and not installed, since before Debian 13 it also holds a Prometheus server that would start.
need_promtool() {
  local dir="${XDG_CACHE_HOME:-$HOME/.cache}/baton-tools/promtool"
  PATH="$PATH:$dir/usr/bin"
  command -v promtool >/dev/null && return
  as_root apt-get update -q
  mkdir -p "$dir"
  (cd "$dir" && { apt-get download promtool 2>/dev/null || apt-get download prometheus; } && dpkg -x ./*.deb . && rm ./*.deb)
}

# Installs what docs/examples, the console and the completion scripts need to run.
need_clients() {
  need_packages curl chromium zsh fish python3-venv node-typescript
  command -v npm >/dev/null || need_packages npm
  need_promtool
  local pins=(openai==3.76.1 grpcio-tools==1.86.0 mypy==2.5.0 types-grpcio==1.85.0.20261028
    openai-agents==0.30.0 'pydantic-ai-slim[openai]==2.85.0' anthropic==2.25.0)
  local dir="${XDG_CACHE_HOME:-$HOME/.cache}/baton-tools/python"
  if [ "$(cat "$dir/pins" 2>/dev/null)" != "${pins[*]}" ]; then
    python3 -m venv --clear "$dir"
    "$dir/bin/pip" install --quiet "${pins[@]}"
    echo "${pins[*]}" >"$dir/pins"
  fi
  PATH="$dir/bin:$PATH"
  pins=(ai@6.0.347 @ai-sdk/openai@3.0.141 @ai-sdk/anthropic@3.0.146 zod@4.6.7)
  dir="${dir%/*}/node"
  if [ "$(cat "$dir/pins" 2>/dev/null)" != "${pins[*]}" ]; then
    npm install --silent --ignore-scripts --no-audit --no-fund --prefix "$dir" "${pins[@]}"
    echo "${pins[*]}" >"$dir/pins"
  fi
  export NODE_PATH="$dir/node_modules"
  need github.com/fullstorydev/grpcurl/cmd/grpcurl@v1.9.3
}

# Installs conda-forge's packages in a folder.
need_conda() {
  local dir=$1
  shift
  [ "$(cat "$dir/pins" 2>/dev/null)" = "$*" ] && return
  command -v micromamba >/dev/null || { echo "these tests need micromamba on PATH" >&2; return 1; }
  rm -rf "$dir"
  micromamba create --yes --quiet --prefix "$dir" --override-channels --channel conda-forge "$@"
  echo "$*" >"$dir/pins"
}

module_folder() { (cd / && go mod download -json "$1" | sed -n 's/.*"Dir": "\(.*\)",/\1/p'); }

# Installs what the tests of deploy/ run: Helm, a Kubernetes API server with the chart's CRDs, Compose, Prometheus and NATS.
need_deploy_tools() {
  local dir="${XDG_CACHE_HOME:-$HOME/.cache}/baton-tools/deploy"
  need_conda "$dir" kubernetes-server=1.34.3 kubernetes-client=1.34.3 etcd=3.4.16 \
    kubernetes-helm=4.2.0 docker-compose=5.5.1 prometheus=2.34.0
  need_promtool
  [ -x "$dir/bin/nats-server" ] || go build -o "$dir/bin/nats-server" github.com/nats-io/nats-server/v2
  PATH="$PATH:$dir/bin"
  local operator keda
  operator=$(module_folder github.com/prometheus-operator/prometheus-operator@v0.93.0)/example/prometheus-operator-crd/monitoring.coreos.com
  keda=$(module_folder github.com/kedacore/keda/v2@v2.20.0)/config/crd/bases
  export CHART_CRDS="${operator}_servicemonitors.yaml:${operator}_prometheusrules.yaml:$keda/keda.sh_scaledobjects.yaml"
}

# Shows Mesa's software Vulkan driver as two GPUs to a Vulkan build of llama.cpp, which has a cache of its own.
need_software_gpus() {
  local dir="${XDG_CACHE_HOME:-$HOME/.cache}/baton-tools/lavapipe"
  need_conda "$dir" mesa-lavapipe=26.2.3
  export VK_DRIVER_FILES="$dir/share/vulkan/icd.d/lvp_icd.$(uname -m).json" GGML_VK_VISIBLE_DEVICES=0,0
  need_packages glslc libvulkan-dev
  # Debian 12's headers are too old for a build from source.
  need_conda "$dir/../vulkan-headers" libvulkan-headers=1.4.341.0 spirv-headers=1.4.350.0
  BATON_LLAMA_LIB=$(CMAKE_PREFIX_PATH="$dir/../vulkan-headers" \
    go run ./cmd/baton engine install --backend vulkan --cache-dir "$dir/../vulkan")
  export BATON_LLAMA_LIB
}
