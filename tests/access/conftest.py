import pytest


@pytest.fixture
def mint(fleet):
    """Makes a token, and returns the secret itself."""

    async def make(name, **wanted):
        return (await fleet.post("tokens", name=name, **wanted))["token"]

    return make
