# Independent servers behind one Service, scaled on the length of their queues.
# docs/deploy.md describes it.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shardline
spec:
  # No `replicas`: the autoscaler owns that number.
  selector:
    matchLabels:
      app.kubernetes.io/name: shardline
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  # A rollout may take as long as the start-up probe allows.
  progressDeadlineSeconds: 2100
  template:
    metadata:
      labels:
        app.kubernetes.io/name: shardline
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8080"
    spec:
      # The pause before SIGTERM, the time that requests get to finish, and some to spare.
      terminationGracePeriodSeconds: 120
      automountServiceAccountToken: false
      # Every flag is also a variable, so a Service named `master` would set --master-port.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        # Changing the mode of every file at each mount would make the weight cache miss.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: shardline
          image: shardline:cpu
          env:
            - name: MODEL_ID
              value: HuggingFaceTB/SmolLM2-135M-Instruct
            - name: PORT
              value: "8080"
            # `tgi` suits TGI's clients, and `openai` suits OpenAI's.
            - name: API_DIALECT
              value: tgi
            # Requests beyond this wait in the queue, where the autoscaler sees them.
            - name: MAX_BATCH_SIZE
              value: "16"
            - name: GRACEFUL_TERMINATION_TIMEOUT
              value: "90"
            - name: JSON_OUTPUT
              value: "true"
            - name: API_KEY
              valueFrom:
                secretKeyRef: {name: shardline, key: api-key, optional: true}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: shardline, key: hf-token, optional: true}
          ports:
            - name: http
              containerPort: 8080
          # The threads and the KV cache are sized to fit these.
          resources:
            limits:
              cpu: "4"
              memory: 8Gi
          # The port opens once the model is downloaded and loaded, for which this allows 30 minutes.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 10
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 10
            failureThreshold: 2
          # The launcher restarts a crashed shard and keeps its requests, so give it ten minutes.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 60
          # SIGTERM closes the port at once, so wait until the Service has stopped sending here.
          lifecycle:
            preStop:
              exec:
                command: [sleep, "10"]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: data
          emptyDir: {}
        - name: tmp
          emptyDir: {}
        # For NCCL, where a pod has several GPUs.
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 1Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: shardline
spec:
  selector:
    app.kubernetes.io/name: shardline
  ports:
    - name: http
      port: 80
      targetPort: http
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: shardline
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: shardline
  minReplicas: 2
  maxReplicas: 8
  metrics:
    # adapter-values.yaml publishes this metric.
    - type: Pods
      pods:
        metric:
          name: tgi_queue_size
        target:
          type: AverageValue
          averageValue: "4"
  # A replica is slow to start, and an empty queue does not show that half of them would do.
  behavior:
    scaleUp:
      policies:
        - {type: Pods, value: 2, periodSeconds: 120}
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - {type: Pods, value: 1, periodSeconds: 300}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: shardline
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: shardline
