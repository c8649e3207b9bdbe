apiVersion: 1
providers:
  - name: WarmKV
    folder: WarmKV
    type: file
    options:
      path: /var/lib/grafana/dashboards  # where compose.yaml mounts ../../dashboards
