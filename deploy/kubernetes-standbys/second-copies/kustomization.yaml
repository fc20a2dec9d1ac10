# The shards' StatefulSet once more, under another name. These pods begin as the standbys.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../../kubernetes
  - service.yaml

labels:
  - pairs: {app.kubernetes.io/component: shard-b}
    includeSelectors: true

patches:
  - target: {kind: ConfigMap|Secret|Job|PodDisruptionBudget}
    patch: &delete |
      $patch: delete
      kind: any
      metadata: {name: any}
  - target: {kind: Service, name: pserver}
    patch: *delete
  - target: {kind: StatefulSet}
    patch: |
      - {op: replace, path: /metadata/name, value: pserver-shard-b}
      - {op: replace, path: /spec/serviceName, value: pserver-b}
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value: {name: PSERVER_STANDBY_OF, value: "pserver-shard-$(PSERVER_SHARD).pserver:7100"}
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value: {name: PSERVER_ADVERTISE, value: "pserver-shard-b-$(PSERVER_SHARD).pserver-b:7100"}
