# serve run serve_config.yaml, or on one machine: warmkv serve --config serve_config.yaml
# The same file serves a laptop and a GPU cluster. docs/settings.md lists every setting.

http_options:
  host: 127.0.0.1  # set API keys before you widen this
  port: 8000

# Ray's own settings. The controller passes them to the proxies.
controller_options:
  runtime_env: &ray_environment
    env_vars:
      # Less CPU for each streamed chunk.
      RAY_SERVE_USE_GRPC_BY_DEFAULT: "1"
      RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD: "0"
      RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP: "0"
      # Less background work beside the kernels' threads.
      RAY_SERVE_CONTROL_LOOP_INTERVAL_S: "0.5"
      RAY_SERVE_METRICS_EXPORT_INTERVAL_MS: "2000"
      RAY_SERVE_FREEZE_GC_ON_STARTUP: "1"
      # Room for a response with millions of logprobs.
      RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH: "1073741824"
      # A frozen replica's streams move on at once, without waiting for it to drain.
      RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS: "1"
      # A proxy that has died is replaced in seconds, and not after half a minute.
      RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S: "0.1"
      # On a busy machine a proxy needs more than 5 s to start, and Serve would give up.
      RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S: "60"
      # Or ingresses on other nodes than the proxy's would get no request.
      RAY_SERVE_PROXY_PREFER_LOCAL_NODE_ROUTING: "0"
      # Serve calls what Ray has deprecated.
      PYTHONWARNINGS: "ignore::DeprecationWarning"

logging_config:
  enable_access_log: false

applications:
  - name: warmkv
    import_path: warmkv.deployments.app:build
    runtime_env: *ray_environment
    args:
      model: HuggingFaceTB/SmolLM2-360M-Instruct
      device: auto  # one GPU a replica where the cluster has GPUs, otherwise CPU cores

      # Autoscaling
      min_replicas: 1  # 0 scales to zero
      max_replicas: null  # the number of GPUs, or 1 on a CPU
      target_ttft_s: 2.0
      upscale_delay_s: 3
      downscale_delay_s: 60
      max_queued_requests: 512
      queue_timeout_s: 120
