# The gateways. They hold what it takes to resume a stream, so they run apart from the replicas.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: bulkhead-gateway
spec:
  replicas: 2
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  progressDeadlineSeconds: 2400
  selector:
    matchLabels: { app.kubernetes.io/name: bulkhead-gateway }
  template:
    metadata:
      labels: { app.kubernetes.io/name: bulkhead-gateway }
    spec:
      # A gateway's streams cannot move, so they may finish: the preStop wait, the exit timeout, and its end.
      terminationGracePeriodSeconds: 320
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: bulkhead-gateway }
      containers:
        - name: gateway
          # It needs no GPU. Push the image to your registry, and name it here.
          image: bulkhead:cpu
          command: [bulkhead, gateway]
          args:
            - --server=bulkhead-replicas:8001
            - --host=0.0.0.0
            - --port=9000
            - --exit-timeout-s=300
          env:
            - name: BULKHEAD_API_KEY
              valueFrom:
                secretKeyRef: { name: bulkhead, key: BULKHEAD_API_KEY, optional: true }
          ports:
            - { name: openai, containerPort: 9000 }
          resources:
            requests: { cpu: "1", memory: 2Gi }
            limits: { memory: 2Gi }
          # A new gateway takes no traffic until it has reached a replica, which may need half an hour to load.
          startupProbe:
            httpGet: { path: /health, port: openai }
            periodSeconds: 5
            failureThreshold: 360
          # /health fails while no replica serves. A restart then would lose the streams that wait for one.
          livenessProbe:
            tcpSocket: { port: openai }
            periodSeconds: 10
            failureThreshold: 3
          lifecycle:
            # The pod leaves the Service before it starts to refuse requests.
            preStop:
              exec:
                command: [sleep, "5"]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
---
apiVersion: v1
kind: Service
metadata:
  name: bulkhead-gateway
spec:
  selector: { app.kubernetes.io/name: bulkhead-gateway }
  ports:
    - { name: openai, port: 9000, targetPort: openai }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: bulkhead-gateway
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: bulkhead-gateway }
