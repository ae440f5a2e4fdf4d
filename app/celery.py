"""The Celery app, for `celery -A app worker|beat|flower`: one task for each kind of pass."""

import importlib
import runpy
import sys
from typing import Any

import structlog
from celery import Celery, Task, signals
from celery.app.amqp import AMQP
from kombu.exceptions import OperationalError
from redis import RedisError

from app.core import redis
from app.core.errors import Refusal
from app.core.logs import configure_logs
from app.core.passes import Pass
from app.core.settings import load_settings
from app.core.shipped import shipped
from app.core.wakeups import BEAT, LAST_SEEN
from app.worker import exporter, flower
from app.worker.broker import BrokerConnection

TICK_EXPIRES_SECONDS = 30

log = structlog.get_logger()

try:
    settings = load_settings()
except Refusal as refusal:
    sys.exit(f"error: {refusal}")

_redis = redis.connect_blocking(settings.redis_url)

AMQP.Connection = BrokerConnection
app = Celery("ebbtide")
# By path, so that another project's celeryconfig.py in the working folder is never picked up.
_config = runpy.run_path(str(shipped("celeryconfig.py")))
app.conf.update(
    {name: value for name, value in _config.items() if name.islower() and name[0] != "_"}
)
app.conf.update(redis.broker_settings(settings.redis_url))
flower.secure(settings)


def _process() -> Any:
    """Loaded late: beat and Flower run no pass, and metrics must wait for the exporter."""
    return importlib.import_module("app.worker.process")


class Tick(Task):  # type: ignore[type-arg]
    """Ticks expire by Redis's clock. By Celery's `expires`, a fast worker would drop them all."""

    def apply_async(self, *args: Any, **options: Any) -> Any:
        try:
            now, _ = _redis.time()
            _redis.hset(LAST_SEEN, BEAT, now)
            options["headers"] = {"stale_at": now + TICK_EXPIRES_SECONDS}
            return super().apply_async(*args, **options)
        except (RedisError, OperationalError) as error:
            log.warning("tick_lost", task=self.name, error=str(error))
            return None


def _register(kind: Pass) -> None:
    @app.task(name=kind.task_name, base=Tick, bind=True)
    def run(self: Tick) -> dict[str, int]:
        stale_at = getattr(self.request, "stale_at", None)
        return dict(_process().run_pass(settings, kind, stale_at))


for _kind in Pass:
    _register(_kind)


@signals.setup_logging.connect
def _log_as_json(**_: object) -> None:
    configure_logs()


@signals.celeryd_init.connect
def _prepare_worker(**_: object) -> None:
    # Here, to spare beat and Flower the 40 MiB of the SQL libraries.
    from app.core import migrate
    from app.worker import pool

    try:
        migrate.require_current(settings)
        exporter.start(settings)
    except Refusal as refusal:
        sys.exit(f"error: {refusal}")
    pool.install()
    _process().before_fork()


@signals.worker_shutting_down.connect
def _finish_what_is_in_flight(**_: object) -> None:
    _process().stop_claiming(settings)
