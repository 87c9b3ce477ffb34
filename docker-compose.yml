# `docker compose up` needs no settings: passwords are generated on the first start. See docs/deployment.md.
name: banditd

x-service: &service
  restart: unless-stopped
  security_opt: [no-new-privileges:true]
  logging:
    driver: local

x-healthcheck: &healthcheck
  interval: 5s
  timeout: 5s
  start_period: 60s

x-postgres-upgrade: &postgres-upgrade
  profiles: [upgrade]
  user: postgres
  network_mode: none
  shm_size: 256mb
  # As process 1, the script would ignore Ctrl-C.
  init: true

services:
  secrets:
    image: busybox:1.38
    command: [sh, /secrets.sh, /secrets]
    network_mode: none
    volumes:
      - ./deploy/secrets.sh:/secrets.sh:ro
      - postgres-secret:/secrets/postgres
      - redis-secret:/secrets/redis
      - reader-secret:/secrets/reader
      - grafana-secret:/secrets/grafana

  banditd:
    <<: *service
    build:
      context: .
      dockerfile: deploy/Dockerfile
    command: [serve, --host, 0.0.0.0, --workers, "${BANDITD_WORKERS:-2}"]
    environment:
      BANDITD_DATABASE_URL_FILE: /secrets/postgres/url
      BANDITD_REDIS_URL_FILE: /secrets/redis/url
      BANDITD_READER_KEY_FILE: /secrets/reader/key
      # The port is published only on loopback, so every peer is a proxy on this host or another container.
      BANDITD_TRUSTED_PROXIES: "${BANDITD_TRUSTED_PROXIES:-10.0.0.0/8,172.16.0.0/12,192.168.0.0/16,fc00::/7}"
      # These are passed through from the shell or from .env, if they are set there.
      BANDITD_ADMIN_KEY:
      BANDITD_PRINT_KEYS: ${BANDITD_PRINT_KEYS:-false}
      BANDITD_PUBLIC_RATE:
      BANDITD_CHOOSE_TIMEOUT:
      BANDITD_CACHE_TTL:
      BANDITD_JOURNAL_CAP:
      BANDITD_RETENTION_DAYS:
      BANDITD_STRIPE_SECRET:
      BANDITD_SHOPIFY_SECRET:
      BANDITD_SHOPIFY_SHOPS:
      BANDITD_WEBHOOK_GOAL:
      BANDITD_OIDC_ISSUER:
      BANDITD_OIDC_CLIENT_ID:
      BANDITD_OIDC_CLIENT_SECRET:
      BANDITD_OIDC_ROLES:
      BANDITD_OIDC_GROUPS_CLAIM:
      BANDITD_OIDC_SCOPES:
      BANDITD_NOTIFY_URL:
      BANDITD_NOTIFY_SECRET:
    ports: ["127.0.0.1:${BANDITD_PORT:-8000}:8000"]
    networks: [stores, default]
    volumes:
      - postgres-secret:/secrets/postgres:ro
      - redis-secret:/secrets/redis:ro
      - reader-secret:/secrets/reader:ro
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    stop_grace_period: 25s
    depends_on:
      postgres: {condition: service_healthy}
      redis: {condition: service_healthy}

  postgres:
    <<: *service
    image: postgres:18
    command: [postgres, --shared_buffers=512MB, --max_wal_size=4GB]
    environment:
      POSTGRES_USER: banditd
      POSTGRES_DB: banditd
      POSTGRES_PASSWORD_FILE: /secrets/postgres/password
    networks: [stores]
    volumes:
      # The cluster is in 18/docker. If the volume has only an older cluster, the image refuses to start.
      - postgres:/var/lib/postgresql
      - postgres-secret:/secrets/postgres:ro
    shm_size: 256mb
    stop_grace_period: 60s
    healthcheck:
      <<: *healthcheck
      # Checks TCP, because the temporary server of the image's first start listens only on the Unix socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=banditd]
    depends_on: &after-secrets
      secrets: {condition: service_completed_successfully}

  # These two run only on request. They upgrade the Postgres 17 volume of banditd 0.1.0.
  postgres-dump:
    <<: *postgres-upgrade
    image: postgres:17
    command: [bash, /upgrade-postgres.sh, dump, /var/lib/postgresql/data]
    volumes:
      - ./deploy/upgrade-postgres.sh:/upgrade-postgres.sh:ro
      - postgres:/var/lib/postgresql/data

  postgres-restore:
    <<: *postgres-upgrade
    image: postgres:18
    command: [bash, /upgrade-postgres.sh, restore, /var/lib/postgresql]
    volumes:
      - ./deploy/upgrade-postgres.sh:/upgrade-postgres.sh:ro
      - postgres:/var/lib/postgresql

  redis:
    <<: *service
    image: redis:8.12
    # `appendfsync always` writes a queued reward to disk before it is acknowledged. `volatile-lru` evicts only
    # keys with a TTL: cached decisions have one, and the journal does not.
    command:
      - redis-server
      - /secrets/redis/password.conf
      - --appendonly
      - "yes"
      - --appendfsync
      - always
      - --save
      - ""
      - --maxmemory
      - ${REDIS_MEMORY:-1gb}
      - --maxmemory-policy
      - volatile-lru
    networks: [stores]
    volumes:
      - redis:/data
      - redis-secret:/secrets/redis:ro
    healthcheck:
      <<: *healthcheck
      test: [CMD-SHELL, "REDISCLI_AUTH=$$(cat /secrets/redis/password) redis-cli ping | grep -q PONG"]
    depends_on: *after-secrets

  prometheus:
    <<: *service
    image: prom/prometheus:v3.16.0
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=90d
    # No port is published, because Prometheus has no authentication and stores results that need a reader key.
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
      - reader-secret:/secrets/reader:ro
    depends_on: *after-secrets

  grafana:
    <<: *service
    image: grafana/grafana:13.3.2
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /secrets/grafana/password
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/experiment.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    volumes:
      - ./deploy/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
      - grafana-secret:/secrets/grafana:ro
    depends_on: *after-secrets

networks:
  stores:
    internal: true

volumes:
  postgres:
  redis:
  prometheus:
  grafana:
  postgres-secret:
  redis-secret:
  reader-secret:
  grafana-secret:
