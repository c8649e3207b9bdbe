# serve run configs/serve/multi_gpu.yaml
# A machine with eight GPUs: two replicas always, and up to eight under load.
# This file has never been run on GPUs.

http_options:
  host: 127.0.0.1  # set API keys before you widen this
  port: 8000

controller_options:  # serve_config.yaml gives the reasons
  runtime_env: &ray_environment
    env_vars:
      RAY_SERVE_USE_GRPC_BY_DEFAULT: "1"
      RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD: "0"
      RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP: "0"
      RAY_SERVE_CONTROL_LOOP_INTERVAL_S: "0.5"
      RAY_SERVE_METRICS_EXPORT_INTERVAL_MS: "2000"
      RAY_SERVE_FREEZE_GC_ON_STARTUP: "1"
      RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH: "1073741824"
      RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS: "1"
      RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S: "0.1"
      RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S: "60"
      RAY_SERVE_PROXY_PREFER_LOCAL_NODE_ROUTING: "0"
      PYTHONWARNINGS: "ignore::DeprecationWarning"

logging_config:
  enable_access_log: false

applications:
  - name: warmkv
    import_path: warmkv.deployments.app:build
    runtime_env: *ray_environment
    args:
      model: Qwen/Qwen2.5-7B-Instruct
      device: cuda
      min_replicas: 2
      max_replicas: 8
      ingress_replicas: 2
      max_ingress_replicas: 8  # twice what eight GPUs with full batches need
      max_queued_requests: 2048
      downscale_delay_s: 300
      transfer_gb_per_s: 4  # a guess: benchmarks/transfers.py measures yours
