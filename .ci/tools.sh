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
