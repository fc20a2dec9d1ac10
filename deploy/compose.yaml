# 3 shards and 2 trainers on a private network. In this folder: docker compose up

x-node: &node
  image: ${PSERVER_IMAGE:-pserver}
  pull_policy: never
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-shard: &shard
  <<: *node
  restart: unless-stopped
  depends_on:
    token: {condition: service_completed_successfully}
  healthcheck:
    test: [CMD, pserver, health, --timeout=10, "127.0.0.1:7100"]
    interval: 30s
    timeout: 30s
    # Long enough to compile the kernels and replay a log.
    start_period: 10m

x-shard-environment: &shard-environment
  PSERVER_SHARDS: "3"
  # Plain TCP beside gRPC, which is faster. Remove this to use TLS.
  PSERVER_DIRECT_PORT: "7200"
  PSERVER_TOKEN_FILE: /secrets/token

x-trainer: &trainer
  <<: *node
  command: [python, /opt/pserver/example.py]
  restart: on-failure:5
  volumes: ["secrets:/secrets:ro", "checkpoints:/checkpoints"]
  # A trainer waits by itself for shards that are still starting.
  depends_on: [shard-0, shard-1, shard-2]

x-trainer-environment: &trainer-environment
  PSERVER_ADDRESSES: shard-0:7100,shard-1:7100,shard-2:7100
  PSERVER_TOKEN_FILE: /secrets/token
  # A job's name is what lets a restarted trainer resume it.
  PSERVER_JOB: example
  WORLD_SIZE: "2"

services:
  # Builds the image, and draws the cluster's token at the first start.
  token:
    <<: *node
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    command:
      - sh
      - -c
      - umask 077; test -s /secrets/token || python -c 'import secrets; print(secrets.token_hex())' > /secrets/token
    volumes: ["secrets:/secrets"]

  shard-0:
    <<: *shard
    environment: {<<: *shard-environment, PSERVER_SHARD: "0"}
    volumes: ["secrets:/secrets:ro", "shard-0:/data"]
  shard-1:
    <<: *shard
    environment: {<<: *shard-environment, PSERVER_SHARD: "1"}
    volumes: ["secrets:/secrets:ro", "shard-1:/data"]
  shard-2:
    <<: *shard
    environment: {<<: *shard-environment, PSERVER_SHARD: "2"}
    volumes: ["secrets:/secrets:ro", "shard-2:/data"]

  trainer-0:
    <<: *trainer
    environment: {<<: *trainer-environment, RANK: "0"}
  trainer-1:
    <<: *trainer
    environment: {<<: *trainer-environment, RANK: "1"}

networks:
  default:
    internal: true

volumes:
  checkpoints:
  secrets:
  shard-0:
  shard-1:
  shard-2:
