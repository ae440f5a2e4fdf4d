"""Targets are where tasks go."""

from datetime import timedelta
from functools import lru_cache
from typing import Annotated

import orjson
from pydantic import AfterValidator, Field

from app.config.settings import Settings
from app.core.cipher import Cipher
from app.core.fields import Line, Model, SigningSecret, Url, check_new_secret, parse_timer
from app.core.lanes import LaneKind
from app.core.pass_kinds import Pass
from app.db import schema
from app.db.database import Transaction
from app.db.resources import Resource
from app.passes import breakers

_CHECK_ACCEPTED = """
UPDATE ebbtide.tasks SET check_at = ebbtide.now() WHERE id = ANY(ARRAY(
    SELECT id FROM ebbtide.tasks WHERE target = :name AND state IN ('dispatched', 'running')
    FOR NO KEY UPDATE SKIP LOCKED
))
"""


_parsed_timer = lru_cache(parse_timer)


def _timer(text: str) -> str:
    parse_timer(text)
    return text


class Target(Model):
    url: Url
    secret: SigningSecret
    type: Line = "http"
    """Sent with each delivery as `target_type`."""
    max_in_flight: int | None = Field(None, ge=1, le=10**9)
    """Counts tasks being delivered, dispatched or running."""
    max_per_tenant: int | None = Field(None, ge=1, le=10**9)
    """The same, for each tenant."""
    batch_size: int | None = Field(None, ge=2, le=1000)
    """Sends up to this many tasks in one POST, as `{"deliveries": [...]}`."""
    heartbeat_timeout: Annotated[str, AfterValidator(_timer)] | None = None
    """Replaces the setting of that name. `off` is for executors that send no heartbeats."""

    def patience(self, settings: Settings) -> timedelta | None:
        """How long its tasks may be silent."""
        own = self.heartbeat_timeout
        return settings.heartbeat_timeout if own is None else _parsed_timer(own)


class Destination(Target):
    """Where a task goes: its target, or else its VM's executor."""

    vouched_for: bool = True
    """If not, only the VM's own token gave this address, and it may be anybody's server."""


class Targets(Resource[Target]):
    noun, table, spec_type = "target", schema.targets, Target

    async def after_put(self, tx: Transaction, name: str, old: Target | None, new: Target) -> None:
        check_new_secret(new.secret, old.secret if old else None)
        if old and (old.url, old.secret) != (new.url, new.secret):
            await self.after_delete(tx, name)
        if old and old.heartbeat_timeout != new.heartbeat_timeout:
            await tx.run(_CHECK_ACCEPTED, name=name)
        tx.wake(Pass.DELIVER)

    async def after_delete(self, tx: Transaction, name: str) -> None:
        await breakers.reset(tx, LaneKind.TARGET, name)
        tx.wake(Pass.DELIVER)


targets = Targets()

NO_ADDRESS = "ebbtide.lacks_address(t.target, v.executor, v.executor_moved_to)"
"""SQL for a task `t` and its VM `v`."""


@lru_cache(maxsize=8192)
def read_destination(stored: str, cipher: Cipher) -> Destination:
    """Reads what `ebbtide.destination` gives. Cached, so a pass may call it for each task."""
    return Destination.parse(cipher.reveal(orjson.loads(stored)))
