# What both StatefulSets gain.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: any
spec:
  template:
    spec:
      serviceAccountName: pserver-shard
      automountServiceAccountToken: true
      affinity:
        podAntiAffinity:
          # Pods with the same index are the copies of one shard. Other shards may share their nodes.
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              matchLabelKeys: [apps.kubernetes.io/pod-index]
              labelSelector:
                matchLabels: {app.kubernetes.io/name: pserver}
                matchExpressions:
                  - {key: app.kubernetes.io/component, operator: In, values: [shard, shard-b]}
