# Prefect on PostgreSQL, a Prefect worker and Ray, on one host. See docs/deployment.md.
name: pfm

x-pfm: &pfm
  image: pfm
  build: {context: .., dockerfile: infra/Dockerfile}
  restart: unless-stopped
  init: true

x-node: &node
  <<: *pfm
  shm_size: 8gb
  volumes: ["${RECIPES:-./recipes}:/recipes:ro", "workspace:/workspace"]

x-node-environment: &node-environment
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it to a long random string}
  # Passed on if they are set.
  AWS_ACCESS_KEY_ID:
  AWS_SECRET_ACCESS_KEY:
  AWS_ENDPOINT_URL:
  HF_TOKEN:

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: prefect
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it to a long string of letters and digits}
    volumes: ["postgres:/var/lib/postgresql/data"]
    networks: [database]
    healthcheck: {test: [CMD, pg_isready, --host, 127.0.0.1, --username, prefect], interval: 5s, retries: 20}

  prefect:
    <<: *pfm
    command: [prefect, server, start, --host, 0.0.0.0]
    environment:
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://prefect:${POSTGRES_PASSWORD}@postgres/prefect
      PREFECT_SERVER_API_AUTH_STRING: ${PREFECT_API_AUTH_STRING:?set it to USER:PASSWORD}
      PREFECT_SERVER_UI_API_URL: /api
    ports: ["127.0.0.1:4200:4200"]  # for other machines, put a proxy with TLS before it
    networks: [database, control]
    depends_on: {postgres: {condition: service_healthy}}
    healthcheck:
      {test: [CMD, wget, --quiet, --output-document=-, "http://127.0.0.1:4200/api/health"], interval: 5s, retries: 60}

  # A run's driver has to be on a Ray node, so Prefect's worker shares a container with Ray's head.
  worker:
    <<: *node
    command:
      - sh
      - -c
      - >-
        ray start --head --port 6379 --num-cpus 0 --num-gpus 0 --include-dashboard false
        --node-ip-address "$$(getent hosts ray-head | cut -d ' ' -f 1)"
        && exec prefect worker start --pool pfm --type process
    environment:
      <<: *node-environment
      PREFECT_API_URL: http://prefect:4200/api
      PREFECT_API_AUTH_STRING: ${PREFECT_API_AUTH_STRING}
      PFM_WEBHOOK:
    networks: {control: {}, training: {aliases: [ray-head]}}
    depends_on: {prefect: {condition: service_healthy}}
    stop_grace_period: 2m

  ray:
    <<: *node
    command: [ray, start, --address, "ray-head:6379", --block]
    environment: *node-environment
    networks: [training]
    depends_on: [worker]
    # For GPUs, add: gpus: all

networks:
  database: {internal: true}
  control:
  training:  # NCCL and gloo have no passwords, so no port of this network is published

volumes:
  postgres:
  workspace:
