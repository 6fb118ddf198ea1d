apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: tfexport-model
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: tfexport-model
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Resource
      resource:
        name: cpu
        target:
          type: Utilization
          averageUtilization: 70
