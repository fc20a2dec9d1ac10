# As compose.offline.yaml, for the services of deploy/compose.serving.yaml.

x-offline: &offline
  dns: [127.0.0.1]
  dns_search: [.]

services:
  serving-tokens: *offline
  serving-0: *offline
  serving-1: *offline
  follower: *offline
