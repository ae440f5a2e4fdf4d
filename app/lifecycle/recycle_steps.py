"""The remote stage of a recycle, one step at a time, and what each outcome leads to."""

from dataclasses import dataclass
from datetime import timedelta
from enum import StrEnum
from typing import Any

from app.core.database import Row
from app.core.errors import Refusal, RemoteFailure
from app.core.hub import Hub
from app.core.text import storable
from app.lifecycle import remotes
from app.providers.base import Deletion, Provider, ProviderError

ATTEMPTS = 5
WATCH_FOR = timedelta(minutes=15)


class RemoteDeleteError(RemoteFailure):
    """The provider was asked to delete a VM, and did not. Nothing else spends an attempt."""


class Step(StrEnum):
    IDENTIFY = "identify"
    SNAPSHOT = "snapshot"
    DELETE = "delete"
    """The only step that is counted."""
    WATCH = "watch"
    GIVE_UP = "give_up"
    FINALIZE = "finalize"
    CLEAN_UP = "clean_up"
    """A delete for a VM that is already recycled, outside the five."""
    CONNECT = "connect"
    """The provider cannot be used from this process."""


@dataclass(slots=True)
class Job:
    step: Step
    row: Row
    """The recycle and its VM as they were before this step was claimed."""
    probe: bool = False
    fence: int = 0

    @property
    def lane(self) -> str:
        return str(self.row.lane)

    @property
    def attempts(self) -> int:
        return int(self.row.attempts) + (self.step is Step.DELETE)


@dataclass(slots=True)
class Progress:
    """What to record after a step."""

    stage: str
    wait: timedelta = timedelta()
    gone: bool = False
    error: Refusal | None = None
    exhausted: bool = False
    uid: str | None = None
    snapshot: str | None = None


def next_step(hub: Hub, row: Row) -> Step:
    if row.stage == "finalize":
        return Step.FINALIZE
    if row.stage == "delete" and row.attempts >= ATTEMPTS:
        return Step.GIVE_UP  # The fifth attempt's worker never reported back.
    try:
        provider = remotes.connect(hub, row.provider_spec)
    except Refusal:
        return Step.CONNECT
    if row.stage != "delete":
        return Step.WATCH if row.stage == "watch" else Step.CLEAN_UP
    if provider.has_uids and row.uid is None and row.method != "force":
        return Step.IDENTIFY
    return Step.SNAPSHOT if row.wants_snapshot and row.snapshot is None else Step.DELETE


async def take(hub: Hub, job: Job) -> Progress:
    if job.step is Step.GIVE_UP:
        return _after_failure(hub, job, RemoteDeleteError("the last attempt's outcome is unknown"))
    try:
        provider = remotes.connect(hub, job.row.provider_spec)
        if job.step in (Step.DELETE, Step.CLEAN_UP):
            return await _delete(hub, provider, job)
        async with remotes.within_lease(hub):
            return await (_watch if job.step is Step.WATCH else _prepare)(provider, job)
    except RemoteDeleteError as error:
        return _after_failure(hub, job, error)
    except (ProviderError, Refusal) as error:
        failure = RemoteFailure(storable(f"could not {job.step}: {error}"))
        if job.step is Step.WATCH and job.row.watch_over:
            return _after_failure(hub, job, RemoteDeleteError(str(failure)))
        wait = _poll(job) if job.step is Step.WATCH else hub.settings.delete_retry_delay
        return Progress(job.row.stage, wait, error=failure)


async def _delete(hub: Hub, provider: Provider[Any], job: Job) -> Progress:
    if job.row.may_be_a_namesake:
        refusal = RemoteFailure(f"not deleted: {job.row.ref!r} may now be another machine")
        return Progress("done", error=refusal)
    try:
        async with remotes.within_lease(hub):
            deletion = await provider.delete(remotes.handle(job.row))
            if deletion is Deletion.ALREADY_GONE:
                await remotes.confirm_gone(provider)
    except ProviderError as error:
        raise RemoteDeleteError(storable(str(error))) from error
    if deletion is not Deletion.ACCEPTED:
        return _gone(job)
    if job.row.method == "force" and not job.row.is_recycled:
        return Progress("finalize")  # It is leaked until a listing shows that it went.
    return Progress("watch", timedelta(seconds=0.5))


async def _prepare(provider: Provider[Any], job: Job) -> Progress:
    vm = remotes.handle(job.row)
    if (machine := await remotes.look(provider, vm)) is None:
        return _gone(job)
    if job.step is Step.IDENTIFY:
        if machine.uid is None:
            raise ProviderError("the provider gave no unique id")
        return Progress("delete", uid=machine.uid)
    name = await provider.snapshot(vm)
    return Progress("delete", snapshot=storable(name)) if name else Progress("delete", _poll(job))


async def _watch(provider: Provider[Any], job: Job) -> Progress:
    if await remotes.look(provider, remotes.handle(job.row)) is None:
        return _gone(job)
    if job.row.watch_over:
        raise RemoteDeleteError("the delete was accepted, but the VM is still there")
    return Progress("watch", _poll(job))


def _gone(job: Job) -> Progress:
    return Progress("done" if job.row.is_recycled else "finalize", gone=True)


def _after_failure(hub: Hub, job: Job, error: RemoteDeleteError) -> Progress:
    if job.row.is_recycled:
        return Progress("done", error=error)
    exhausted = job.attempts >= ATTEMPTS
    if exhausted or job.row.method == "force":
        return Progress("finalize", error=error, exhausted=exhausted)
    return Progress("delete", hub.settings.delete_retry_delay, error=error)


def _poll(job: Job) -> timedelta:
    return min(max(job.row.waited / 5, timedelta(seconds=1)), timedelta(seconds=30))
