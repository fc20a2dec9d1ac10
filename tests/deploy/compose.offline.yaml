# Builds from a local base and local wheels, and keeps the look-up of a stopped node's name on this machine.

x-offline: &offline
  dns: [127.0.0.1]
  dns_search: [.]

services:
  token:
    <<: *offline
    build:
      network: none
      args: {BASE: "${BASE}", WHEELS: build/wheels}
  shard-0: *offline
  shard-1: *offline
  shard-2: *offline
  trainer-0: *offline
  trainer-1: *offline
