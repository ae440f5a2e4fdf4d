"""Providers, policies and channels: the resources that decide what happens to VMs."""

from contextlib import suppress
from typing import Any

from app.core.errors import Conflict, Invalid
from app.core.fields import check_new_secret
from app.core.lanes import LaneKind
from app.core.pass_kinds import Pass
from app.db import schema
from app.db.database import Queries, Transaction
from app.db.resources import Resource
from app.events.channels import Channel, Webhook, parse_channel
from app.lifecycle.backends import identity
from app.lifecycle.decide import evidence
from app.lifecycle.decide.analyzer import POSSIBLE_IF, Verdict, analyze, shortest_limits
from app.lifecycle.recycle import snapshots
from app.passes import breakers
from app.providers.base import ProviderSpec
from app.providers.registry import parse_spec, provider_type
from app.vms.policy import Policy


class Providers(Resource[ProviderSpec]):
    noun, table = "provider", schema.providers

    def parse(self, data: object) -> ProviderSpec:
        return parse_spec(data)

    def columns(self, spec: ProviderSpec) -> dict[str, Any]:
        return {"has_uids": provider_type(spec.kind).has_uids}

    async def after_put(
        self, tx: Transaction, name: str, old: ProviderSpec | None, new: ProviderSpec
    ) -> None:
        if old and old.kind != new.kind:
            await _refuse_if_used(tx, "provider", name, "change kind")
        if new.adopt and not provider_type(new.kind).can_list:
            raise Invalid(f"adopt: a {new.kind} provider has no listing to adopt from")
        if new.adopt and not await policies.find(tx, new.adopt.policy):
            raise Invalid.no_such("policy", new.adopt.policy, "put it first", field="adopt.policy")
        await tx.run(
            """
            UPDATE ebbtide.providers SET due_at = ebbtide.now(), fence = NULL,
                lead_from = CASE WHEN :deletes_more THEN ebbtide.now() ELSE lead_from END
            WHERE name = :name
            """,
            name=name,
            deletes_more=bool(old and _deletes_more(old, new)),
        )
        await identity.unpin_if_unused(tx, name)
        tx.wake(Pass.RECONCILE)

    async def after_delete(self, tx: Transaction, name: str) -> None:
        await _refuse_if_used(tx, "provider", name, "be deleted")
        if await tx.value("SELECT 1 FROM ebbtide.vms WHERE leaked AND provider = :n", n=name):
            raise Conflict(f"provider {name!r} has leaked VMs; recycle or forget them first")
        await breakers.reset(tx, LaneKind.PROVIDER, name)


class Policies(Resource[Policy]):
    noun, table, spec_type = "policy", schema.policies, Policy

    def columns(self, spec: Policy) -> dict[str, Any]:
        return {"debounce": spec.debounce}

    async def after_put(self, tx: Transaction, name: str, old: Policy | None, new: Policy) -> None:
        if old:
            await snapshots.follow_policy(tx, name, old.snapshot_retention, new.snapshot_retention)
        if old and new.ends_vms_sooner_than(old):
            await tx.run(
                "UPDATE ebbtide.policies SET lead_from = ebbtide.now() WHERE name = :n", n=name
            )

    async def after_delete(self, tx: Transaction, name: str) -> None:
        if name == "default":
            raise Conflict("the default policy can be changed, but not deleted")
        await _refuse_if_used(tx, "policy", name, "be deleted")
        adopter = "SELECT name FROM ebbtide.providers WHERE spec->'adopt'->>'policy' = :name"
        if provider := await tx.value(adopter, name=name):
            raise Conflict(f"provider {provider!r} adopts with policy {name!r}; change that first")

    async def made_due(self, db: Queries, name: str, new: Policy) -> int:
        """How many VMs are not due under this policy as stored, but would be under `new`."""
        with suppress(Invalid):  # One that cannot be read has kept all of its VMs.
            if (old := await self.find(db, name)) is None or not new.ends_vms_sooner_than(old):
                return 0
        count, where = 0, f"policy = :name AND {POSSIBLE_IF[Verdict.CANDIDATE]}"
        async for vms in evidence.live_pages(db, where, name=name, **shortest_limits(new)):
            count += sum(
                analyze(vm).verdict is not Verdict.CANDIDATE
                and analyze(vm.but(policy=new)).verdict is Verdict.CANDIDATE
                for vm in vms
            )
        return count


class Channels(Resource[Channel]):
    noun, table = "channel", schema.channels

    def parse(self, data: object) -> Channel:
        return parse_channel(data)

    def columns(self, spec: Channel) -> dict[str, Any]:
        return {"types": spec.types}

    async def after_put(
        self, tx: Transaction, name: str, old: Channel | None, new: Channel
    ) -> None:
        if isinstance(new, Webhook):
            check_new_secret(new.secret, old.secret if isinstance(old, Webhook) else None)
        if old != new:
            await self.after_delete(tx, name)

    async def after_delete(self, tx: Transaction, name: str) -> None:
        """Warnings that nobody has taken are sent anew, to the channels as they now are."""
        await tx.run("UPDATE ebbtide.control SET channels_changed_at = ebbtide.now()")
        await breakers.reset(tx, LaneKind.CHANNEL, name)
        tx.wake(Pass.NOTIFY)


def _deletes_more(old: ProviderSpec, new: ProviderSpec) -> bool:
    return old.mode != "enforce" == new.mode or new.trust_silence > old.trust_silence


async def _refuse_if_used(tx: Transaction, column: str, name: str, change: str) -> None:
    query = f"SELECT count(*) FROM ebbtide.vms WHERE {column} = :name AND NOT is_recycled"
    if users := await tx.value(query, name=name):
        raise Conflict(f"{column} {name!r} cannot {change} while {users} VMs use it")


providers, policies, channels = Providers(), Policies(), Channels()
