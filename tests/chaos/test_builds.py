"""A refactoring that moves what a broken build edits is noticed here, not at the next long run."""

import pytest

from tests.chaos import builds
from tests.chaos.promises import CHECKS


def test_every_promise_has_a_broken_build():
    promises = {promise for promise, _, _ in CHECKS} - {"Recovery"}

    assert {breakage.promise for breakage in builds.BREAKAGES} == promises


@pytest.mark.parametrize("breakage", builds.BREAKAGES, ids=lambda breakage: breakage.what)
def test_a_breakage_still_applies(breakage, tmp_path):
    builds.apply(breakage, build := builds.copy_source(tmp_path / "build"))

    for name, _, _ in breakage.edits:
        assert (build / name).read_text() != (builds.ROOT / name).read_text()
