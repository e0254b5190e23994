# Keep the job that matches your deployment. Both scrape the ray_persona_* metrics of docs/serving.md.
global:
  scrape_interval: 15s
scrape_configs:
  - job_name: ray-persona-command  # `ray-persona serve`, and the Docker image
    authorization:
      credentials_file: /etc/prometheus/ray-persona-api-key
    static_configs:
      - targets: ["127.0.0.1:8000"]

  - job_name: ray-persona-kuberay  # every pod of deploy/rayservice.yaml, with Ray's own metrics too
    kubernetes_sd_configs:
      - role: pod
    relabel_configs:
      - source_labels: [__meta_kubernetes_pod_label_app, __meta_kubernetes_pod_container_port_name]
        regex: ray-persona-api;metrics
        action: keep
      - source_labels: [__meta_kubernetes_pod_name]
        target_label: pod
