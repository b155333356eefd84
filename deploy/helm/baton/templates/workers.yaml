{{- range $role := include "baton.splits" . | empty | ternary (list "decode") (list "prefill" "decode") }}
{{- $pool := index $.Values $role }}
{{- $engine := $pool.engine | default $.Values.engine }}
{{- $external := has $engine (list "vllm" "sglang") }}
{{- if and $pool.urls (not $external) }}{{ fail (printf "%s.urls needs the engine vllm or sglang" $role) }}{{ end }}
{{- if and $pool.urls $pool.autoscaling.enabled }}{{ fail (printf "%s.urls cannot be autoscaled" $role) }}{{ end }}
{{- if and $external (eq $.Values.kvType "q8_0") }}{{ fail "kvType q8_0 is llama.cpp's; put --kv-cache-dtype in server.args" }}{{ end }}
{{- $hosts := and $external (not $pool.urls) }}
{{- $gpus := empty $pool.urls | ternary (int $pool.gpu.count) 0 }}
{{- $server := dict "root" $ "role" $role "pool" $pool "engine" $engine }}
{{- $part := list $ $role }}
{{- $resources := deepCopy $pool.resources }}
{{- if $gpus }}{{ $_ := merge $resources (dict "limits" (dict $pool.gpu.resource $gpus)) }}{{ end }}
{{- if and $hosts $.Values.server.rdma }}{{ $_ := merge $resources (dict "limits" (deepCopy $.Values.server.rdma)) }}{{ end }}
{{- $nodes := deepCopy $pool.nodeSelector }}
{{- $tolerations := $pool.tolerations }}
{{- if $gpus }}{{ $tolerations = append $tolerations (dict "key" $pool.gpu.resource "operator" "Exists" "effect" "NoSchedule") }}{{ end }}
{{- if and $gpus $pool.gpu.type }}{{ $_ := set $nodes "nvidia.com/gpu.product" $pool.gpu.type }}{{ end }}
{{- range $url := $pool.urls | default (list "") }}
{{- $member := empty $url | ternary $role (printf "%s-%s" $role (sha256sum $url | trunc 6)) }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "baton.metadata" (list $ $member) | nindent 2 }}
spec:
  {{- if not $pool.autoscaling.enabled }}
  replicas: {{ empty $url | ternary (int $pool.replicas) 1 }}
  {{- end }}
  strategy: {rollingUpdate: {{ toJson $pool.rollingUpdate }}}
  # A large model can take this long to download and load.
  progressDeadlineSeconds: 3600
  selector:
    matchLabels:
      {{- include "baton.selector" $part | nindent 6 }}
      baton/member: {{ $member }}
  template:
    metadata:
      labels:
        {{- include "baton.selector" $part | nindent 8 }}
        baton/member: {{ $member }}
      annotations: {{ toJson $pool.podAnnotations }}
    spec:
      {{- include "baton.pod" $ | nindent 6 }}
      nodeSelector: {{ toJson $nodes }}
      tolerations: {{ toJson $tolerations }}
      affinity: {{ toJson $pool.affinity }}
      {{- if $hosts }}
      # Baton runs in the server's container, so that NVML shows it just this pod's GPUs.
      initContainers:
        - name: baton
          image: {{ include "baton.image" $ | quote }}
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          command: [cp, /usr/local/bin/baton, /run/baton/bin/baton]
          {{- include "baton.confined" $ | nindent 10 }}
          volumeMounts: [{name: bin, mountPath: /run/baton/bin}]
      {{- end }}
      containers:
        - name: worker
          {{- if $hosts }}
          image: {{ index $.Values.server.images $engine | quote }}
          command: [/run/baton/bin/baton]
          # RDMA pins memory.
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]{{ if $.Values.server.rdma }}, add: [IPC_LOCK]{{ end }}}
          {{- else }}
          image: {{ printf "%s%s" (include "baton.image" $) (and (gt $gpus 0) (eq $engine "llamacpp") | ternary "-cuda" "") | quote }}
          command: [baton]
          {{- include "baton.confined" $ | nindent 10 }}
          {{- end }}
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          args:
            - worker
            - --role={{ $role }}
            - --engine={{ $engine }}
            - --id=$(POD_NAME)
            - --listen=:7000
            - --advertise=$(POD_IP)
            # The cluster secret still guards --listen. This flag opens only metrics and probes.
            - --metrics-listen=:7001
            - --insecure
            - {{ printf "--model-name=%s" (include "baton.model" $) | quote }}
            {{- if $url }}
            - {{ printf "--engine-url=%s" $url | quote }}
            {{- else if $hosts }}
            - --engine-url=http://{{ eq $engine "vllm" | ternary "127.0.0.1" "$(POD_IP)" }}:8100
            - --slots={{ int $.Values.server.slots }}
            {{- with include "baton.text" $pool.chunk | atoi }}
            - --batch={{ . }}
            {{- end }}
            {{- if and $gpus (hasPrefix "nvidia.com/" $pool.gpu.resource) }}
            - --nvml-gpus=all
            {{- end }}
            {{- else }}
            - {{ printf "--model=%s" $.Values.model | quote }}
            - --kv-type={{ $.Values.kvType }}
            - --chunk={{ include "baton.text" $pool.chunk | replace "false" "off" }}
            {{- end }}
            {{- include "baton.settings" $pool.settings | nindent 12 }}
            {{- if $hosts }}
            - --
            {{- include "baton.serverCommand" $server | nindent 12 }}
            {{- end }}
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: HOME, value: /var/cache/baton}
            {{- include "baton.env" $ | nindent 12 }}
            {{- include "baton.fromSecret" (list $ "HF_TOKEN" "hf-token" true) | nindent 12 }}
            {{- include "baton.fromSecret" (list $ "BATON_ENGINE_KEY" "engine-key" true) | nindent 12 }}
            {{- if $hosts }}{{ include "baton.serverEnv" $server | nindent 12 }}{{ end }}
            {{- with $pool.env }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - {name: worker, containerPort: 7000}
            - {name: metrics, containerPort: 7001}
          {{- include "baton.probes" (list "metrics" "HTTP") | nindent 10 }}
          resources: {{ toJson $resources }}
          volumeMounts:
            - {name: cache, mountPath: /var/cache/baton}
            {{- if $hosts }}
            - {name: bin, mountPath: /run/baton/bin, readOnly: true}
            - {name: shared-memory, mountPath: /dev/shm}
            {{- end }}
      volumes:
        - name: cache
          {{- $cache := $.Values.modelCache }}
          {{- if $url }}
          emptyDir: {}
          {{- else if or $cache.existingClaim $cache.size }}
          persistentVolumeClaim: {claimName: {{ $cache.existingClaim | default (printf "%s-models" (include "baton.name" $)) | quote }}}
          {{- else if $cache.hostPath }}
          hostPath: {path: {{ quote $cache.hostPath }}, type: Directory}
          {{- else }}
          emptyDir: {}
          {{- end }}
        {{- if $hosts }}
        - {name: bin, emptyDir: {}}
        - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: {{ quote $.Values.server.sharedMemory }}}}
        {{- end }}
{{- end }}
---
{{ include "baton.budget" $part }}
{{- if $pool.autoscaling.enabled }}
{{- if not $.Values.monitoring.serviceMonitor }}
{{- fail "autoscaling reads the gateways' metrics, so it needs monitoring.serviceMonitor" }}
{{- end }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {{- include "baton.metadata" $part | nindent 2 }}
spec:
  scaleTargetRef: {name: {{ include "baton.name" $ }}-{{ $role }}}
  minReplicaCount: {{ int $pool.autoscaling.min }}
  maxReplicaCount: {{ int $pool.autoscaling.max }}
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ required "autoscaling needs monitoring.prometheusURL" $.Values.monitoring.prometheusURL | quote }}
        # Each gateway reports the replicas that the whole fleet needs, so the query takes the maximum and not the sum.
        {{- $query := "max(baton_desired_replicas{namespace=%q, job=\"%s-gateway\", model=%q, role=%q})" }}
        query: {{ printf $query $.Release.Namespace (include "baton.name" $) (include "baton.model" $) $role | quote }}
        threshold: "1"
        # With no reading, the pool stays as it is.
        ignoreNullValues: "false"
{{- end }}
{{- end }}
