# Adds 2 serving shards, and a follower that keeps them at whole steps of the training ones. In this folder:
#   docker compose -f compose.yaml -f compose.serving.yaml up

x-node: &node
  image: ${PSERVER_IMAGE:-pserver}
  pull_policy: never
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-readable: &readable
  environment: {PSERVER_READ_TOKEN_FILE: /serving-secrets/training-read-token}
  volumes: ["serving-secrets:/serving-secrets:ro"]
  depends_on:
    serving-tokens: {condition: service_completed_successfully}

x-serving: &serving
  <<: *node
  restart: unless-stopped
  depends_on:
    serving-tokens: {condition: service_completed_successfully}

x-serving-environment: &serving-environment
  PSERVER_SHARDS: "2"
  PSERVER_DIRECT_PORT: "7200"
  PSERVER_TOKEN_FILE: /secrets/serving-token

services:
  # The serving side's tokens have their own volume, so it never sees the token that can write to the training shards.
  serving-tokens:
    <<: *node
    depends_on:
      token: {condition: service_completed_successfully}
    command:
      - sh
      - -c
      - >-
        umask 077; for file in /secrets/training-read-token /secrets/serving-token; do
        test -s $$file || python -c 'import secrets; print(secrets.token_hex())' > $$file; done
    volumes: ["serving-secrets:/secrets"]

  shard-0: *readable
  shard-1: *readable
  shard-2: *readable

  serving-0:
    <<: *serving
    environment: {<<: *serving-environment, PSERVER_SHARD: "0"}
    volumes: ["serving-secrets:/secrets:ro", "serving-0:/data"]
  serving-1:
    <<: *serving
    environment: {<<: *serving-environment, PSERVER_SHARD: "1"}
    volumes: ["serving-secrets:/secrets:ro", "serving-1:/data"]

  follower:
    <<: *serving
    command: [pserver, follow, "--from=shard-0:7100,shard-1:7100,shard-2:7100", "--metrics=0.0.0.0:9100"]
    environment:
      PSERVER_ADDRESSES: serving-0:7100,serving-1:7100
      PSERVER_TOKEN_FILE: /secrets/serving-token
      PSERVER_FROM_TOKEN_FILE: /secrets/training-read-token
    volumes: ["serving-secrets:/secrets:ro"]

volumes:
  serving-0:
  serving-1:
  serving-secrets:
