# Trainers that the tests can hold back, and a number of shards that they can change.

x-shard: &shard
  environment: {PSERVER_SHARDS: "${SHARDS}"}

x-trainer: &trainer
  command: [python, /tests/paced_trainer.py]
  environment:
    PYTHONPATH: /opt/pserver
    PSERVER_ADDRESSES: ${ADDRESSES}
    PSERVER_JOB: ${JOB}
    STEPS: ${STEPS}
    TIMEOUT: ${TIMEOUT}
  volumes: ["../tests/deploy:/tests:ro", "${PACE}:/pace"]

services:
  shard-0: *shard
  shard-1: *shard
  shard-2: *shard
  trainer-0: *trainer
  trainer-1: *trainer
