"""Embedded PostgreSQL and Valkey: on loopback, behind a password, and never as root.

Each keeps its port, so it can be stopped or killed and started again under its clients.
"""

import os
import pwd
import shutil
import signal
import subprocess
import sys
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from app.core.errors import Unavailable
from app.local.binaries import POSTGRES_MAJOR, binaries
from app.local.child import Child, write_private
from app.local.ports import HOST, is_listening, require_free


class _Home:
    """The servers' folder. Under root they run as `nobody`, who may be barred from its parents."""

    def __init__(self, folder: Path) -> None:
        self.path = self.as_seen = folder.absolute() / "servers"
        self.path.mkdir(parents=True, exist_ok=True)
        self.path.chmod(0o711)
        self._owner = (-1, -1)
        self.options: dict[str, Any] = {"cwd": "/", "env": {"LC_ALL": "C", "TZ": "UTC"}}
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            self._owner = (nobody.pw_uid, nobody.pw_gid)
            self.options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            if sys.platform == "linux":  # An open folder is reached without passing its parents.
                descriptor = os.open(self.path, os.O_RDONLY)
                weakref.finalize(self, os.close, descriptor)
                self.as_seen = Path(f"/proc/self/fd/{descriptor}")
                self.options["pass_fds"] = [descriptor]

    def folder(self, name: str) -> Path:
        (self.path / name).mkdir(mode=0o700, exist_ok=True)
        return self._hand_over(name)

    def file(self, name: str, text: str) -> Path:
        write_private(self.path / name, text)
        return self._hand_over(name)

    def _hand_over(self, name: str) -> Path:
        os.chown(self.path / name, *self._owner)
        return self.as_seen / name


class Server(Child):
    url: str
    port: int

    def start(self) -> None:
        """Returns once the server takes connections."""
        self.kill()
        require_free(self.port, f"{self.name} needs it; stop what is using it")
        try:
            self._prepare()
            super().start()
        except PermissionError as error:
            raise Unavailable(
                f"cannot run {error.filename}: set EBBTIDE_CACHE_DIR to a folder that allows "
                "programs and, under root, that the user `nobody` can reach"
            ) from None
        self.wait_until(self._ready)

    def _prepare(self) -> None:
        pass

    def _ready(self) -> bool:
        return is_listening(self.port)


class Postgres(Server):
    def __init__(
        self,
        folder: Path,
        port: int,
        password: str,
        *,
        durable: bool = True,
        major: int = POSTGRES_MAJOR,
        locks: Sequence[int] = (),
    ) -> None:
        self.port = port
        self.url = f"postgresql://ebbtide:{password}@{HOST}:{port}/postgres"
        self._home = home = _Home(folder)
        self._password = password
        self._durable = durable
        self.data = home.path / "postgres"
        self.major = int((self.data / "PG_VERSION").read_text()) if self.data.exists() else major
        self.programs = binaries(self.major)
        settings = {
            "listen_addresses": HOST,
            "port": port,
            "unix_socket_directories": "",
            "max_connections": 300,
            "fsync": durable,
            "full_page_writes": durable,
        }
        command: list[str | Path] = [self.programs / "postgres", "-D", home.as_seen / "postgres"]
        command += [f"--{name}={value}" for name, value in settings.items()]
        stop = signal.SIGINT  # SIGTERM would wait for every client to leave.
        logs = folder / "logs"
        super().__init__("postgres", command, logs, stop_signal=stop, locks=locks, **home.options)

    def _prepare(self) -> None:
        if self.data.exists():
            return
        draft = self._home.path / "postgres.new"  # So that half a database is never started.
        shutil.rmtree(draft, ignore_errors=True)
        command: list[str | Path] = [
            self.programs / "initdb",
            f"--pgdata={self._home.folder(draft.name)}",
            f"--pwfile={self._home.file('password', self._password)}",
            *("--username=ebbtide", "--auth=scram-sha-256", "--encoding=UTF8", "--locale=C"),
            *(["--locale-provider=builtin", "--builtin-locale=C.UTF-8"] * (self.major >= 17)),
            *([] if self._durable else ["--no-sync"]),
        ]
        initdb = Child("initdb", command, self.log.parent, locks=self._locks, **self._home.options)
        try:
            initdb.start()
            initdb.wait()
        finally:
            initdb.kill()
            (self._home.path / "password").unlink()
        if initdb.exit_code:
            raise Unavailable(f"cannot create the database: {initdb.last_words()}")
        draft.rename(self.data)

    def _ready(self) -> bool:
        check = [str(self.programs / "pg_isready"), "-q", "-h", HOST, "-p", str(self.port)]
        return super()._ready() and not subprocess.call([*check, "-U", "ebbtide"], env={})


class Valkey(Server):
    """Saves nothing unless told to: all that it holds is rebuilt from PostgreSQL."""

    def __init__(
        self,
        folder: Path,
        port: int,
        password: str,
        *,
        locks: Sequence[int] = (),
    ) -> None:
        self.port = port
        self.url = f"redis://:{password}@{HOST}:{port}/0"
        self._home = home = _Home(folder)
        self.data = home.path / "valkey"
        command: list[str | Path] = [
            binaries() / "valkey-server",
            home.file("valkey.conf", f"requirepass {password}\n"),
            *("--dir", home.folder("valkey"), "--save", ""),
            *("--bind", HOST, "--port", str(port)),
        ]
        super().__init__("valkey", command, folder / "logs", locks=locks, **home.options)
