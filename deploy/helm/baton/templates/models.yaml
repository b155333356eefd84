{{- with .Values.modelCache }}
{{- if and .size (not .existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {{- include "baton.metadata" (list $ "models") | nindent 2 }}
spec:
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: {{ quote .size }}}}
  {{- with .storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}
