apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - shards.yaml
  - trainers.yaml

images:
  - name: pserver
    newName: pserver  # where you pushed it
    newTag: latest

# The number of shards stands three times below: as the count, as PSERVER_SHARDS and in the addresses.
replicas:
  - name: pserver-shard
    count: 3

configMapGenerator:
  - name: pserver-shard
    literals:
      - PSERVER_SHARDS=3
      - PSERVER_LISTEN=0.0.0.0:7100
      - PSERVER_DATA_DIR=/volume/state
      - PSERVER_METRICS=0.0.0.0:9100
      - PSERVER_LOG_FORMAT=json
  - name: pserver-trainer
    literals:
      - PSERVER_ADDRESSES=pserver-shard-0.pserver:7100,pserver-shard-1.pserver:7100,pserver-shard-2.pserver:7100
      - PSERVER_JOB=example

# There is no default token. Write one first: openssl rand -hex 32 > token
secretGenerator:
  - name: pserver-token
    files:
      - token
