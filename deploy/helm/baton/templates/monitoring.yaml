{{- $monitoring := .Values.monitoring }}
{{- if $monitoring.serviceMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "baton.metadata" (list . "gateway") | nindent 2 }}
    {{- with $monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels: {{- include "baton.selector" (list . "gateway") | nindent 6 }}
  endpoints:
    # A gateway has every worker's series too. Only the operator's key gets exemplars.
    - port: http
      interval: 15s
      authorization:
        credentials: {name: {{ include "baton.secret" . | quote }}, key: operator-key}
      {{- with .Values.gateway.tlsSecret }}
      scheme: https
      tlsConfig:
        serverName: {{ include "baton.name" $ }}-gateway.{{ $.Release.Namespace }}.svc
        ca: {secret: {name: {{ quote . }}, key: ca.crt}}
      {{- end }}
{{- end }}
{{- if $monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "baton.metadata" (list . "alerts") | nindent 2 }}
    {{- with $monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "baton.metadata" (list . "dashboard") | nindent 2 }}
    grafana_dashboard: "1"
data:
  baton.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
