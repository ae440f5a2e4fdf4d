"""StatefulSets, Deployments and bare Pods in one namespace, by refs such as `statefulset/box`.

Every change carries the object's UID, which the API server checks. An object that a controller
owns is not a machine: the controller would undo whatever was done to it.
"""

import os
import re
from pathlib import Path
from typing import Any, Literal

import orjson
from kubernetes import client, config
from pydantic import Field

from app.core.fields import Line
from app.providers.base import (
    Deletion,
    Handle,
    Machine,
    Missing,
    Power,
    ProviderError,
    ProviderSpec,
    Unsupported,
)
from app.providers.blocking import THREADS, BlockingProvider, Listing

PAGE = 500
REPLICAS = "ebbtide/replicas-before-sleep"
POD_POWER = {"Running": Power.RUNNING, "Succeeded": Power.SLEEPING, "Failed": Power.SLEEPING}

Workload = Literal["statefulset", "deployment", "pod"]


class KubernetesSpec(ProviderSpec):
    namespace: str = Field("default", pattern=r"^[a-z0-9][a-z0-9-]{0,62}$")
    kubeconfig: Line | None = None
    """By default `KUBECONFIG`, then ~/.kube/config, then the Pod's service account."""
    context: Line | None = None
    workloads: tuple[Workload, ...] = Field(("statefulset", "deployment", "pod"), min_length=1)
    """The kinds to manage. The others need no permissions."""
    delete_volume_claims: bool = False
    """Also delete the claims made from a StatefulSet's templates."""


