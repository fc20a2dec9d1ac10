# The shards keep their entries in an annotation of this Lease, which applying this file again leaves alone.
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: pserver-arbiter
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: pserver-shard
---
# The Lease is made above, since the verb `create` cannot be limited to one name.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: pserver-arbiter
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [pserver-arbiter]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: pserver-arbiter
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: pserver-arbiter}
subjects:
  - {kind: ServiceAccount, name: pserver-shard}
