# Gives each shard a second copy on another node, with a Lease as the arbiter.
# The image, the token and the number of shards are those of ../kubernetes.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../kubernetes
  - second-copies
  - arbiter.yaml

configMapGenerator:
  - name: pserver-shard
    behavior: merge
    literals:
      - PSERVER_ARBITER=kubernetes:pserver-arbiter
  - name: pserver-trainer
    behavior: merge
    literals:
      - "PSERVER_ADDRESSES=\
        pserver-shard-0.pserver:7100|pserver-shard-b-0.pserver-b:7100,\
        pserver-shard-1.pserver:7100|pserver-shard-b-1.pserver-b:7100,\
        pserver-shard-2.pserver:7100|pserver-shard-b-2.pserver-b:7100"

patches:
  - target: {kind: StatefulSet}
    path: copies.yaml
  # A variable can refer only to an earlier one, so this one is added at the end.
  - target: {kind: StatefulSet, labelSelector: "app.kubernetes.io/component!=shard-b"}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value: {name: PSERVER_ADVERTISE, value: "pserver-shard-$(PSERVER_SHARD).pserver:7100"}
  # A standby is ready only while it is in step, so one budget over all copies keeps a drain from taking both.
  - target: {kind: PodDisruptionBudget}
    patch: |
      - op: replace
        path: /spec/selector
        value:
          matchLabels: {app.kubernetes.io/name: pserver}
          matchExpressions:
            - {key: app.kubernetes.io/component, operator: In, values: [shard, shard-b]}
