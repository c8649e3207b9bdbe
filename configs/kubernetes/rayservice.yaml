# One to four GPU replicas under KubeRay, whose autoscaler adds a worker pod for each:
#   kubectl create secret generic warmkv --from-literal=WARMKV_API_KEYS=team:KEY
#   kubectl apply -f configs/kubernetes/rayservice.yaml
# Clients and Prometheus use warmkv-serve-svc:8000. This file has never been run on a cluster.

apiVersion: ray.io/v1
kind: RayService
metadata:
  name: warmkv
spec:
  # After a switch to a new cluster, the old one's streams get ten minutes. The default is 60.
  rayClusterDeletionDelaySeconds: 660
  serveConfigV2: |
    http_options:
      host: 0.0.0.0
      port: 8000
    logging_config:
      enable_access_log: false
    applications:
      - name: warmkv
        import_path: warmkv.deployments.app:build
        args:
          model: Qwen/Qwen2.5-7B-Instruct
          device: cuda  # auto would find no GPU before the first worker has joined
          attention_backend: triton  # or flash-attn, if you add it to the image
          min_replicas: 1
          max_replicas: 4
          downscale_delay_s: 600
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions:
      mode: token  # Ray does not start without one. Needs KubeRay 1.6
    enableInTreeAutoscaling: true
    headGroupSpec:  # it also runs the ingresses, which take up to a core each
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          containers:
            - &container
              name: ray
              image: registry.example.com/warmkv:0.1.0  # built from the Dockerfile here
              envFrom:
                - secretRef: {name: warmkv}
              env:  # serve_config.yaml gives the reasons
                - {name: RAY_SERVE_USE_GRPC_BY_DEFAULT, value: "1"}
                - {name: RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD, value: "0"}
                - {name: RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP, value: "0"}
                - {name: RAY_SERVE_CONTROL_LOOP_INTERVAL_S, value: "0.5"}
                - {name: RAY_SERVE_METRICS_EXPORT_INTERVAL_MS, value: "2000"}
                - {name: RAY_SERVE_FREEZE_GC_ON_STARTUP, value: "1"}
                - {name: RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH, value: "1073741824"}
                - {name: RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS, value: "1"}
                - {name: RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S, value: "0.1"}
                - {name: RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S, value: "60"}
                - {name: RAY_SERVE_PROXY_PREFER_LOCAL_NODE_ROUTING, value: "0"}
                - {name: PYTHONWARNINGS, value: "ignore::DeprecationWarning"}
              resources:
                limits: {cpu: 4, memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            containers:
              - <<: *container
                resources:
                  limits: {cpu: 8, memory: 48Gi, nvidia.com/gpu: 1}
