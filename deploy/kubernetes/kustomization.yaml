# Set the image and the public URL, and create the Secret: docs/how-to/deploy.md has the commands.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: ebbtide
resources: [namespace.yaml, migrate.yaml, api.yaml, worker.yaml, beat.yaml]

images:
  - { name: ebbtide, newName: registry.example.com/ebbtide, newTag: 0.1.0 }

configMapGenerator:
  - name: ebbtide
    literals:
      # Workers need it too: they write the callback URLs and the links in warnings.
      - EBBTIDE_PUBLIC_URL=http://ebbtide-api.ebbtide.svc:8400
      - EBBTIDE_METRICS_HOST=0.0.0.0
      - EBBTIDE_METRICS_PORT=8402

patches:
  - { path: pod.yaml, target: { kind: Deployment } }
  - { path: pod.yaml, target: { kind: Job } }
