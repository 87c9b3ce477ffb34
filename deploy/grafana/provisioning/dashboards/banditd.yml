apiVersion: 1

providers:
  - name: banditd
    folder: banditd
    type: file
    options:
      path: /etc/grafana/dashboards
