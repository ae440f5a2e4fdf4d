# For deploy/compose.yaml. Elsewhere, copy the two jobs: the rules and the dashboard need no more.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # Each process is scraped by its own address, never through a load balancer.
  - job_name: ebbtide-api
    authorization:
      credentials_file: /run/secrets/metrics_token
    dns_sd_configs:
      - { names: [api], type: A, port: 8400 }

  - job_name: ebbtide-worker
    authorization:
      credentials_file: /run/secrets/metrics_token
    dns_sd_configs:
      - { names: [worker], type: A, port: 8402 }
