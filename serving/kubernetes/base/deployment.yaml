apiVersion: apps/v1
kind: Deployment
metadata:
  name: "gpt2-base-en"
spec:
  # The autoscaler sets the number of pods. A number here would undo its choice at every apply.
  strategy:
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: "gpt2-base-en"
  template:
    metadata:
      labels:
        app.kubernetes.io/name: "gpt2-base-en"
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8501"
        prometheus.io/path: /monitoring/prometheus/metrics
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      # config/start.sh ends the server as soon as its requests are answered.
      terminationGracePeriodSeconds: 360
      # The image is built for these alone.
      nodeSelector:
        kubernetes.io/arch: amd64
      containers:
        - name: tf-serving
          image: "gpt2-base-en:0170d4931695ff4d"
          # Keep this equal to the CPUs below. The default is every core of the node.
          args: ["--tensorflow_intra_op_parallelism=2"]
          ports:
            - name: grpc
              containerPort: 8500
            - name: rest
              containerPort: 8501
          # The weights, the graphs and the KV cache of a full row. The limit adds room for large
          # requests.
          resources:
            requests:
              cpu: "2"
              memory: 4096Mi
            limits:
              memory: 7424Mi
          # The ports open once every model is loaded and warm.
          startupProbe:
            httpGet:
              path: /v1/models/gpt2_base_en/metadata
              port: rest
            periodSeconds: 5
            failureThreshold: 240
          # gRPC's health service does not share a thread pool with predictions, as REST does.
          readinessProbe:
            grpc:
              port: 8500
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            grpc:
              port: 8500
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
