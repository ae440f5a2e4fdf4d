"""Adds `--services`. It is a plug-in because a nested conftest.py is read too late for options."""


def pytest_addoption(parser):
    parser.addoption(
        "--services",
        action="store_true",
        help="also test providers against real services, which the tests start themselves",
    )


def pytest_collection_modifyitems(config, items):
    if not config.getoption("services"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("services")])
        items[:] = [item for item in items if not item.get_closest_marker("services")]
