# As compose.offline.yaml, for the services of deploy/compose.standbys.yaml.

x-offline: &offline
  dns: [127.0.0.1]
  dns_search: [.]

x-second-copy: &second-copy
  <<: *offline
  environment: {PSERVER_SHARDS: "${SHARDS}"}

services:
  etcd:
    <<: *offline
    build:
      network: none
      args: {BASE: "${ETCD_BASE}"}
  shard-0-b: *second-copy
  shard-1-b: *second-copy
  shard-2-b: *second-copy
