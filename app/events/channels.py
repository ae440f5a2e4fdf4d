"""Where notifications go: a signed webhook for programs, or any Apprise service for people."""

import asyncio
import fnmatch
import logging
import re
from abc import abstractmethod
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal
from urllib.parse import quote

from pydantic import Field, field_validator
from pydantic_core import to_json

from app.core.errors import Invalid
from app.core.fields import Model, Secret, SigningSecret, Url
from app.core.http import HttpError
from app.core.hub import Hub
from app.events.log import PUBLIC_EVENTS, WARNING
from app.events.wording import for_people
from app.guest.protocol import sign

logging.getLogger("apprise").disabled = True  # It quotes URLs, and they hold credentials.

_apprise_threads = ThreadPoolExecutor(max_workers=64, thread_name_prefix="apprise")
_ONE_RECIPIENT = re.compile(r"[^\s,;\[\]<>%\\/]+")


class ChannelError(Exception):
    """The channel did not take the notification."""


class UnreachableOwnerError(ChannelError):
    """The fault is this owner's address, not the channel, and trying again will not help."""


@dataclass(frozen=True, slots=True)
class Notification:
    id: str
    type: str
    timestamp: datetime
    data: dict[str, Any]


class Channel(Model):
    kind: str
    events: tuple[str, ...] = Field(("*",), min_length=1)
    """Event types, or patterns such as `task.*`."""
    to: Literal["owner"] | None = None
    """Only events about a VM with an owner. Apprise sends them to that owner."""

    @field_validator("events")
    @classmethod
    def _known(cls, patterns: tuple[str, ...]) -> tuple[str, ...]:
        for pattern in patterns:
            if not fnmatch.filter(PUBLIC_EVENTS, pattern):
                raise ValueError(f"{pattern[:60]!r} matches none of {', '.join(PUBLIC_EVENTS)}")
        return patterns

    @property
    def types(self) -> list[str]:
        return sorted({type for p in self.events for type in fnmatch.filter(PUBLIC_EVENTS, p)})

    async def check(self) -> None:
        """Refuses a new channel on grounds that take too long to find in the event loop."""

    @abstractmethod
    async def send(self, hub: Hub, notification: Notification, now: datetime) -> None: ...


class Webhook(Channel):
    kind: Literal["webhook"]
    url: Url
    secret: SigningSecret

    async def send(self, hub: Hub, notification: Notification, now: datetime) -> None:
        payload = {name: getattr(notification, name) for name in ("type", "timestamp", "data")}
        body = to_json(payload)
        headers = sign(self.secret, notification.id, int(now.timestamp()), body)
        try:
            answer = await hub.http.request("POST", self.url, headers=headers, body=body)
        except HttpError as error:
            raise ChannelError(str(error)) from None
        if not answer.ok:
            raise ChannelError(str(answer))


class Apprise(Channel):
    kind: Literal["apprise"]
    url: Secret
    """An Apprise URL. It holds credentials, so it is never shown again."""
    events: tuple[str, ...] = Field(
        (WARNING, "vm.wake_failed", "vm.unavailable", "vm.recycled", "vm.leaked"), min_length=1
    )

    async def check(self) -> None:
        if await asyncio.to_thread(_service, self.url) is None:
            raise Invalid("url: Apprise cannot read it; write it like mailtos://user:pw@host")

    async def send(self, hub: Hub, notification: Notification, now: datetime) -> None:
        url = self._addressed(notification.data.get("owner")) if self.to else self.url
        title, body = for_people(notification.type, notification.data, hub.settings.public_url)
        sending = asyncio.get_running_loop().run_in_executor(
            _apprise_threads, _notify, url, title, body, self.to is not None
        )
        try:
            await asyncio.wait_for(sending, hub.settings.remote_timeout.total_seconds())
        except TimeoutError:
            raise ChannelError("timed out") from None

    def _addressed(self, owner: str | None) -> str:
        # Apprise would read separators as a list of recipients.
        if not owner or not _ONE_RECIPIENT.fullmatch(owner):
            raise UnreachableOwnerError(f"the owner {owner!r} is not one address or handle")
        return f"{self.url}{'&' if '?' in self.url else '?'}to={quote(owner, safe='')}"


def parse_channel(data: object) -> Channel:
    kinds: dict[str, type[Channel]] = {"webhook": Webhook, "apprise": Apprise}
    kind = data.get("kind") if isinstance(data, dict) else None
    if not isinstance(kind, str) or kind not in kinds:
        raise Invalid("kind: a channel is a webhook or apprise")
    return kinds[kind].parse(data)


def _service(url: str) -> Any:
    import apprise  # Slow to import, and most processes never need it.

    service = apprise.Apprise()
    return service if service.add(url) and len(service) == 1 else None


def _notify(url: str, title: str, body: str, to_owner: bool) -> None:
    service = _service(url)
    if to_owner and service and service[0].protocol == "mailto" and not service[0].targets:
        raise UnreachableOwnerError("the owner is not a mail address")
    if service is None or not service.notify(title=title, body=body, body_format="text"):
        raise ChannelError("the service did not take the message; check the channel's URL")
