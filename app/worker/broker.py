"""Kombu's connection, changed where Celery has no setting, so that an outage is soon over."""

from typing import Any

import kombu


class BrokerConnection(kombu.Connection):
    def ensure_connection(self, *args: Any, **options: Any) -> Any:
        """Tries every second. Celery's own wait grows to 30 s, and outlasts the outage by that."""
        options |= {"interval_start": 1, "interval_step": 0}
        return super().ensure_connection(*args, **options)

    def channel(self) -> Any:
        """Puts no message back as it closes: beat sends more, and trying can end the worker."""
        channel: Any = super().channel()
        channel.do_restore = False
        return channel

    def heartbeat_check(self, rate: int = 2) -> None:
        """Flower only listens, so it would never notice that its Redis has hung or vanished."""
        channel: Any = self.default_channel
        channel.client.ping()

    def info(self) -> dict[str, Any]:
        """Workers report this to Flower, and behind Sentinel these two hold passwords."""
        return {**super().info(), "alternates": [], "transport_options": {}}
