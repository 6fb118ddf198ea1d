# This file is yours: `tfexport bundle` writes it once, and never again. Put your changes here, and
# leave base/ as it is. To deploy, run `kubectl apply -k` on this folder.
#
# namespace: models
# patches:
#   - target:
#       kind: HorizontalPodAutoscaler
#     patch: |
#       - op: replace
#         path: /spec/maxReplicas
#         value: 4
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - base
