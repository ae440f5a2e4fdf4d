"""Runs `ebbtide` against the test's API: in a thread for speed, or in a real shell."""

import asyncio
import io
import json
import os
import re
import signal
import sys
from contextlib import redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

from structlog.testing import capture_logs

from app.cli.main import run

DOCS = Path(__file__).parents[2] / "docs"


@dataclass
class Ran:
    code: int
    out: str
    err: str

    def ok(self):
        assert self.code == 0, self.err
        return self.out

    @property
    def json(self):
        return json.loads(self.ok())

    def error(self, code=1):
        """The one line of a command that must fail."""
        assert (self.code, self.err.count("\n")) == (code, 1), (self.code, self.out, self.err)
        assert self.err.startswith("error: ")
        return self.err.removeprefix("error: ").strip()


class _Stream(io.TextIOWrapper):
    def __init__(self, content=b"", terminal=False):
        super().__init__(io.BytesIO(content), encoding="utf-8", write_through=True)
        self.isatty = lambda: terminal

    def written(self):
        return self.buffer.getvalue().decode()


async def ebbtide(*arguments, stdin="", terminal=False):
    """Words are split on spaces in the first argument only."""
    words = [*arguments[0].split(), *map(str, arguments[1:])]
    given = _Stream(stdin.encode() if isinstance(stdin, str) else stdin, terminal)
    out, err = _Stream(terminal=terminal), _Stream()
    with patch("sys.stdin", given), redirect_stdout(out), redirect_stderr(err), capture_logs():
        code = await asyncio.to_thread(run, words)
    return Ran(code, out.written(), err.written())


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(), re.M | re.S)


async def shell(script, **variables):
    """With the installed `ebbtide` on the path. Whatever the script leaves running is ended."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with Path("out").open("w") as out, Path("err").open("w") as err:
        process = await asyncio.create_subprocess_exec(
            *("bash", "-euo", "pipefail", "-c", script),
            env=os.environ | {"PATH": path} | variables,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=out,
            stderr=err,
            start_new_session=True,
        )
    try:
        code = await asyncio.wait_for(process.wait(), 120)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    return Ran(code, Path("out").read_text(), Path("err").read_text())
