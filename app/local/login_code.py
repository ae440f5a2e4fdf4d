"""Prints a code that logs the admin in once.

It is a program of its own, or `up` would hold the SQL libraries in memory for as long as it runs.
"""

import asyncio

from app.access import logins
from app.config.settings import load_settings
from app.hub import open_hub


async def _issue() -> str:
    async with open_hub(load_settings()) as hub:
        return await logins.issue(hub, "link", "admin")


if __name__ == "__main__":
    print(asyncio.run(_issue()))
