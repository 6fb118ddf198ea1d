# Runs the image from serving/Dockerfile. Push it, and put its name below.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tfexport-model
spec:
  # The autoscaler takes over from here.
  replicas: 2
  strategy:
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: tfexport-model
  template:
    metadata:
      labels:
        app.kubernetes.io/name: tfexport-model
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8501"
        prometheus.io/path: /monitoring/prometheus/metrics
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 40
      containers:
        - name: tf-serving
          image: tfexport-model:1
          ports:
            - name: grpc
              containerPort: 8500
            - name: rest
              containerPort: 8501
          # Sized for GPT-2: the weights, the optimizer's work at load, and key/value caches.
          resources:
            requests:
              cpu: "2"
              memory: 4Gi
            limits:
              memory: 6Gi
          # Metadata is 404 until a version is available. The status route answers 200 even for a
          # version that failed, and TF-Serving's gRPC health service ignores the model.
          startupProbe:
            httpGet:
              path: /v1/models/model/metadata
              port: rest
            periodSeconds: 5
            failureThreshold: 120
          readinessProbe:
            httpGet:
              path: /v1/models/model/metadata
              port: rest
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet:
              path: /v1/models/model/metadata
              port: rest
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          # TF-Serving does not drain, so let traffic move away and requests finish first.
          lifecycle:
            preStop:
              exec:
                command: [sleep, "30"]
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
