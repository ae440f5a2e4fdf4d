import os
from types import SimpleNamespace

import pytest
from celery.concurrency.asynpool import AsynPool
from kombu.asynchronous import Hub

from app.worker.pool import Pool


def reconnect_after_a_childs_death(pool_type):
    pool, hub, (sentinel, other_end) = object.__new__(pool_type), Hub(), os.pipe()
    child = SimpleNamespace(_popen=SimpleNamespace(sentinel=sentinel))
    try:
        pool._track_child_process(child, hub)
        assert hub.readers
        pool._untrack_child_process(child, hub)
        pool._track_child_process(child, hub)
        return hub.readers
    finally:
        os.close(sentinel), os.close(other_end)


def test_a_reconnect_passes_over_a_child_that_is_not_yet_reaped():
    assert not reconnect_after_a_childs_death(Pool)


def test_celery_still_needs_this_mended():
    with pytest.raises(ValueError, match="file descriptor is None"):
        reconnect_after_a_childs_death(AsynPool)
