# What every Ebbtide Pod has in common. The kind and name are ignored.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      serviceAccountName: ebbtide
      # Longer than the lease (15 s by default), so that calls in flight are settled.
      terminationGracePeriodSeconds: 60
      # Or a Service named ebbtide-something would add EBBTIDE_* variables of its own.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: ebbtide
          envFrom:
            - configMapRef: { name: ebbtide }
            - secretRef: { name: ebbtide }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: tmp, emptyDir: {} }
