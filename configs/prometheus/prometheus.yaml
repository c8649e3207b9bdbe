# prometheus --config.file configs/prometheus/prometheus.yaml --web.listen-address 127.0.0.1:9090

global:
  scrape_interval: 15s
  scrape_timeout: 10s
  evaluation_interval: 15s

rule_files:
  - alerts.yaml

scrape_configs:
  - job_name: warmkv  # the alert on failed scrapes looks for this name
    static_configs:
      # One target for each fleet. Any of its addresses answers for all of its replicas.
      - targets: ["127.0.0.1:8000"]
