global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # The dashboards and the alerts look for this job name.
  - job_name: banditd
    authorization:
      credentials_file: /secrets/reader/key
    static_configs:
      - targets: [banditd:8000]
