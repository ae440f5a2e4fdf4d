"""What stands around the stores in production: certificates, a pooler and sentinels."""

import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager

import pytest
import redis
from sqlalchemy import make_url

from app.local.binaries import binaries
from app.local.child import Child, scratch_folder
from app.local.ports import HOST, free_port, is_listening
from tests.support.processes import eventually

_NOT_ROOT = {"user": "nobody"} if os.geteuid() == 0 else {}


def program(name):
    path = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    return path or pytest.skip(f"needs {name}: run tests/production/install-services")


def url_with(url, **parts):
    return make_url(url).set(**parts).render_as_string(hide_password=False)


def restart_with(server, *arguments):
    """An embedded server. Of two values for a setting, the later wins."""
    server.stop()
    server._command = [*server._command, *map(str, arguments)]
    server.start()


class Certificate:
    """Self-signed, for 127.0.0.1 alone, and readable by the servers."""

    def __init__(self, folder, name):
        self.file, self.key = folder / f"{name}.crt", folder / f"{name}.key"
        command = "req -x509 -nodes -days 1 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1"
        names = ["-subj", f"/CN={name}", "-addext", f"subjectAltName=IP:{HOST}"]
        files = ["-out", self.file, "-keyout", self.key]
        openssl = binaries() / "openssl"
        subprocess.run([openssl, *command.split(), *names, *files], check=True, capture_output=True)
        if _NOT_ROOT:
            shutil.chown(self.key, **_NOT_ROOT)

    def for_valkey(self, port):
        """TLS only, and clients must show this certificate too."""
        return [
            *("--port", "0", "--tls-port", str(port), "--tls-replication", "yes"),
            *("--tls-cert-file", self.file, "--tls-key-file", self.key),
            *("--tls-ca-cert-file", self.file),
        ]

    def for_clients(self):
        files = {"ssl_ca_certs": self.file, "ssl_certfile": self.file, "ssl_keyfile": self.key}
        return {name: str(path) for name, path in files.items()}


@contextmanager
def open_folder():
    """One that a server running as `nobody` can enter."""
    with scratch_folder("ebbtide-test-") as folder:
        folder.chmod(0o755)
        yield folder


@contextmanager
def _running(name, command, folder, port, **options):
    child = Child(name, command, folder / "logs", **options)
    try:
        child.start()
        child.wait_until(lambda: is_listening(port))
        yield child
    finally:
        child.kill()


@contextmanager
def pgbouncer(database_url):
    """In transaction mode, over fewer connections than Ebbtide has. Yields its URL.

    It resets a connection after every transaction, so nothing can rely on a session by luck.
    """
    server, port = make_url(database_url), free_port()
    with open_folder() as folder:
        (folder / "users").write_text(f'"{server.username}" "{server.password}"\n')
        (folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host={HOST} port={server.port}\n"
            f"[pgbouncer]\nlisten_addr = {HOST}\nlisten_port = {port}\nunix_socket_dir =\n"
            f"auth_type = scram-sha-256\nauth_file = {folder / 'users'}\n"
            "pool_mode = transaction\ndefault_pool_size = 3\nserver_reset_query_always = 1\n"
        )
        command = [program("pgbouncer"), folder / "pgbouncer.ini"]
        with _running("pgbouncer", command, folder, port, **_NOT_ROOT):
            yield url_with(database_url, port=port)


class Sentinels:
    """A master, its replica and three sentinels, with passwords that need encoding."""

    NAME, PASSWORD, OWN_PASSWORD = "tide", "p@ss/w;rd", "s&nt+inel"

    def __init__(self, folder, certificate=None):
        self._folder, self._certificate = folder, certificate
        self.tls = certificate.for_clients() if certificate else {}
        self.master, self.replica, *self.sentinels = (free_port() for _ in range(5))
        self.processes = {}

    def __enter__(self):
        data = f'requirepass "{self.PASSWORD}"\nprimaryauth "{self.PASSWORD}"\nsave ""\n'
        data += "repl-diskless-sync-delay 0\n"
        watch = (
            f'requirepass "{self.OWN_PASSWORD}"\n'
            f"sentinel monitor {self.NAME} {HOST} {self.master} 2\n"
            f'sentinel auth-pass {self.NAME} "{self.PASSWORD}"\n'
            f"sentinel down-after-milliseconds {self.NAME} 2000\n"
            f"sentinel failover-timeout {self.NAME} 5000\n"
        )
        with ExitStack() as stack:
            stack.enter_context(self._start("server", self.master, data))
            replica = f"{data}replicaof {HOST} {self.master}\n"
            stack.enter_context(self._start("server", self.replica, replica))
            eventually(lambda: self._ask(self.master, self.PASSWORD, "ROLE")[2])
            for port in self.sentinels:
                stack.enter_context(self._start("sentinel", port, watch))
            eventually(lambda: all(map(self._knows_everyone, self.sentinels)))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def promoted(self):
        return self._state(self.sentinels[-1])["port"] == self.replica

    def _knows_everyone(self, port):
        state = self._state(port)
        return (state["num-slaves"], state["num-other-sentinels"]) == (1, 2)

    def _state(self, port):
        with self._client(port, self.OWN_PASSWORD) as sentinel:
            return sentinel.sentinel_masters()[self.NAME]

    def _ask(self, port, password, *command):
        with self._client(port, password) as client:
            return client.execute_command(*command)

    def _client(self, port, password):
        return redis.Redis(HOST, port, password=password, ssl=bool(self.tls), **self.tls)

    @contextmanager
    def _start(self, kind, port, settings):
        home = self._folder / str(port)
        home.mkdir()
        (home / "conf").write_text(f"bind {HOST}\nport {port}\ndir {home}\n{settings}")
        tls = self._certificate.for_valkey(port) if self._certificate else []
        command = [binaries() / f"valkey-{kind}", home / "conf", *tls]
        with _running(kind, command, home, port) as self.processes[port]:
            yield
