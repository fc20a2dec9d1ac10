# Headless: each shard has a name of its own, pserver-shard-I.pserver, which follows it to a new address.
apiVersion: v1
kind: Service
metadata:
  name: pserver
spec:
  clusterIP: None
  # Clients wait for a recovering shard themselves, and a cached "no such name" would hold them up.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: pserver
    app.kubernetes.io/component: shard
  ports:
    - {name: grpc, port: 7100, appProtocol: grpc}
    - {name: metrics, port: 9100}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: pserver-shard
spec:
  serviceName: pserver
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: pserver
      app.kubernetes.io/component: shard
  template:
    metadata:
      labels:
        app.kubernetes.io/name: pserver
        app.kubernetes.io/component: shard
    spec:
      automountServiceAccountToken: false
      # Service links would set PSERVER_ variables of their own.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: pserver
              app.kubernetes.io/component: shard
      containers:
        - name: shard
          image: pserver
          command: [pserver, serve]
          envFrom:
            - configMapRef: {name: pserver-shard}
          env:
            - name: PSERVER_SHARD
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
            - {name: PSERVER_TOKEN_FILE, value: /secrets/token}
            # On the volume, the kernels compile once and not at each start.
            - {name: NUMBA_CACHE_DIR, value: /volume/numba}
            - {name: CUPY_CACHE_DIR, value: /volume/cupy}
          ports:
            - {name: grpc, containerPort: 7100}
            - {name: metrics, containerPort: 9100}
          # "liveness" is serving whenever the process answers, so a long recovery is never cut short.
          startupProbe:
            grpc: {port: 7100, service: liveness}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          livenessProbe:
            grpc: {port: 7100, service: liveness}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            grpc: {port: 7100}
            periodSeconds: 2
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: volume, mountPath: /volume}
            - {name: token, mountPath: /secrets, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: token
          secret: {secretName: pserver-token}
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: volume
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 32Gi}
---
# Training pauses while any shard is away, so a drain moves one at a time.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: pserver-shard
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: pserver
      app.kubernetes.io/component: shard
