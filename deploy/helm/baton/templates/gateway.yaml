{{- $part := list . "gateway" -}}
{{- $gateway := .Values.gateway -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "baton.metadata" $part | nindent 2 }}
spec:
  replicas: {{ int $gateway.replicas }}
  selector:
    matchLabels: {{- include "baton.selector" $part | nindent 6 }}
  template:
    metadata:
      labels: {{- include "baton.selector" $part | nindent 8 }}
      annotations: {{ toJson $gateway.podAnnotations }}
    spec:
      {{- include "baton.pod" . | nindent 6 }}
      {{- include "baton.spread" $part | nindent 6 }}
      nodeSelector: {{ toJson $gateway.nodeSelector }}
      tolerations: {{ toJson $gateway.tolerations }}
      affinity: {{ toJson $gateway.affinity }}
      containers:
        - name: gateway
          image: {{ include "baton.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [baton]
          args:
            - gateway
            - --http=:8000
            - --grpc=:9000
            - --split={{ $gateway.split }}
            {{- if eq $gateway.roles "fixed" }}
            - --roles=fixed
            {{- end }}
            - --interactive-ttft={{ $gateway.ttft }}
            - --interactive-itl={{ $gateway.itl }}
            {{- if $gateway.keysSecret }}
            - --api-key-file=/run/baton/keys/keys.yaml
            {{- end }}
            {{- if $gateway.tlsSecret }}
            - --tls-cert=/run/baton/tls/tls.crt
            - --tls-key=/run/baton/tls/tls.key
            {{- end }}
            {{- include "baton.settings" $gateway.settings | nindent 12 }}
          env:
            {{- include "baton.env" . | nindent 12 }}
            {{- include "baton.fromSecret" (list . "BATON_API_KEY" "api-key" false) | nindent 12 }}
            {{- include "baton.fromSecret" (list . "BATON_OPERATOR_KEY" "operator-key" false) | nindent 12 }}
            {{- with $gateway.env }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 9000}
          {{- include "baton.probes" (list "http" (empty $gateway.tlsSecret | ternary "HTTP" "HTTPS")) | nindent 10 }}
          # A gateway refuses new requests as it drains, so the Service must stop sending them first.
          lifecycle: {preStop: {sleep: {seconds: 5}}}
          resources: {{ toJson $gateway.resources }}
          {{- include "baton.confined" . | nindent 10 }}
          volumeMounts:
            - {name: cache, mountPath: /var/cache/baton}
            {{- if $gateway.keysSecret }}
            - {name: keys, mountPath: /run/baton/keys, readOnly: true}
            {{- end }}
            {{- if $gateway.tlsSecret }}
            - {name: tls, mountPath: /run/baton/tls, readOnly: true}
            {{- end }}
      volumes:
        - {name: cache, emptyDir: {}}
        {{- with $gateway.keysSecret }}
        - {name: keys, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- with $gateway.tlsSecret }}
        - {name: tls, secret: {secretName: {{ quote . }}}}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "baton.metadata" $part | nindent 2 }}
  annotations: {{ toJson $gateway.service.annotations }}
spec:
  type: {{ $gateway.service.type }}
  selector: {{- include "baton.selector" $part | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 9000, targetPort: grpc{{ if not $gateway.tlsSecret }}, appProtocol: kubernetes.io/h2c{{ end }}}
---
{{ include "baton.budget" $part }}
