# `docker compose up`. INTARSIA_* settings in .env reach every role. See docs/deployment.md.
name: intarsia

x-redis: &redis
  image: redis:8-alpine
  user: redis
  restart: unless-stopped
  depends_on:
    secrets: {condition: service_completed_successfully}
  healthcheck:
    test: [CMD-SHELL, REDISCLI_AUTH=$$(cat /secrets/redis_password) redis-cli -p 6379 ping | grep -q PONG]
    interval: 5s
    start_period: 5m
    start_interval: 1s

x-role: &role
  # No image is named, so each role gets its own tag: parallel builds of one tag can collide.
  build:
    context: .
    dockerfile: deploy/Dockerfile
    args: {PARTS: "${PARTS:-}"}
  init: true
  restart: unless-stopped
  stop_grace_period: 30s  # more than --drain-seconds and --lease-seconds together
  read_only: true
  tmpfs: ["/tmp:exec"]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  env_file: [{path: .env, required: false}]
  environment: &settings
    INTARSIA_SECRETS_DIR: /secrets  # for those of the next three that are empty
    INTARSIA_REDIS_URL: ${INTARSIA_REDIS_URL:-}
    INTARSIA_CACHE_URL: ${INTARSIA_CACHE_URL:-}
    INTARSIA_GRPC_TOKEN: ${INTARSIA_GRPC_TOKEN:-}
    INTARSIA_MODEL: ${INTARSIA_MODEL:-}
    INTARSIA_API_KEY: ${INTARSIA_API_KEY:-}
    HF_TOKEN: ${HF_TOKEN:-}
  healthcheck:
    test: [CMD-SHELL, find "$$INTARSIA_HEALTH_FILE" -mmin -1 | grep -q .]
    interval: 10s
    start_period: 1h  # a first start downloads and builds
    start_interval: 1s

services:
  # Makes the secrets on the first start, and keeps them in a volume that only this stack mounts.
  secrets:
    image: redis:8-alpine
    network_mode: none
    environment:
      REDIS_PASSWORD: ${REDIS_PASSWORD:-}
    command:
      - sh
      - -euc
      - |
        cd /secrets
        umask 022
        put() { printf %s "$$2" >new && sync new && mv new "$$1"; }
        for name in generated_password INTARSIA_GRPC_TOKEN INTARSIA_ENGINE_API_KEY; do
          [ -s $$name ] || put $$name "$$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n')"
        done
        password=$${REDIS_PASSWORD:-$$(cat generated_password)}
        put redis_password "$$password"
        put INTARSIA_REDIS_URL "redis://:$$password@queue:6379"
        put INTARSIA_CACHE_URL "redis://:$$password@cache:6379"
    volumes: ["secrets:/secrets"]

  # Each Redis reads its configuration from standard input, which keeps the password out of its arguments.
  queue:
    <<: *redis
    command:
      - sh
      - -c
      - |
        umask 022  # the gateway syncs its files, as another user
        [ ! -d /data/appendonlydir ] || chmod -R a+rX /data/appendonlydir
        export REDISCLI_AUTH=$$(cat /secrets/redis_password)
        exec sh /config/queue.sh <<END
        port 6379
        dir /data
        requirepass "$$REDISCLI_AUTH"
        save ""
        appendonly yes
        appendfsync no
        maxmemory ${QUEUE_MEMORY:-4gb}
        maxmemory-policy noeviction
        END
    stop_grace_period: 2m  # to rewrite its files
    volumes: ["queue:/data", "secrets:/secrets:ro", "./deploy/kubernetes/base/queue.sh:/config/queue.sh:ro,z"]

  cache:
    <<: *redis
    command:
      - sh
      - -c
      - |
        exec redis-server - <<END
        port 6379
        dir /data
        requirepass "$$(cat /secrets/redis_password)"
        save 300 1
        rdbcompression no
        stop-writes-on-bgsave-error no
        maxmemory ${CACHE_MEMORY:-1gb}
        maxmemory-policy allkeys-lru
        proto-max-bulk-len 1gb
        END
    volumes: ["cache:/data", "secrets:/secrets:ro"]

  vision:
    <<: *role
    command: [vision]
    volumes: ["models:/models", "secrets:/secrets:ro"]
    depends_on:
      queue: {condition: service_healthy}
      cache: {condition: service_healthy}

  worker:
    <<: *role
    command: [worker]
    volumes: ["models:/models", "secrets:/secrets:ro"]
    depends_on:
      queue: {condition: service_healthy}
      cache: {condition: service_healthy}
      vision: {condition: service_healthy}  # on a GPU, the KV pool takes the memory that is left

  gateway:
    <<: *role
    # It listens on all of its container's addresses, so the published one says whether it needs a key.
    entrypoint:
      - sh
      - -c
      - |
        case "$$HTTP_ADDRESS" in 127.*|"[::1]":*) export INTARSIA_ALLOW_UNAUTHENTICATED=true ;; esac
        [ -n "$$INTARSIA_REDIS_URL" ] || export INTARSIA_QUEUE_FILES=/queue/appendonlydir
        exec intarsia "$$@"
      - sh
    command: [gateway]
    environment:
      <<: *settings
      HTTP_ADDRESS: ${HTTP_ADDRESS:-127.0.0.1:8000}
      INTARSIA_SERVER_NAME: gateway,${INTARSIA_SERVER_NAME:-}
    volumes: ["queue:/queue:ro", "secrets:/secrets:ro"]
    ports: ["${HTTP_ADDRESS:-127.0.0.1:8000}:8000"]
    depends_on:
      queue: {condition: service_healthy}
      worker: {condition: service_started}  # so that it stops first

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    volumes:
      - ./deploy/monitoring/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - prometheus:/prometheus

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"  # as a viewer
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/intarsia.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./deploy/monitoring/grafana/datasource.yml:/etc/grafana/provisioning/datasources/prometheus.yml:ro
      - ./deploy/monitoring/grafana/dashboard.json:/etc/grafana/dashboards/intarsia.json:ro
    depends_on: [prometheus]

volumes:
  secrets:
  queue:
  cache:
  models:
  prometheus:
