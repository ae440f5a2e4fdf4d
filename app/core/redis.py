"""Reaching Redis or Valkey, for our own keys and as Celery's broker. No call waits for long."""

from typing import Any

import redis
import redis.asyncio

_TIMEOUTS: dict[str, Any] = {"socket_timeout": 1.5, "socket_connect_timeout": 1}


def check_url(url: str) -> str:
    if url.partition("://")[0] not in ("redis", "rediss"):
        raise ValueError("write a URL like redis://:password@host:6379/0")
    return url


def connect(url: str) -> redis.asyncio.Redis:
    pool = redis.asyncio.BlockingConnectionPool.from_url(
        url, decode_responses=True, timeout=1, **_TIMEOUTS
    )
    return redis.asyncio.Redis.from_pool(pool)


def connect_blocking(url: str) -> redis.Redis:
    """For beat, which has no event loop."""
    return redis.Redis.from_url(url, **_TIMEOUTS)


def broker_settings(url: str) -> dict[str, Any]:
    """What Celery's senders and workers must agree on."""
    timeouts = {"socket_timeout": 3, "socket_connect_timeout": 3, "socket_keepalive": True}
    return {
        "broker_url": url,
        "broker_transport_options": timeouts | {"health_check_interval": 5},
        "broker_use_ssl": url.startswith("rediss:")
        and {"ssl_cert_reqs": "required", "ssl_check_hostname": True},
        "task_default_queue": "ebbtide",
        "task_publish_retry": False,
    }
