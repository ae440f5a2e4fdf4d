import socket

import psycopg
import pytest
import redis

from app.core.errors import Conflict, Unavailable
from app.local.binaries import POSTGRES_MAJOR, binaries
from app.local.ports import HOST, free_port
from app.local.servers import Postgres, Valkey
from tests.support.servers import embedded_servers


def test_commits_survive_a_crash_on_the_same_port():
    with embedded_servers(durable=True) as servers:
        with psycopg.connect(servers.database_url) as db:
            db.execute("CREATE TABLE kept AS SELECT upper('é 潮') AS word")

        servers.postgres.kill()
        servers.postgres.start()

        with psycopg.connect(servers.database_url) as db:
            row = db.execute("SELECT word, current_setting('fsync') FROM kept").fetchone()
    assert row == ("É 潮", "on")


def test_valkey_comes_back_empty(tmp_path):
    valkey = Valkey(tmp_path, free_port(), "password")
    valkey.start()
    with redis.from_url(valkey.url) as client:
        client.set("key", 1)
    valkey.kill()
    valkey.start()
    with redis.from_url(valkey.url) as client:
        assert client.get("key") is None
    valkey.stop()


def test_a_busy_port_is_refused(tmp_path):
    port = free_port()
    with socket.create_server((HOST, port)), pytest.raises(Conflict, match=f"port {port}"):
        Valkey(tmp_path, port, "password").start()


def test_data_keeps_the_major_version_that_made_it(tmp_path):
    data = tmp_path / "servers/postgres"
    data.mkdir(parents=True)
    (data / "PG_VERSION").write_text(f"{POSTGRES_MAJOR}\n")

    postgres = Postgres(tmp_path, free_port(), "password", major=POSTGRES_MAJOR + 1)

    assert postgres.programs == binaries(POSTGRES_MAJOR)


def test_a_failed_install_names_the_ways_out(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("EBBTIDE_CACHE_DIR", str(tmp_path / "file/cache"))

    with pytest.raises(Unavailable, match=r"Not a directory.*EBBTIDE_DATABASE_URL"):
        binaries()
