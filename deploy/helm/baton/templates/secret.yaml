{{- if not .Values.secrets.existing }}
{{- if .Values.nats.urlFromSecret }}{{ fail "nats.urlFromSecret needs secrets.existing" }}{{ end }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "baton.secret" .)).data | default dict }}
apiVersion: v1
kind: Secret
metadata: {{- include "baton.metadata" (list . "secrets") | nindent 2 }}
data:
  {{- range list "cluster-secret" "api-key" "operator-key" }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 40 | b64enc) | quote }}
  {{- end }}
{{- end }}
