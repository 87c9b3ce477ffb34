image:
  # Build deploy/Dockerfile, and push it to a registry that the cluster can read.
  repository: banditd
  # By default, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The Secret needs BANDITD_DATABASE_URL and BANDITD_ADMIN_KEY. It may hold any other BANDITD_* variable,
# such as BANDITD_NOTIFY_URL and BANDITD_NOTIFY_SECRET for notifications.
secret:
  # The name of an existing Secret. The default is the name of the release's Service.
  name: ""
  # If this is not empty, the chart creates the Secret from these variables.
  values: {}

# Non-secret environment variables, such as BANDITD_RETENTION_DAYS: 90.
# For single sign-on, set BANDITD_OIDC_ISSUER, BANDITD_OIDC_CLIENT_ID and BANDITD_OIDC_ROLES here, and put
# BANDITD_OIDC_CLIENT_SECRET in the Secret. A YAML mapping of groups to roles works as BANDITD_OIDC_ROLES.
settings: {}

# The default of BANDITD_TRUSTED_PROXIES: the private networks, in which ingress controllers run. `settings` and
# the Secret override it. It is not used for a NodePort or LoadBalancer Service without an Ingress.
trustedProxies: [10.0.0.0/8, 172.16.0.0/12, 192.168.0.0/16, 100.64.0.0/10, "fc00::/7", 127.0.0.0/8]

# A file with the certificate authorities of Postgres and Redis, from one key of a ConfigMap or of a Secret.
# It is mounted at /etc/banditd/ca/ca.crt, for sslrootcert and ssl_ca_certs in the stores' URLs.
caFile:
  configMap: ""
  secret: ""
  key: ca.crt

# Worker processes per pod. Each can use one core, and up to 12 connections to Postgres.
workers: 1
# Used when autoscaling is off.
replicas: 2

autoscaling:
  enabled: true
  minReplicas: 2
  # Six pods, plus one during a rollout, stay within Postgres' default of 100 connections.
  maxReplicas: 6
  targetCPUUtilization: 60

# There is no CPU limit, because a throttled worker exceeds its timeouts and serves the control.
resources:
  requests:
    cpu: "1"
    memory: 256Mi
  limits:
    memory: 512Mi

disruptionBudget:
  enabled: true
  maxUnavailable: 1

# Seconds for which a terminating pod keeps serving while the load balancers remove it.
drainSeconds: 10

migration:
  enabled: true
  deadlineSeconds: 3600

service:
  type: ClusterIP
  port: 8000

ingress:
  enabled: false
  className: ""
  host: ""
  # The Secret with the host's certificate.
  tlsSecret: ""
  annotations: {}

monitoring:
  # A ServiceMonitor and the alerts, for the Prometheus Operator. The Secret then needs BANDITD_READER_KEY.
  enabled: false
  # The labels by which your Prometheus selects them.
  labels: {}
  # A ConfigMap that Grafana's sidecar loads.
  dashboards: false

podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
