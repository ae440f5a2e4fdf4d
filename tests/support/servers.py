"""Real PostgreSQL and Redis for tests: containers where Docker can run them, else embedded."""

import os
import secrets
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from app.local.binaries import POSTGRES_MAJOR
from app.local.child import scratch_folder
from app.local.ports import free_port
from app.local.servers import Postgres, Valkey


@dataclass
class Servers:
    database_url: str
    """A superuser's."""
    redis_url: str
    postgres: Postgres | None = None
    """Embedded servers have `start()`, `stop()` and `kill()`, and keep their ports."""
    valkey: Valkey | None = None


@contextmanager
def servers():
    """Fresh servers for this process alone. They end with it, however it ends."""
    major = int(os.environ.get("TEST_POSTGRES", POSTGRES_MAJOR))
    with ExitStack() as stack:
        yield _containers(stack, major) or stack.enter_context(embedded_servers(major=major))


@contextmanager
def embedded_servers(*, durable=False, **postgres_options):
    """With `durable`, commits wait for the disk as they do in production."""
    with scratch_folder("ebbtide-test-") as folder, ExitStack() as stack:
        password = secrets.token_hex(16)
        postgres = Postgres(folder, free_port(), password, durable=durable, **postgres_options)
        valkey = Valkey(folder, free_port(), password)
        for server in (postgres, valkey):
            stack.callback(server.stop)
            server.start()
        yield Servers(postgres.url, valkey.url, postgres, valkey)


def _containers(stack, major):
    if os.environ.get("TEST_SERVERS") == "embedded":
        return None
    import docker
    from requests import RequestException

    try:
        docker.from_env(timeout=5).ping()
        from testcontainers.community.postgres import PostgresContainer
        from testcontainers.community.redis import RedisContainer

        password = secrets.token_hex(16)
        postgres = PostgresContainer(f"postgres:{major}", password=password, driver=None)
        postgres.with_command("postgres -c fsync=off -c max_connections=300")
        stack.enter_context(postgres)
        redis = stack.enter_context(RedisContainer("redis:8", password=password))
    except (docker.errors.DockerException, RequestException):
        stack.close()
        return None
    address = f"{redis.get_container_host_ip()}:{redis.get_exposed_port(redis.port)}"
    return Servers(postgres.get_connection_url(), f"redis://:{password}@{address}/0")
