"""Providers as the passes use them: made once a process, and never trusted with the clock."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import lru_cache
from typing import Any

import orjson

from app.core.database import Row
from app.core.hub import Hub
from app.core.text import storable
from app.providers.base import Handle, Machine, Provider, ProviderError
from app.providers.registry import parse_spec, provider_type
from app.vms.registry import MAX_REF

HANDLE = """v.id, v.provider, v.owner, v.ref, v.uid, v.labels,
    ebbtide.now() - v.registered_at AS age,
    (SELECT CAST(spec AS text) FROM ebbtide.providers WHERE name = v.provider) AS provider_spec"""
"""SQL for what `handle` and `connect` need to know of the VM `v`."""

AUTOMATION = """(
    SELECT CASE WHEN coalesce(c.paused_at, p.paused_at) IS NULL THEN p.spec->>'mode'
                ELSE 'paused' END
    FROM ebbtide.providers p JOIN ebbtide.control c ON c.only_row WHERE p.name = provider
)"""
"""SQL for what may be done automatically at `provider`: its mode, or `paused`."""


@lru_cache(maxsize=256)
def connect(hub: Hub, stored_spec: str | None) -> Provider[Any]:
    """Raises a Refusal if the provider is missing, or its SDK is not installed here."""
    spec = parse_spec(orjson.loads(stored_spec or "null"))
    return provider_type(spec.kind)(spec, hub.http, hub.settings.remote_timeout)


def handle(vm: Row) -> Handle:
    return Handle(vm.id, vm.ref, vm.uid, vm.labels, vm.age)


@asynccontextmanager
async def within_lease(hub: Hub) -> AsyncIterator[None]:
    """Ends a run of calls while the lease still has time to record how it went."""
    limit = (hub.settings.remote_timeout + hub.settings.lease_time) / 2
    try:
        async with asyncio.timeout(limit.total_seconds()):
            yield
    except TimeoutError:
        raise ProviderError("timed out") from None


async def confirm_gone(provider: Provider[Any]) -> None:
    """A misrouted URL says "not found" to everything, so that answer needs a healthy provider."""
    try:
        await provider.check_health()
    except ProviderError as error:
        raise ProviderError(f"answered that the VM is gone, but is not healthy: {error}") from None


async def look(provider: Provider[Any], vm: Handle) -> Machine | None:
    """None only if the VM is gone for certain."""
    if (machine := await provider.look(vm)) is None:
        await confirm_gone(provider)
    elif not is_storable(machine):
        raise ProviderError("the machine's name or unique id is too long, or is not text")
    return machine


def is_storable(machine: Machine) -> bool:
    """A name that is not would fail every batch that held it."""
    return all(storable(name, MAX_REF) == name for name in (machine.ref, machine.uid or ""))
