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

# Debian's names. Elsewhere, install a C compiler and libffi yourself.
need_system() {
  if command -v apt-get >/dev/null && ! dpkg -s gcc libc6-dev libffi8 >/dev/null 2>&1; then
    local root=()
    [ "$(id -u)" = 0 ] || root=(sudo)
    "${root[@]}" apt-get update -q
    "${root[@]}" apt-get install -qy gcc libc6-dev libffi8
  fi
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
