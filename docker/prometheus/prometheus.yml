global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: bulkhead
    static_configs:
      - targets: ["bulkhead:8002"]