class KubernetesProvider(BlockingProvider[KubernetesSpec]):
    spec_type = KubernetesSpec
    has_uids = True

    def connect(self) -> Any:
        settings = client.Configuration(retries=False)
        settings.connection_pool_maxsize = THREADS
        named = self.spec.kubeconfig or os.environ.get("KUBECONFIG")
        usual = Path.home() / ".kube" / "config"
        if named or self.spec.context or usual.exists():
            config.load_kube_config(named or str(usual), self.spec.context, settings, False)
        else:
            config.load_incluster_config(settings)
        return client.ApiClient(settings)

    def explain(self, error: Exception) -> ProviderError | None:
        if isinstance(error, config.ConfigException):
            return ProviderError(f"no usable kubeconfig or service account: {error}")
        return None

    def blocking_health(self) -> None:
        namespace = self._request("GET", f"/api/v1/namespaces/{self.spec.namespace}")
        if not namespace or namespace["kind"] != "Namespace":
            raise ProviderError(f"this cluster has no namespace {self.spec.namespace}")

    def blocking_look(self, vm: Handle) -> Machine | None:
        found = self._get(vm)
        return _machine(found["kind"].lower(), found) if found else None

    def blocking_sleep(self, vm: Handle) -> Power:
        found = self._living(vm)
        if found["kind"] == "Pod":
            raise Unsupported("a bare Pod cannot sleep; use a StatefulSet or a Deployment")
        if not (replicas := found["spec"].get("replicas")):
            return _power(found)
        retention = found["spec"].get("persistentVolumeClaimRetentionPolicy", {})
        if retention.get("whenScaled") == "Delete":
            raise Unsupported(f"sleep would delete the claims of {vm.ref}; set whenScaled: Retain")
        return self._scale(vm, found, 0, remember=str(replicas))

    def blocking_wake(self, vm: Handle) -> Power:
        found = self._living(vm)
        if found["kind"] == "Pod" and _power(found) is Power.SLEEPING:
            raise Unsupported(f"{vm.ref} has finished, and a Pod cannot be started again")
        if found["kind"] == "Pod" or found["spec"].get("replicas"):
            return _power(found)
        before = found["metadata"].get("annotations", {}).get(REPLICAS, "")
        return self._scale(vm, found, max(1, int(before)) if before.isdecimal() else 1, None)

    def blocking_delete(self, vm: Handle) -> Deletion:
        if not (found := self._get(vm)):
            return Deletion.ALREADY_GONE
        claims = self._claims(found) if self.spec.delete_volume_claims else []
        self._delete(self._path(vm), found)
        for claim in claims:
            path = self._collection("persistentvolumeclaim")
            self._delete(f"{path}/{claim['metadata']['name']}", claim)
        return Deletion.ACCEPTED

    def blocking_page(self, cursor: tuple[int, str] | None) -> Listing:
        index, token = cursor or (0, "")
        kind = self.spec.workloads[index]
        page = self._request("GET", self._collection(kind), {"limit": PAGE, "continue": token})
        machines = [_machine(kind, item) for item in page["items"] if not _controller(item)]
        if token := page["metadata"].get("continue"):
            return machines, (index, token)
        return machines, (index + 1, "") if index + 1 < len(self.spec.workloads) else None

    def _get(self, vm: Handle) -> Any:
        found = self._request("GET", self._path(vm))
        if not found or vm.uid not in (None, found["metadata"]["uid"]):
            return None
        if owner := _controller(found):
            raise Unsupported(f"{vm.ref} belongs to {owner}; register what owns it instead")
        return found

    def _living(self, vm: Handle) -> Any:
        found = self._get(vm)
        if not found or _power(found) is Power.DELETING:
            raise Missing(vm)
        return found

    def _scale(self, vm: Handle, found: Any, replicas: int, remember: str | None) -> Power:
        metadata = {"uid": found["metadata"]["uid"], "annotations": {REPLICAS: remember}}
        patch = {"metadata": metadata, "spec": {"replicas": replicas}}
        if not self._request("PATCH", self._path(vm), body=patch):
            raise Missing(vm)
        return Power.CHANGING

    def _delete(self, path: str, found: Any) -> None:
        # In the foreground the object stays until its Pods are gone, so that gone means gone.
        only_this = {"uid": found["metadata"]["uid"]}
        options = {"preconditions": only_this, "propagationPolicy": "Foreground"}
        self._request("DELETE", path, body=options)

    def _claims(self, found: Any) -> list[Any]:
        """Those that the StatefulSet made. A claim that is merely mounted may be shared."""
        templates = {t["metadata"]["name"] for t in found["spec"].get("volumeClaimTemplates", [])}
        if not templates:
            return []
        stems = {f"{template}-{found['metadata']['name']}" for template in templates}
        labels = found["spec"]["selector"].get("matchLabels", {})
        query = {"labelSelector": ",".join(f"{key}={value}" for key, value in labels.items())}
        claims = self._request("GET", self._collection("persistentvolumeclaim"), query)["items"]
        made = re.compile(rf"({'|'.join(map(re.escape, stems))})-\d+")
        return [claim for claim in claims if made.fullmatch(claim["metadata"]["name"])]

    def _collection(self, kind: str) -> str:
        group = "/apis/apps/v1" if kind in ("statefulset", "deployment") else "/api/v1"
        return f"{group}/namespaces/{self.spec.namespace}/{kind}s"

    def _path(self, vm: Handle) -> str:
        kind, _, name = vm.ref.partition("/")
        if kind not in self.spec.workloads or not re.fullmatch(r"[a-z0-9][a-z0-9.-]*", name):
            forms = " or ".join(f"{workload}/NAME" for workload in self.spec.workloads)
            raise Unsupported(f"the ref {vm.ref!r} names no workload: write it as {forms}")
        return f"{self._collection(kind)}/{name}"

    def _request(self, method: str, path: str, query: Any = None, body: Any = None) -> Any:
        """Plain JSON, since the SDK's models are slow to build. None if the object is not found."""
        media = "application/merge-patch+json" if method == "PATCH" else "application/json"
        request = self.sdk.param_serialize(
            method,
            path,
            query_params=query,
            header_params={"Accept": "application/json", "Content-Type": media},
            body=body,
            auth_settings=["BearerToken"],
        )
        answer = self.sdk.call_api(*request, _request_timeout=self.time_left())
        content = answer.read()
        if answer.getheader("Content-Type") != "application/json":
            raise ProviderError(f"HTTP {answer.status} from something other than Kubernetes")
        document = orjson.loads(content)
        if answer.status < 300:
            return document
        if answer.status == 404 and document.get("details", {}).get("name") == Path(path).name:
            return None
        if answer.status == 401:
            self.disconnect()  # The kubeconfig may have been renewed.
        raise ProviderError(f"Kubernetes answered {answer.status}: {document.get('message')}")


def _controller(found: Any) -> str | None:
    owners = found["metadata"].get("ownerReferences", [])
    return next((f"{o['kind'].lower()}/{o['name']}" for o in owners if o.get("controller")), None)


def _power(found: Any) -> Power:
    metadata, status = found["metadata"], found.get("status", {})
    if "deletionTimestamp" in metadata:
        return Power.DELETING
    if "containers" in found["spec"]:
        return POD_POWER.get(status.get("phase"), Power.CHANGING)
    if status.get("observedGeneration", 0) < metadata["generation"]:
        return Power.CHANGING
    if found["spec"].get("replicas"):
        return Power.RUNNING if status.get("readyReplicas") else Power.CHANGING
    return Power.CHANGING if status.get("replicas") else Power.SLEEPING


def _machine(kind: str, found: Any) -> Machine:
    metadata = found["metadata"]
    # A label's value cannot hold an e-mail address or a sentence. An annotation's can.
    ours = {k: v for k, v in metadata.get("annotations", {}).items() if k.startswith("ebbtide.")}
    labels = metadata.get("labels", {}) | ours
    return Machine(f"{kind}/{metadata['name']}", _power(found), metadata["uid"], labels)
