# docker compose -f deploy/compose/compose.yaml up --build
# Every port is published on loopback only, so no API key is set.
name: baton

x-baton: &baton
  image: baton:dev
  pull_policy: never
  restart: unless-stopped
  stop_grace_period: 30s
  volumes:
    - cache:/var/cache/baton
    - secret:/run/baton
  environment: &environment
    BATON_NATS: nats://nats:4222
    BATON_CLUSTER_SECRET_FILE: /run/baton/cluster-secret
    OTEL_EXPORTER_OTLP_ENDPOINT: http://jaeger:4318

x-worker: &worker
  <<: *baton
  depends_on:
    gateway: {condition: service_healthy}
  environment:
    <<: *environment
    BATON_MODEL: ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
    # Both workers share this machine's cores and memory.
    BATON_THREADS: ${THREADS:-1}
    BATON_HOST_MEMORY_SHARE: "0.5"
    HF_TOKEN:

services:
  nats:
    image: nats:2.12-alpine
    restart: unless-stopped

  gateway:
    <<: *baton
    build: {context: ../.., dockerfile: deploy/Dockerfile, target: cpu}
    command: [gateway, "--http=:8000", "--grpc=:9000", --insecure]
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:9000:9000"]
    depends_on: [nats]
    # The gateway writes the secret that the workers need.
    healthcheck: {test: [CMD, test, -s, /run/baton/cluster-secret], interval: 2s}

  prefill:
    <<: *worker
    command: [worker, --role=prefill, "--listen=:7000", --advertise=prefill]

  decode:
    <<: *worker
    command: [worker, --role=decode, "--listen=:7000", --advertise=decode]

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    command: [--config.file=/run/prometheus/prometheus.yaml, --storage.tsdb.path=data, --enable-feature=exemplar-storage]
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yaml:/run/prometheus/prometheus.yaml:ro
      - ../helm/baton/files/alerts.yaml:/run/prometheus/alerts.yaml:ro

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /run/dashboards/baton.json
    volumes:
      - ./grafana-sources.yaml:/etc/grafana/provisioning/datasources/baton.yaml:ro
      - ../helm/baton/files/dashboard.json:/run/dashboards/baton.json:ro

  jaeger:
    image: jaegertracing/all-in-one:1.72.0
    restart: unless-stopped
    ports: ["127.0.0.1:16686:16686"]

volumes:
  cache:
  secret:
