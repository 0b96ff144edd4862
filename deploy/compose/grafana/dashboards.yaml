apiVersion: 1

providers:
  - name: Shardline
    type: file
    options:
      path: /etc/grafana/dashboards
