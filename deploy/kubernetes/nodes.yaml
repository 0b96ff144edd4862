# One model over two machines. It needs Kubernetes 1.28 or later, and the Secret that
# docs/deploy.md describes.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: shardline-node
spec:
  # Keep NNODES equal to this.
  replicas: 2
  serviceName: shardline-node
  # No node is ready until all have joined.
  podManagementPolicy: Parallel
  # Nodes of different releases refuse each other, so delete all the pods to update them.
  updateStrategy:
    type: OnDelete
  selector:
    matchLabels:
      app.kubernetes.io/name: shardline-node
  template:
    metadata:
      labels:
        app.kubernetes.io/name: shardline-node
    spec:
      # The pause before SIGTERM, the time that requests get to finish, and some to spare.
      terminationGracePeriodSeconds: 120
      automountServiceAccountToken: false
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
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  app.kubernetes.io/name: shardline-node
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
            - name: NNODES
              value: "2"
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['apps.kubernetes.io/pod-index']
            - name: POD_NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
            # Node 0 listens at this name. In full, it is in the pod's /etc/hosts before DNS has it.
            - name: MASTER_ADDR
              value: shardline-node-0.shardline-node.$(POD_NAMESPACE).svc.cluster.local
            - name: GRACEFUL_TERMINATION_TIMEOUT
              value: "90"
            - name: JSON_OUTPUT
              value: "true"
            - name: SHARD_SECRET
              valueFrom:
                secretKeyRef: {name: shardline, key: shard-secret}
            - name: API_KEY
              valueFrom:
                secretKeyRef: {name: shardline, key: api-key, optional: true}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: shardline, key: hf-token, optional: true}
          ports:
            - name: http
              containerPort: 8080
          resources:
            limits:
              cpu: "4"
              memory: 8Gi
          # Only node 0 serves HTTP. The others exit when they lose it, and are restarted.
          startupProbe:
            exec: &health
              command: [sh, -c, "[ $NODE_RANK != 0 ] || curl -fsS --noproxy '*' 127.0.0.1:$PORT/health"]
            periodSeconds: 5
            timeoutSeconds: 10
            failureThreshold: 360
          readinessProbe:
            exec: *health
            periodSeconds: 5
            timeoutSeconds: 10
            failureThreshold: 2
          livenessProbe:
            exec: *health
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 60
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
        - name: tmp
          emptyDir: {}
        # For NCCL, on GPUs.
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 1Gi}
  # Each node downloads the whole checkpoint.
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 100Gi
---
# The nodes' names, which must resolve before they are ready.
apiVersion: v1
kind: Service
metadata:
  name: shardline-node
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: shardline-node
---
# Where clients connect, and Prometheus.
apiVersion: v1
kind: Service
metadata:
  name: shardline-sharded
  annotations:
    prometheus.io/scrape: "true"
    prometheus.io/port: "8080"
spec:
  selector:
    app.kubernetes.io/name: shardline-node
    apps.kubernetes.io/pod-index: "0"
  ports:
    - name: http
      port: 80
      targetPort: http
---
# torch.distributed authenticates nobody, so only the nodes may reach any port but HTTP's.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: shardline-node
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: shardline-node
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: shardline-node
    - ports:
        - port: http
