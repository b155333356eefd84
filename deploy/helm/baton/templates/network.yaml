{{- if .Values.networkPolicy.enabled }}
{{- $release := dict "app.kubernetes.io/name" "baton" "app.kubernetes.io/instance" .Release.Name }}
{{- $members := dict "matchLabels" $release }}
{{- $isWorker := dict "key" "app.kubernetes.io/component" "operator" "In" "values" (list "prefill" "decode") }}
{{- $workers := dict "matchLabels" $release "matchExpressions" (list $isWorker) }}
{{- $engines := list (.Values.prefill.engine | default .Values.engine) (.Values.decode.engine | default .Values.engine) }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "baton.metadata" (list . "gateway") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "baton.selector" (list . "gateway") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from: {{ toJson .Values.networkPolicy.clients }}
      ports: [{port: 8000}, {port: 9000}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "baton.metadata" (list . "workers") | nindent 2 }}
spec:
  podSelector: {{ toJson $workers }}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {{ toJson $members }}}]
      ports: [{port: 7000}]
    {{- if or (has "vllm" $engines) (has "sglang" $engines) }}
    - from: [{podSelector: {{ toJson $workers }}}]
      ports:
        {{- if has "vllm" $engines }}
        # NIXL's side channel, one for each data-parallel rank.
        - {port: 5600, endPort: 5663}
        {{- end }}
        {{- if has "sglang" $engines }}
        - {port: 8998}
        {{- end }}
        # The transfer libraries choose their own ports.
        - {port: 10000, endPort: 65535}
    {{- end }}
{{- if include "baton.ownNATS" . }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "baton.metadata" (list . "nats") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "baton.selector" (list . "nats") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {{ toJson $members }}}]
      ports: [{port: 4222}]
    - from:
        - podSelector:
            matchLabels: {{- include "baton.selector" (list . "nats") | nindent 14 }}
      ports: [{port: 6222}]
{{- end }}
{{- end }}
