"""A real control plane with no nodes. Ebbtide gets only the Role that its tutorial gives it."""

import json
import re
import time
from pathlib import Path
from uuid import uuid4

from app.local.ports import free_port, is_listening
from tests.providers.sites.site import Service, library, program

NAMESPACE = "sandboxes"
TUTORIAL = Path(__file__).parents[3] / "docs/tutorials/kubernetes.md"
CONTROLLERS = "statefulset,deployment,replicaset,garbagecollector,pvc-protection"
POD = {"containers": [{"name": "main", "image": "sandbox"}]}
READY = {"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}}


class KubernetesSite(Service):
    def start(self):
        self.sdk = library("kubernetes")
        etcd, port, token = f"http://127.0.0.1:{free_port()}", free_port(), uuid4().hex
        self.server = f"https://127.0.0.1:{port}"
        store = [
            program("etcd"),
            f"--data-dir={self.folder}/etcd",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls=http://127.0.0.1:{free_port()}",
        ]
        self.launch("etcd", store, lambda: is_listening(int(etcd.rpartition(":")[2])))

        (self.folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
        self.admin = self.kubeconfig(self.server, token)
        key = self.folder / "certs/apiserver.key"
        api_server = [
            program("kube-apiserver"),
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"),
            *("--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.0.0.0/24"),
            *("--authorization-mode=RBAC", "--disable-admission-plugins=ServiceAccount"),
            f"--secure-port={port}",
            f"--etcd-servers={etcd}",
            f"--cert-dir={self.folder}/certs",
            f"--token-auth-file={self.folder}/tokens",
            f"--service-account-issuer={self.server}",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
        ]
        self.launch("kube-apiserver", api_server, lambda: self._connect(self.admin))
        controllers = [
            program("kube-controller-manager"),
            *("--leader-elect=false", "--secure-port=0", f"--controllers={CONTROLLERS}"),
            f"--kubeconfig={self.admin}",
        ]
        self.launch("kube-controller-manager", controllers, lambda: True)

        for manifests in re.findall(r"```yaml\n(.*?)```", TUTORIAL.read_text(), re.DOTALL):
            for manifest in library("yaml").safe_load_all(manifests):
                self.sdk.utils.create_from_dict(self.client, manifest)
        request = {"spec": {"audiences": [self.server], "expirationSeconds": 7200}}
        granted = self.core.create_namespaced_service_account_token("ebbtide", NAMESPACE, request)
        limited = self.kubeconfig(self.server, granted.status.token)
        self.spec = {"kind": "kubernetes", "namespace": NAMESPACE, "kubeconfig": limited}

    def create(self, name, labels=None, kind="StatefulSet", metadata=None, **spec):
        own = {"app": name}
        workload = {
            "selector": {"matchLabels": own},
            "template": {"metadata": {"labels": own}, "spec": POD},
        }
        manifest = {
            "apiVersion": "v1" if kind == "Pod" else "apps/v1",
            "kind": kind,
            "metadata": {"name": name, "labels": labels or {}} | (metadata or {}),
            "spec": POD if kind == "Pod" else workload | spec,
        }
        self.sdk.utils.create_from_dict(self.client, manifest, namespace=NAMESPACE)
        return f"{kind.lower()}/{name}"

    def remove(self, ref):
        self.apps.delete_namespaced_stateful_set(ref.partition("/")[2], NAMESPACE)
        deadline = time.monotonic() + 60
        while self.pods(ref):
            assert time.monotonic() < deadline
            time.sleep(0.1)

    def pods(self, ref):
        selector = f"app={ref.partition('/')[2]}"
        return self.core.list_namespaced_pod(NAMESPACE, label_selector=selector).items

    def tick(self):
        """Does the kubelet's part: Pods become ready."""
        pending = self.core.list_namespaced_pod(NAMESPACE, field_selector="status.phase=Pending")
        for pod in pending.items:
            try:
                self.core.patch_namespaced_pod_status(pod.metadata.name, NAMESPACE, READY)
            except self.sdk.client.ApiException as error:
                assert error.status == 404

    def spec_at(self, port):
        return self.spec | {"kubeconfig": self.kubeconfig(f"http://127.0.0.1:{port}", "token")}

    def kubeconfig(self, server, token):
        authority = {"certificate-authority": str(self.folder / "certs/apiserver.crt")}
        path = self.folder / f"kubeconfig-{uuid4().hex}"
        config = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": {"server": server} | authority}],
            "users": [{"name": "test", "user": {"token": token}}],
        }
        path.write_text(json.dumps(config))
        return str(path)

    def _connect(self, kubeconfig):
        self.client = self.sdk.config.new_client_from_config(kubeconfig)
        self.core = self.sdk.client.CoreV1Api(self.client)
        self.apps = self.sdk.client.AppsV1Api(self.client)
        return self.core.read_namespace("default", _request_timeout=5)
