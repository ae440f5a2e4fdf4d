"""Runs the migrations, and keeps processes off a schema that they do not know."""

from collections.abc import Iterator
from contextlib import contextmanager

import psycopg
import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from alembic.util import CommandError

from app.core.connections import connection_options
from app.core.database import refusing
from app.core.errors import Conflict, Invalid
from app.core.schema import SCHEMA
from app.core.settings import Settings
from app.core.shipped import shipped


@contextmanager
def alembic_config(settings: Settings) -> Iterator[Config]:
    options = connection_options(settings.database_url)
    engine = sa.create_engine(
        "postgresql+psycopg://", creator=lambda: psycopg.connect(**options), poolclass=sa.NullPool
    )
    config = Config()
    config.set_main_option("script_location", str(shipped("migrations")).replace("%", "%%"))
    try:
        with refusing(), engine.begin() as connection:
            config.attributes["connection"] = connection
            yield config
    except CommandError as error:
        raise Invalid(f"cannot migrate: {error}") from None
    except sa.exc.ProgrammingError as error:
        raise Invalid(f"cannot migrate: {error.orig}".partition("\n")[0]) from None


def upgrade(settings: Settings, revision: str = "head") -> None:
    with alembic_config(settings) as config:
        command.upgrade(config, revision)


def downgrade(settings: Settings, revision: str) -> None:
    with alembic_config(settings) as config:
        command.downgrade(config, revision)


def require_current(settings: Settings) -> None:
    with alembic_config(settings) as config:
        options = {"version_table_schema": SCHEMA}
        context = MigrationContext.configure(config.attributes["connection"], opts=options)
        found = context.get_current_revision()
        known = [script.revision for script in ScriptDirectory.from_config(config).walk_revisions()]
    if found is not None and found not in known:
        raise Conflict(
            f"the database's schema ({found}) is newer than this Ebbtide's ({known[0]}): "
            f"upgrade Ebbtide, or run `ebbtide db downgrade {known[0]}` with the newer one"
        )
    if found != known[0]:
        raise Conflict(
            f"the database's schema is {found or 'missing'} and this Ebbtide needs {known[0]}: "
            "run `ebbtide db upgrade`"
        )
