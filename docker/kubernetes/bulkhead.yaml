# The replicas. gateway.yaml puts the OpenAI-style API in front of them.
# kubectl apply -f docker/kubernetes
apiVersion: apps/v1
kind: Deployment
metadata:
  name: bulkhead
spec:
  replicas: 2
  strategy:
    # A surge would wait for ever in a cluster with no GPU to spare.
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 }
  # Clients find a new replica through DNS. Only then may the next one stop and hand its streams over.
  minReadySeconds: 60
  progressDeadlineSeconds: 2400
  selector:
    matchLabels: { app.kubernetes.io/name: bulkhead }
  template:
    metadata:
      labels: { app.kubernetes.io/name: bulkhead }
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8002"
    spec:
      # Resumable streams leave at once. The others need the preStop wait, the exit timeout, and the server's end.
      terminationGracePeriodSeconds: 50
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: bulkhead }
      containers:
        - name: bulkhead
          # Push the image to your registry, and name it here.
          image: bulkhead:gpu
          # These follow the image's `bulkhead serve --host=0.0.0.0`, which restricts the control calls.
          args:
            - HuggingFaceTB/SmolLM2-135M-Instruct
            - --name=llm
            - --tensor-parallel-size=1
            - --
            - --exit-timeout-secs=30
          envFrom:
            # It may hold BULKHEAD_ADMIN_KEY and HF_TOKEN. Inference on these ports takes no key.
            - secretRef: { name: bulkhead, optional: true }
          ports:
            - { name: http, containerPort: 8000 }
            - { name: grpc, containerPort: 8001 }
            - { name: metrics, containerPort: 8002 }
          resources:
            requests: { cpu: "2", memory: 16Gi }
            limits: { memory: 16Gi, nvidia.com/gpu: 1 }
          # Half an hour to download and load.
          startupProbe:
            httpGet: { path: /v2/models/llm/ready, port: http }
            periodSeconds: 5
            failureThreshold: 360
          # The server's own /v2/health/ready turns true again once a failed model has unloaded.
          readinessProbe:
            httpGet: { path: /v2/models/llm/ready, port: http }
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          # For what serve does not heal, such as a model that has used up max_restarts and unloaded.
          livenessProbe:
            exec:
              command: [bulkhead, probe, llm, --allow-healing]
            periodSeconds: 10
            timeoutSeconds: 15
            failureThreshold: 3
          lifecycle:
            # The pod leaves the Service before it starts to refuse requests.
            preStop:
              exec:
                command: [sleep, "5"]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            # Weights, compiled kernels and incident reports outlast a restart of the container.
            - { name: home, mountPath: /home/bulkhead }
            - { name: shm, mountPath: /dev/shm }
      volumes:
        - name: home
          emptyDir: {}
        - name: shm
          emptyDir: { medium: Memory, sizeLimit: 1Gi }
---
# Its name has the address of each ready replica, for the gateways and bulkhead.client.
apiVersion: v1
kind: Service
metadata:
  name: bulkhead-replicas
spec:
  clusterIP: None
  selector: { app.kubernetes.io/name: bulkhead }
  ports:
    - { name: grpc, port: 8001, targetPort: grpc }
---
# One address, for Triton's own clients. They do not resume.
apiVersion: v1
kind: Service
metadata:
  name: bulkhead
spec:
  selector: { app.kubernetes.io/name: bulkhead }
  ports:
    - { name: http, port: 8000, targetPort: http }
    - { name: grpc, port: 8001, targetPort: grpc }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: bulkhead
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: bulkhead }
