# One server on a node with 8 GPUs. docs/kubernetes.md says what to set, and what has been tested.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sgl-eagle
spec:
  replicas: 1
  # The old pod holds the GPUs and the volume that a new one needs.
  strategy:
    type: Recreate
  # Time to pull the image and to pass the startup probe.
  progressDeadlineSeconds: 9000
  selector:
    matchLabels:
      app.kubernetes.io/name: sgl-eagle
  template:
    metadata:
      labels:
        app.kubernetes.io/name: sgl-eagle
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "30000"
    spec:
      # The server gives requests in flight 25 s, and then up to 30 s to free the GPUs.
      terminationGracePeriodSeconds: 60
      # A Service named sglang would otherwise set SGLANG_PORT to a URL, where SGLang reads a port.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 0
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      containers:
        - name: sgl-eagle
          image: registry.example.com/sgl-eagle:0.1.0
          args:
            - serve
            - moonshotai/Kimi-K2.5
            - --drafter=lightseekorg/kimi-k2.5-eagle3-mla
            - --trust-remote-code
            - --tp-size=8
            - --host=0.0.0.0
            - --enable-metrics
          env:
            - name: SGL_EAGLE_API_KEY
              valueFrom:
                secretKeyRef: {name: sgl-eagle, key: SGL_EAGLE_API_KEY}
            - name: SGL_EAGLE_ADMIN_API_KEY
              valueFrom:
                secretKeyRef: {name: sgl-eagle, key: SGL_EAGLE_ADMIN_API_KEY, optional: true}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: sgl-eagle, key: HF_TOKEN, optional: true}
            # How long /health waits for a step. Keep it below the liveness probe's timeout.
            - name: SGLANG_HEALTH_CHECK_TIMEOUT
              value: "120"
          ports:
            - name: http
              containerPort: 30000
          # Two hours to download and load the weights, and to compile kernels.
          startupProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 720
          # /ready only reads a flag, but shares an event loop with the requests.
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 3
          # /health passes once the scheduler ends any step. Three misses outlast SGLang's own
          # watchdog of 300 s, which logs where a step hangs.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 30
            timeoutSeconds: 130
            failureThreshold: 3
          resources:
            requests:
              cpu: "32"
              memory: 256Gi
            limits:
              nvidia.com/gpu: 8
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: cache
          persistentVolumeClaim:
            claimName: sgl-eagle-cache
        - name: shm
          emptyDir:
            medium: Memory
            sizeLimit: 32Gi
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: sgl-eagle-cache
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 1Ti
---
apiVersion: v1
kind: Service
metadata:
  name: sgl-eagle
spec:
  selector:
    app.kubernetes.io/name: sgl-eagle
  ports:
    - name: http
      port: 30000
      targetPort: http
