"""The whole hub on one machine: started in order, kept running, and stopped in reverse."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from app.config.settings import Settings
from app.core.errors import Refusal, Unavailable
from app.local.child import Child
from app.local.data_dir import DataDir, open_data_dir
from app.local.ports import HOST, is_listening, require_free
from app.local.servers import Postgres, Server, Valkey

PYTHON = (sys.executable, "-P")  # -P: the current folder may hold another package named `app`.
_RESTART_PAUSE = 3.0
# The API takes about a third of what a task costs, and the rest runs on the same cores.
_API_PROCESSES = min(max((os.cpu_count() or 1) // 3, 1), 4)


@dataclass
class Stack:
    settings: Settings
    data_dir: Path
    ports: dict[str, int]
    children: dict[str, Child]
    environment: Mapping[str, str]
    _next_restart: dict[str, float] = field(default_factory=dict)

    def url(self, name: str) -> str:
        return f"http://{HOST}:{self.ports[name]}"

    def login_code(self) -> str:
        command = [*PYTHON, "-m", "app.local.login_code"]
        return subprocess.check_output(command, env=self.environment, text=True).strip()

    def tend(self, say: Callable[[str], object]) -> None:
        """Restarts whatever has died, pausing between tries, and keeps the logs bounded."""
        for name, child in self.children.items():
            child.trim_log()
            if child.running or time.monotonic() < self._next_restart.get(name, 0):
                continue
            code = child.exit_code or 0
            why = f"was killed by signal {-code}" if code < 0 else f"exited: {child.last_words()}"
            say(f"Restarting {name}, which {why}")
            try:
                child.start()
            except (Refusal, OSError) as error:
                say(f"Could not restart {name}, and will try again: {error}")
            self._next_restart[name] = time.monotonic() + _RESTART_PAUSE


@contextmanager
def running_stack(
    folder: Path,
    port: int,
    chosen: Mapping[str, Any],
    environment: Mapping[str, str],
    progress: Callable[[str], object],
) -> Iterator[Stack]:
    """`chosen` is the settings that `environment` gives the children; the rest are generated."""
    with open_data_dir(folder) as data, ExitStack() as started:
        require_free(port, "stop what is using it, or pass another --port")
        servers = _servers(data, port, chosen)
        ports = {"api": port, "flower": data.port("flower", port + 1)}
        generated = {name: server.url for name, server in servers.items()} | {
            "admin_token": data.state.admin_token,
            "public_url": f"http://{HOST}:{port}",
            "public_url_generated": str("public_url" not in chosen),
            "metrics_port": str(data.port("metrics", port + 2)),
        }
        if "secret_key" not in chosen:
            generated["secret_key"] = data.secret_key()
        settings = Settings.parse(generated | dict(chosen))
        assert settings.metrics_port
        ports["worker"] = settings.metrics_port
        require_free(settings.metrics_port, "stop what is using it, or change metrics_port")
        added = {f"EBBTIDE_{k.upper()}": v for k, v in generated.items() if k not in chosen}
        # A killed child cannot tidy up after itself.
        environment = {**environment, **added, "TMPDIR": str(data.emptied("ebbtide-tmp"))}
        command = partial(_command, data, environment)

        for server in servers.values():
            progress(f"Starting {server.name}")
            started.callback(server.stop)
            server.start()

        progress("Migrating the database")
        _run_to_end(command("db", "upgrade"), started)
        if isinstance(postgres := servers.get("database_url"), Postgres):
            if data.is_copy(postgres.data):
                progress(
                    "Pausing, since this data folder is a copy: check `vm scan`, then `resume`"
                )
                _run_to_end(command("db", "restored"), started)
            data.mark_as_original(postgres.data)

        progress("Starting the API, a worker, beat and Flower")
        services = [
            command("api", "--host", HOST, "--port", str(port), f"--processes={_API_PROCESSES}"),
            command("worker"),
            command("beat"),
            command("flower", f"--port={ports['flower']}"),
        ]
        started.callback(stop_all, services)
        for service in services:
            service.start()
        for service in services:
            if service.name in ports:
                service.wait_until(partial(is_listening, ports[service.name]))
        children = {child.name: child for child in (*servers.values(), *services)}
        yield Stack(settings, data.path, ports, children, environment)


def stop_all(children: list[Child]) -> None:
    with ExitStack() as stops:
        for child in children:
            stops.callback(child.stop)
            child.ask_to_stop()


def interrupt_on_signals() -> None:
    """SIGTERM and a closed terminal stop things as Ctrl-C does. `nohup` is respected."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)


def _run_to_end(child: Child, started: ExitStack) -> None:
    started.callback(child.stop)
    child.start()
    child.wait()
    child.kill()
    if child.exit_code:
        raise Unavailable(child.last_words().removeprefix("error: "))


def _servers(data: DataDir, port: int, chosen: Mapping[str, Any]) -> dict[str, Server]:
    """By the setting that each one stands in for."""
    servers: dict[str, Server] = {}
    state, locks = data.state, [data.children_lock]
    if "database_url" not in chosen:
        servers["database_url"] = Postgres(
            data.path, data.port("postgres", port + 3), state.postgres_password, locks=locks
        )
    if "redis_url" not in chosen:
        servers["redis_url"] = Valkey(
            data.path, data.port("valkey", port + 4), state.valkey_password, locks=locks
        )
    return servers


def _command(data: DataDir, environment: Mapping[str, str], name: str, *arguments: str) -> Child:
    command = [*PYTHON, "-m", "app", name, *arguments]
    return Child(name, command, data.path / "logs", locks=[data.children_lock], env=environment)
