apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: "gpt2-base-en"
spec:
  maxUnavailable: 1
  # A pod that never became ready must not hold up the draining of its node.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: "gpt2-base-en"
