{{/* The objects' common name, cut short enough to leave room for the longest suffix. */}}
{{- define "baton.name" -}}
{{- (contains "baton" .Release.Name | ternary .Release.Name (printf "%s-baton" .Release.Name)) | trunc 40 | trimSuffix "-" -}}
{{- end -}}

{{/* The next two templates take the root context and a component. */}}
{{- define "baton.selector" -}}
app.kubernetes.io/name: baton
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{- define "baton.metadata" -}}
{{- $ := first . -}}
name: {{ include "baton.name" $ }}-{{ last . }}
namespace: {{ $.Release.Namespace | quote }}
labels:
  {{- include "baton.selector" . | nindent 2 }}
  app.kubernetes.io/managed-by: {{ $.Release.Service }}
{{- end -}}

{{- define "baton.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end -}}

{{- define "baton.model" -}}
{{- $name := regexReplaceAll "(:[^/]*|\\.gguf)$" .Values.model "" -}}
{{ .Values.modelName | default (hasPrefix "/" $name | ternary (base $name) $name) }}
{{- end -}}

{{- define "baton.secret" -}}
{{ .Values.secrets.existing | default (printf "%s-secrets" (include "baton.name" .)) }}
{{- end -}}

{{/* A value as an argument. Helm reads every number as a float, and would write a large one with an exponent. */}}
{{- define "baton.text" -}}
{{- if and (kindIs "float64" .) (eq (float64 (int64 .)) .) }}{{ int64 . }}{{ else }}{{ . }}{{ end -}}
{{- end -}}

{{- define "baton.settings" -}}
{{- range $flag, $values := . }}
{{- range kindIs "slice" $values | ternary $values (list $values) }}
- {{ printf "--%s=%s" $flag (include "baton.text" .) | quote }}
{{- end }}
{{- end }}
{{- end -}}

{{- define "baton.ownNATS" -}}
{{ if not (or .Values.nats.url .Values.nats.urlFromSecret) }}yes{{ end }}
{{- end -}}

{{/* The URLs of the three NATS servers. Takes the root context and a port. */}}
{{- define "baton.natsURLs" -}}
{{- $name := printf "%s-nats" (include "baton.name" (first .)) -}}
{{- $port := last . -}}
{{- range $i := until 3 }}{{ if $i }},{{ end }}nats://{{ $name }}-{{ $i }}.{{ $name }}:{{ $port }}{{ end -}}
{{- end -}}

{{/* A variable from the Secret. Takes the root context, the variable's name, the key, and whether the key may be missing. */}}
{{- define "baton.fromSecret" -}}
- name: {{ index . 1 }}
  valueFrom:
    secretKeyRef: {name: {{ include "baton.secret" (first .) | quote }}, key: {{ index . 2 }}, optional: {{ last . }}}
{{- end -}}

{{- define "baton.env" -}}
{{ include "baton.fromSecret" (list . "BATON_CLUSTER_SECRET" "cluster-secret" false) }}
{{- if .Values.nats.urlFromSecret }}
{{ include "baton.fromSecret" (list . "BATON_NATS" "nats-url" false) }}
{{- else }}
- {name: BATON_NATS, value: {{ .Values.nats.url | default (include "baton.natsURLs" (list . 4222)) | quote }}}
{{- end }}
- {name: BATON_LOG_FORMAT, value: json}
- {name: BATON_CACHE_DIR, value: /var/cache/baton}
- {name: BATON_DRAIN_TIMEOUT, value: {{ int .Values.drainSeconds }}s}
{{- with .Values.monitoring.otlpEndpoint }}
- {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: {{ quote . }}}
{{- end }}
{{- end -}}

{{- define "baton.pod" -}}
automountServiceAccountToken: false
# A Service's variables would be read as Baton's or vLLM's settings.
enableServiceLinks: false
terminationGracePeriodSeconds: {{ add (int .Values.drainSeconds) 20 }}
securityContext: {fsGroup: 65532, fsGroupChangePolicy: OnRootMismatch, seccompProfile: {type: RuntimeDefault}}
{{- with .Values.image.pullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- end -}}

{{- define "baton.confined" -}}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
{{- end -}}

{{/* Takes a port's name and a scheme. */}}
{{- define "baton.probes" -}}
{{- $get := printf "port: %s, scheme: %s" (first .) (last .) -}}
startupProbe: {httpGet: {path: /healthz, {{ $get }}}, periodSeconds: 2, failureThreshold: 150}
livenessProbe: {httpGet: {path: /healthz, {{ $get }}}, timeoutSeconds: 5, failureThreshold: 6}
readinessProbe: {httpGet: {path: /readyz, {{ $get }}}, periodSeconds: 2, timeoutSeconds: 5}
{{- end -}}

{{- define "baton.spread" -}}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "baton.selector" . | nindent 8 }}
{{- end -}}

{{- define "baton.budget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "baton.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "baton.selector" . | nindent 6 }}
{{- end -}}

{{- define "baton.splits" -}}
{{ if or .Values.prefill.replicas .Values.prefill.urls .Values.prefill.autoscaling.enabled }}yes{{ end }}
{{- end -}}
