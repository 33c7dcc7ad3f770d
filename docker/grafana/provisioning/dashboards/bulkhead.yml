apiVersion: 1
providers:
  - name: Bulkhead
    type: file
    options:
      path: /etc/grafana/dashboards
