"""`ebbtide up`: runs the stack until it is interrupted, and tells other terminals where it is."""

import json
import os
import shlex
import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path

from rich.console import Console

from app.config.saved import saved_settings_path
from app.config.settings import Settings, configured
from app.core.errors import Invalid
from app.local.child import write_private
from app.local.data_dir import default_data_dir
from app.local.stack import Stack, interrupt_on_signals, running_stack

console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)


def up(data_dir: Path | None, port: int) -> None:
    interrupt_on_signals()
    folder = data_dir or default_data_dir()
    with (
        suppress(KeyboardInterrupt),
        running_stack(folder, port, configured(), os.environ, progress) as stack,
    ):
        save_settings(stack.settings, saved_settings_path())
        console.print("\nEbbtide is up.\n", style="bold green")
        show_addresses(stack, token=f"admin_token in {saved_settings_path()}")
        console.print(f"\nTry `{program()} status` in another terminal. Ctrl-C stops everything.")
        supervise(stack)


def program() -> str:
    """What to type for our command, which under `make` is not on the PATH."""
    beside_python = Path(sys.executable).with_name("ebbtide")
    return "ebbtide" if shutil.which("ebbtide") else shlex.quote(str(beside_python))


def progress(step: str) -> None:
    console.print(step, style="dim")


def supervise(stack: Stack) -> None:
    """Returns when interrupted."""
    with suppress(KeyboardInterrupt):
        while True:
            stack.tend(lambda news: console.print(time.strftime("%X"), news, style="yellow"))
            time.sleep(0.5)
    progress("\nStopping")


def show_addresses(stack: Stack, token: str) -> None:
    rows = {
        "Dashboard": f"{stack.url('api')}/login?code={stack.login_code()}  (logs in once)",
        "API": f"{stack.url('api')}/openapi.json",
        "Flower": f"{stack.url('flower')}  (user admin, the token as password)",
        "Metrics": f"{stack.url('api')}/metrics and {stack.url('worker')}/metrics",
        "Token": token,
        "Data": stack.data_dir,
        "Logs": stack.data_dir / "logs",
    }
    for name, value in rows.items():
        console.print(f"  {name:<11}{value}")


def save_settings(settings: Settings, path: Path) -> None:
    lines = [
        f"{name} = {json.dumps(value, ensure_ascii=False)}\n"
        for name, value in settings.stored().items()
        if name in settings.model_fields_set and value is not None
    ]
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_private(path, "# Written by `ebbtide up` at each start.\n" + "".join(lines))
    except OSError as error:
        raise Invalid(
            f"cannot write {path} ({error.strerror}): set XDG_CONFIG_HOME to a folder of your own"
        ) from None
