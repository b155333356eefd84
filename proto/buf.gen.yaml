version: v2
plugins:
  - local: protoc-gen-go
    out: proto
    opt: paths=source_relative
  - local: protoc-gen-go-grpc
    out: proto
    opt: paths=source_relative
  - local: protoc-gen-grpc-gateway
    out: proto
    opt:
      - paths=source_relative
      - grpc_api_configuration=proto/http.yaml
  - local: protoc-gen-openapiv2
    out: proto
    strategy: all
    types:
      - baton.v1.InferenceService
      - baton.v1.OperatorService
    opt:
      - grpc_api_configuration=proto/http.yaml
      - openapi_configuration=proto/openapi.yaml
      - json_names_for_fields=false
      - allow_merge=true
      - merge_file_name=baton
