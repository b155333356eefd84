global:
  scrape_interval: 5s
  evaluation_interval: 15s
rule_files: [alerts.yaml]
scrape_configs:
  # A gateway also exports every worker's series, so the workers need no scraping.
  - job_name: baton
    static_configs:
      - targets: [gateway:8000]
