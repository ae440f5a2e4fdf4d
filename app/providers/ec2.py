"""EC2 instances in one region. The ref is the instance id, which AWS never reuses.

Protection against stopping or termination is reported and never lifted, and a sleep that would
lose a disk or the instance itself is refused.
"""

from datetime import timedelta
from typing import Any, Literal

import boto3
from botocore.config import Config
from botocore.exceptions import ClientError, NoCredentialsError, ProfileNotFound
from pydantic import Field

from app.core.fields import Line, Url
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

PAGE = 1000
PROPAGATION = timedelta(minutes=5)
"""For this long, EC2 may deny having an instance that it has just launched."""
POWER = {
    "pending": Power.CHANGING,
    "running": Power.RUNNING,
    "stopping": Power.CHANGING,
    "stopped": Power.SLEEPING,
    "shutting-down": Power.DELETING,
}
REFUSALS = {"OperationNotPermitted", "UnsupportedOperation", "UnsupportedHibernationConfiguration"}


class Ec2Spec(ProviderSpec):
    region: str = Field(pattern=r"^[a-z]+(-[a-z0-9]+)+$")
    endpoint_url: Url | None = None
    profile: Line | None = None
    """By default, boto3's usual chain."""
    sleep: Literal["stop", "hibernate"] = "stop"
    discard_instance_store: bool = False
    """Also sleep instances that have local disks, which stopping erases."""


class Ec2Provider(BlockingProvider[Ec2Spec]):
    spec_type = Ec2Spec
    has_uids = True

    def connect(self) -> Any:
        config = Config(
            retries={"total_max_attempts": 1, "mode": "standard"},
            connect_timeout=self.timeout.total_seconds(),
            read_timeout=self.timeout.total_seconds(),
            max_pool_connections=THREADS,
        )
        session = boto3.Session(profile_name=self.spec.profile, region_name=self.spec.region)
        return session.client("ec2", endpoint_url=self.spec.endpoint_url, config=config)

    def explain(self, error: Exception) -> ProviderError | None:
        if isinstance(error, NoCredentialsError | ProfileNotFound):
            return ProviderError(f"{error}: give the API and the workers a role or AWS_PROFILE")
        if not isinstance(error, ClientError):
            return None
        # Some messages go on to quote the signed request, session token and all.
        message = str(error.response["Error"].get("Message", "")).partition("\n")[0]
        message = message.partition(" Encoded authorization")[0]
        kind = Unsupported if _code(error) in REFUSALS else ProviderError
        return kind(f"EC2 answered {error.operation_name} with {_code(error)}: {message}")

    def blocking_health(self) -> None:
        if "Reservations" not in self.sdk.describe_instances(MaxResults=5):
            raise ProviderError("what answers at this endpoint is not EC2")

    def blocking_look(self, vm: Handle) -> Machine | None:
        instance = self._describe(vm)
        return _machine(instance) if instance else None

    def blocking_sleep(self, vm: Handle) -> Power:
        instance = self._living(vm)
        if _power(instance) is not Power.RUNNING:
            return _power(instance)
        if "aws:autoscaling:groupName" in _machine(instance).labels:
            raise Unsupported(f"{vm.ref} is in an Auto Scaling group, which would replace it")
        if not self.spec.discard_instance_store and self._has_local_disks(instance):
            raise Unsupported(
                f"stopping {vm.ref} would erase its instance store; "
                "set discard_instance_store on the provider if that is fine"
            )
        answer = self.sdk.stop_instances(
            InstanceIds=[vm.ref], Hibernate=self.spec.sleep == "hibernate"
        )
        return POWER[answer["StoppingInstances"][0]["CurrentState"]["Name"]]

    def blocking_wake(self, vm: Handle) -> Power:
        if (power := _power(self._living(vm))) is not Power.SLEEPING:
            return power
        self.sdk.start_instances(InstanceIds=[vm.ref])
        return Power.CHANGING

    def blocking_delete(self, vm: Handle) -> Deletion:
        if not self._describe(vm):
            return Deletion.ALREADY_GONE
        self.sdk.terminate_instances(InstanceIds=[vm.ref])
        return Deletion.ACCEPTED

    def blocking_page(self, cursor: str | None) -> Listing:
        page = self.sdk.describe_instances(
            Filters=[{"Name": "instance-state-name", "Values": list(POWER)}],
            MaxResults=PAGE,
            **({"NextToken": cursor} if cursor else {}),
        )
        return [_machine(instance) for instance in _instances(page)], page.get("NextToken")

    async def snapshot(self, vm: Handle) -> str | None:
        return await self.run(self._snapshot, vm)

    def _snapshot(self, vm: Handle) -> str | None:
        name = f"ebbtide-{vm.snapshot_name(vm.ref)}"
        named = [{"Name": "name", "Values": [name]}]
        for image in self.sdk.describe_images(Owners=["self"], Filters=named)["Images"]:
            if image["State"] not in ("available", "pending", "transient"):
                raise ProviderError(
                    f"the image {image['ImageId']} is {image['State']}; deregister it to try again"
                )
            return str(image["ImageId"]) if image["State"] == "available" else None
        self._living(vm)
        try:
            self.sdk.create_image(InstanceId=vm.ref, Name=name, NoReboot=True)
        except ClientError as error:
            if _code(error) != "InvalidAMIName.Duplicate":  # Begun, and not yet listed.
                raise
        return None

    def _describe(self, vm: Handle) -> Any:
        if vm.uid not in (None, vm.ref):
            return None
        try:
            found = _instances(self.sdk.describe_instances(InstanceIds=[vm.ref]))
        except ClientError as error:
            if _code(error) != "InvalidInstanceID.NotFound":
                raise
            found = []
        if not found and vm.age < PROPAGATION:
            raise ProviderError(f"EC2 does not know {vm.ref} in {self.spec.region}, or not yet")
        return found[0] if found and found[0]["State"]["Name"] != "terminated" else None

    def _living(self, vm: Handle) -> Any:
        instance = self._describe(vm)
        if not instance or _power(instance) is Power.DELETING:
            raise Missing(vm)
        return instance

    def _has_local_disks(self, instance: Any) -> bool:
        types = self.sdk.describe_instance_types(InstanceTypes=[instance["InstanceType"]])
        return bool(types["InstanceTypes"][0]["InstanceStorageSupported"])


def _code(error: ClientError) -> str:
    return str(error.response["Error"].get("Code"))


def _instances(page: Any) -> list[Any]:
    return [instance for group in page["Reservations"] for instance in group["Instances"]]


def _power(instance: Any) -> Power:
    return POWER[instance["State"]["Name"]]


def _machine(instance: Any) -> Machine:
    tags = {tag["Key"]: tag.get("Value", "") for tag in instance.get("Tags", [])}
    return Machine(instance["InstanceId"], _power(instance), instance["InstanceId"], tags)
