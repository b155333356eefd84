apiVersion: 1
datasources:
  - name: Prometheus
    type: prometheus
    url: http://prometheus:9090
    isDefault: true
    jsonData:
      timeInterval: 5s
      exemplarTraceIdDestinations: [{name: trace_id, datasourceUid: jaeger}]
  - name: Jaeger
    uid: jaeger
    type: jaeger
    url: http://jaeger:16686
