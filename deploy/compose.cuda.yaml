# Keeps the shards' rows on an NVIDIA GPU: docker compose -f compose.yaml -f compose.cuda.yaml up --build

x-shard: &shard
  environment:
    PSERVER_DEVICE: cuda:0
  deploy:
    resources:
      reservations:
        devices:
          # All three share the first GPU. To spread them, give each its own `device_ids` in place of `count`.
          - {driver: nvidia, count: 1, capabilities: [gpu]}

services:
  token:
    build:
      args: {CUDA: "12"}
  shard-0: *shard
  shard-1: *shard
  shard-2: *shard
