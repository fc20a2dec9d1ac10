# A pod's index is its rank, so the pod that replaces a failed one takes its place in the job.
apiVersion: batch/v1
kind: Job
metadata:
  name: pserver-trainer
spec:
  completionMode: Indexed
  # Every rank must run at once: keep these two and WORLD_SIZE equal.
  completions: 2
  parallelism: 2
  backoffLimit: 10
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - {type: DisruptionTarget, status: "True"}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: pserver
        app.kubernetes.io/component: trainer
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: trainer
          image: pserver
          command: [python, /opt/pserver/example.py]
          envFrom:
            - configMapRef: {name: pserver-trainer}
          env:
            - {name: WORLD_SIZE, value: "2"}
            - name: RANK
              valueFrom:
                fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}
            - {name: PSERVER_TOKEN_FILE, value: /secrets/token}
          resources:
            requests: {cpu: "1", memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: token, mountPath: /secrets, readOnly: true}
      volumes:
        - name: token
          secret: {secretName: pserver-token}
