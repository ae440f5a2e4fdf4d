import asyncio
import os

import pytest

from tests.support.api import ADMIN_TOKEN
from tests.support.cli import ebbtide


@pytest.fixture(autouse=True)
def _alone(monkeypatch, tmp_path):
    """No test sees the developer's own hub, settings or files."""
    for name in [name for name in os.environ if name.startswith("EBBTIDE_")]:
        monkeypatch.delenv(name)
    for name in ("XDG_CONFIG_HOME", "XDG_STATE_HOME"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli(fleet, api, monkeypatch):
    monkeypatch.setenv("EBBTIDE_URL", api.url)
    monkeypatch.setenv("EBBTIDE_TOKEN", ADMIN_TOKEN)
    return ebbtide


@pytest.fixture
async def working(fleet):
    """Runs the passes for as long as the test does."""
    stop = asyncio.Event()

    async def work():
        while not stop.is_set():
            await fleet.settle()
            await asyncio.sleep(0.05)

    worker = asyncio.create_task(work())
    yield
    stop.set()
    await worker
