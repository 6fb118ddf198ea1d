apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: "gpt2-base-en"
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: "gpt2-base-en"
  policyTypes: [Ingress, Egress]
  # The pods call nothing, so no egress is allowed.
  ingress:
    # TF-Serving takes no key, and lets any caller change its models. So only this namespace may call.
    - from:
        - podSelector: {}
      ports:
        - port: 8500
        - port: 8501
    # Name the namespace of your Prometheus here, with a patch.
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
      ports:
        - port: 8501
