import time

from celery import Celery

from app.worker.beat import Scheduler


def test_beat_sleeps_until_a_tick_is_due():
    with Celery(set_as_current=False, broker="memory://") as app:
        app.conf.beat_schedule = {"tick": {"task": "tick", "schedule": 0.03}}
        app.conf.result_expires = None
        scheduler, turns = Scheduler(app), 0
        while scheduler.schedule["tick"].total_run_count < 5:
            time.sleep(max(0, scheduler.tick()))
            turns += 1

    assert turns < 25
