"""`pytest -p tests.production.postgresql_15` runs any tests on the oldest supported PostgreSQL."""

import os
from functools import partial

import pytest

from tests.support import servers

os.environ["TEST_SERVERS"] = "embedded"
servers.embedded_servers = partial(servers.embedded_servers, major=15)


@pytest.fixture(scope="session", autouse=True)
def _really_15(stores):
    assert stores.postgres.major == 15
