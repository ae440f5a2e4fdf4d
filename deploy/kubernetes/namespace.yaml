apiVersion: v1
kind: Namespace
metadata:
  name: ebbtide
  labels:
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
---
# It has no rights. For a kubernetes provider, bind it to a Role where the sandboxes run.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: ebbtide
