{{- if include "baton.ownNATS" . }}
{{- $part := list . "nats" }}
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "baton.metadata" $part | nindent 2 }}
spec:
  replicas: 3
  serviceName: {{ include "baton.name" . }}-nats
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "baton.selector" $part | nindent 6 }}
  template:
    metadata:
      labels: {{- include "baton.selector" $part | nindent 8 }}
    spec:
      {{- include "baton.pod" . | nindent 6 }}
      {{- include "baton.spread" $part | nindent 6 }}
      containers:
        - name: nats
          image: {{ quote .Values.nats.image }}
          # NATS stores nothing, and the cluster secret seals every message.
          command: [nats-server]
          args:
            - --name=$(POD_NAME)
            - --http_port=8222
            - --cluster_name=baton
            - --cluster=nats://0.0.0.0:6222
            - --no_advertise
            - --routes={{ include "baton.natsURLs" (list . 6222) }}
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
          ports:
            - {name: client, containerPort: 4222}
            - {name: cluster, containerPort: 6222}
            - {name: monitor, containerPort: 8222}
          livenessProbe: {httpGet: {path: /healthz, port: monitor}, timeoutSeconds: 5}
          readinessProbe: {httpGet: {path: /healthz, port: monitor}, periodSeconds: 2}
          resources: {{ toJson .Values.nats.resources }}
          {{- include "baton.confined" . | nindent 10 }}
---
apiVersion: v1
kind: Service
metadata: {{- include "baton.metadata" $part | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "baton.selector" $part | nindent 4 }}
  ports:
    - {name: client, port: 4222}
    - {name: cluster, port: 6222}
---
{{ include "baton.budget" $part }}
{{- end }}
