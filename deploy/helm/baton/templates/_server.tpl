{{/* The command of the server in a worker's container. These templates take a dict of root, role, pool and engine. */}}
{{- define "baton.serverCommand" -}}
{{- $values := .root.Values -}}
{{- $chunk := include "baton.text" .pool.chunk -}}
{{- $gpus := max 1 (int .pool.gpu.count) -}}
{{- if eq .engine "vllm" -}}
- vllm
- serve
- {{ quote $values.model }}
- --host=127.0.0.1
- --tensor-parallel-size={{ $gpus }}
- --max-num-seqs={{ int $values.server.slots }}
- --enable-prompt-tokens-details
{{- if eq $chunk "off" "false" }}
- --no-enable-chunked-prefill
{{- else if ne $chunk "auto" }}
{{- if lt (atoi $chunk) (int $values.server.slots) }}{{ fail "vLLM takes no chunk below server.slots" }}{{ end }}
- --max-num-batched-tokens={{ $chunk }}
{{- end }}
{{- if include "baton.splits" .root }}
{{- $role := eq .role "prefill" | ternary "kv_producer" "kv_consumer" }}
{{- $device := gt (int .pool.gpu.count) 0 | ternary "cuda" "cpu" }}
{{- $transfer := dict "kv_connector" "NixlConnector" "kv_role" $role "kv_buffer_device" $device "kv_load_failure_policy" "fail" }}
- {{ $transfer | toJson | printf "--kv-transfer-config=%s" | quote }}
{{- end }}
{{- else -}}
- python3
- -m
- sglang.launch_server
- {{ printf "--model-path=%s" $values.model | quote }}
{{- /* SGLang's bootstrap server listens on the same host. */}}
- --host=$(POD_IP)
- --tp-size={{ $gpus }}
- --max-running-requests={{ int $values.server.slots }}
- --enable-metrics
- --incremental-streaming-output
{{- if ne $chunk "auto" }}
- --chunked-prefill-size={{ eq $chunk "off" "false" | ternary "-1" $chunk }}
{{- end }}
{{- if include "baton.splits" .root }}
- --disaggregation-mode={{ .role }}
- --disaggregation-transfer-backend=nixl
- --disaggregation-bootstrap-port=8998
{{- end }}
{{- end }}
- --port=8100
- {{ printf "--served-model-name=%s" (include "baton.model" .root) | quote }}
{{- range concat $values.server.args .pool.serverArgs }}
- {{ include "baton.text" . | quote }}
{{- end }}
{{- end -}}

{{- define "baton.serverEnv" -}}
{{- if eq .engine "vllm" -}}
- {name: VLLM_NIXL_SIDE_CHANNEL_HOST, value: $(POD_IP)}
- {name: VLLM_NIXL_SIDE_CHANNEL_PORT, value: "5600"}
{{- else -}}
- {name: SGLANG_HOST_IP, value: $(POD_IP)}
{{- end }}
{{- with .root.Values.server.env }}
{{ toYaml . }}
{{- end }}
{{- end -}}
