# Gives each shard a second copy, and adds an etcd that settles which copy may go on alone. In this folder:
#   docker compose -f compose.yaml -f compose.standbys.yaml up

x-node: &node
  pull_policy: never
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

x-copy: &copy
  networks: [default, arbiter]

x-copy-environment: &copy-environment
  PSERVER_ARBITER: etcd://etcd:2379/pserver

# As the shards of compose.yaml.
x-second-copy: &second-copy
  <<: [*node, *copy]
  image: ${PSERVER_IMAGE:-pserver}
  depends_on:
    token: {condition: service_completed_successfully}
  healthcheck:
    test: [CMD, pserver, health, --timeout=10, "127.0.0.1:7100"]
    interval: 30s
    timeout: 30s
    start_period: 10m

x-second-copy-environment: &second-copy-environment
  <<: *copy-environment
  PSERVER_SHARDS: "3"
  PSERVER_DIRECT_PORT: "7200"
  PSERVER_TOKEN_FILE: /secrets/token

x-trainer: &trainer
  environment:
    PSERVER_ADDRESSES: shard-0:7100|shard-0-b:7100,shard-1:7100|shard-1-b:7100,shard-2:7100|shard-2-b:7100

services:
  # It asks for no password, so it is on a network that only the shards share.
  etcd:
    <<: *node
    image: ${ETCD_IMAGE:-pserver-etcd}
    build:
      context: .
      dockerfile: etcd.Dockerfile
    networks: [arbiter]
    volumes: ["etcd:/data"]

  # A container's host name changes when it is made again, so each copy advertises the name of its service.
  shard-0:
    <<: *copy
    environment: {<<: *copy-environment, PSERVER_ADVERTISE: "shard-0:7100"}
  shard-1:
    <<: *copy
    environment: {<<: *copy-environment, PSERVER_ADVERTISE: "shard-1:7100"}
  shard-2:
    <<: *copy
    environment: {<<: *copy-environment, PSERVER_ADVERTISE: "shard-2:7100"}

  # These begin as the standbys. No setting changes when one of them takes over.
  shard-0-b:
    <<: *second-copy
    environment:
      <<: *second-copy-environment
      PSERVER_SHARD: "0"
      PSERVER_STANDBY_OF: shard-0:7100
      PSERVER_ADVERTISE: shard-0-b:7100
    volumes: ["secrets:/secrets:ro", "shard-0-b:/data"]
  shard-1-b:
    <<: *second-copy
    environment:
      <<: *second-copy-environment
      PSERVER_SHARD: "1"
      PSERVER_STANDBY_OF: shard-1:7100
      PSERVER_ADVERTISE: shard-1-b:7100
    volumes: ["secrets:/secrets:ro", "shard-1-b:/data"]
  shard-2-b:
    <<: *second-copy
    environment:
      <<: *second-copy-environment
      PSERVER_SHARD: "2"
      PSERVER_STANDBY_OF: shard-2:7100
      PSERVER_ADVERTISE: shard-2-b:7100
    volumes: ["secrets:/secrets:ro", "shard-2-b:/data"]

  trainer-0: *trainer
  trainer-1: *trainer

networks:
  arbiter:
    internal: true

volumes:
  etcd:
  shard-0-b:
  shard-1-b:
  shard-2-b:
