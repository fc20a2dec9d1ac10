# The names pserver-shard-b-I.pserver-b. This is no renamed copy of the Service `pserver`, since kustomize
# would then point the first StatefulSet at it too.
apiVersion: v1
kind: Service
metadata:
  name: pserver-b
spec:
  clusterIP: None
  # A standby becomes ready only after the two copies have reached each other.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: pserver
    app.kubernetes.io/component: shard-b
  ports:
    - {name: grpc, port: 7100, appProtocol: grpc}
    - {name: metrics, port: 9100}
