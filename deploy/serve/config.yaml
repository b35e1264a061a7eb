# On a running Ray:  serve deploy deploy/serve/config.yaml
http_options:
  host: 127.0.0.1  # Without this, a Serve config listens on every interface.
  port: 8000

applications:
  - name: raypar
    import_path: raypar.serve:application
    args:
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      layout: tp=2
      cpus_per_rank: 0.5
    deployments:
      - name: Model
        autoscaling_config: {min_replicas: 1, max_replicas: 2, target_ongoing_requests: 12}
