"""PostgreSQL. A statement on `Database` commits by itself; a transaction commits as a whole.

Nothing is kept on a connection between transactions, so a pooler may stand in between. SQLAlchemy
only compiles statements here: running them through it costs four times what the driver does.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import fields
from datetime import datetime
from functools import lru_cache
from operator import itemgetter
from typing import Any, TypeAlias, TypeVar

import psycopg
import sqlalchemy as sa
from pydantic_core import from_json, to_json
from redis import RedisError
from redis.asyncio import Redis
from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg

from app.core.cipher import Cipher
from app.core.concurrency.capacity import Capacity
from app.core.errors import Invalid, Refusal, TimedOut, Unavailable
from app.core.pass_kinds import Pass
from app.db.connections import (
    LONGEST_STATEMENT_SECONDS,
    Connection,
    Pool,
    connection_options,
    run_long,
)
from app.redis.news import News
from app.redis.wakeups import Wakeups

Row: TypeAlias = Any
"""A named tuple."""
Statement: TypeAlias = str | sa.ClauseElement
Record = TypeVar("Record")

# A frozen process must not hold locks for ever. And a queue grows from nothing to millions between
# two ANALYZEs, so the planner is kept to the indexes whatever its statistics say.
_BEGIN = f"""
BEGIN ISOLATION LEVEL READ COMMITTED;
SET LOCAL statement_timeout = '{LONGEST_STATEMENT_SECONDS}s';
SET LOCAL idle_in_transaction_session_timeout = '15s'; SET LOCAL lock_timeout = '5s';
SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; SET LOCAL jit = off
"""
# A statement that meets a lock waits these seconds without its connection, so that callers who
# want one locked row cannot take the pool from everyone else.
_LOCK_PAUSES = (0.05, 0.15, 0.4, 0.8, 1.4, 1.5)
_LONGEST_VACUUM_SECONDS = 600
_REFUSALS = {f"EB{kind.status}": kind for kind in Refusal.__subclasses__()}
_TIMEOUTS = ("55P03", "57014")  # lock_not_available and query_canceled.
_LOST = psycopg.OperationalError, psycopg.errors.IdleInTransactionSessionTimeout
_DIALECT = PGDialect_psycopg(paramstyle="pyformat")  # type: ignore[no-untyped-call]


def as_json(value: object) -> str:
    """A batch for `json_to_recordset`, or a value for a JSON column."""
    return to_json(value).decode()


def as_array(values: Sequence[str] | Sequence[int]) -> str:
    """UUIDs or numbers as an SQL array. The driver would write it value by value."""
    return "{" + to_json(values).decode()[1:-1] + "}"


@contextmanager
def refusing() -> Iterator[None]:
    """Turns outages, and the refusals of our SQL functions, into errors that callers can show."""
    try:
        yield
    except (sa.exc.DBAPIError, psycopg.Error) as error:
        original: Any = getattr(error, "orig", error)
        cause = str(original).partition("\n")[0]
        state = getattr(original, "sqlstate", None)
        if state in _REFUSALS:
            facts = from_json(original.diag.message_detail)
            raise _REFUSALS[state](cause, **facts) from None
        if state in _TIMEOUTS:
            raise TimedOut(f"PostgreSQL gave up on a statement ({cause}); try again") from error
        if isinstance(original, psycopg.DataError):
            raise Invalid(f"a value cannot be stored: {cause}") from error
        if isinstance(original, _LOST):
            raise Unavailable(
                f"PostgreSQL is not available ({cause}); check the server and database_url"
            ) from error
        raise


def is_outage(error: Exception) -> bool:
    """A store is away, so a smaller batch would fare no better."""
    return isinstance(error, Unavailable | RedisError) and not isinstance(error, TimedOut)


@lru_cache(maxsize=512)
def _column_order(kind: Any, columns: tuple[str, ...]) -> Callable[[Row], Iterable[Any]]:
    wanted = tuple(field.name for field in fields(kind))
    if sorted(wanted) != sorted(columns):
        raise TypeError(f"{kind.__name__} and its query differ in {set(wanted) ^ set(columns)}")
    return iter if wanted == columns else itemgetter(*map(columns.index, wanted))


@lru_cache(maxsize=1024)
def _from_text(sql: str) -> str:
    return str(sa.text(sql).compile(dialect=_DIALECT))


async def _fetch(connection: Connection, sql: Statement, params: dict[str, Any]) -> list[Row]:
    if isinstance(sql, str):
        text = _from_text(sql)
    else:
        compiled = sql.compile(dialect=_DIALECT, compile_kwargs={"render_postcompile": True})
        text, params = str(compiled), {**(compiled.params or {})}
    async with connection.cursor() as cursor:
        await cursor.execute(text, params)
        return await cursor.fetchall() if cursor.rownumber is not None else []


class Queries:
    cipher: Cipher
    """For the secrets that it holds."""

    async def _execute(self, sql: Statement, params: dict[str, Any]) -> list[Row]:
        raise NotImplementedError

    async def all(self, sql: Statement, /, **params: Any) -> Sequence[Row]:
        with refusing():
            return await self._execute(sql, params)

    async def records(self, kind: type[Record], sql: Statement, /, **params: Any) -> list[Record]:
        """A dataclass for each row, with each field taken from the column of its name."""
        if not (rows := await self.all(sql, **params)):
            return []
        in_order = _column_order(kind, rows[0]._fields)  # type: ignore[arg-type]
        return [kind(*in_order(row)) for row in rows]

    async def run(self, sql: Statement, /, **params: Any) -> None:
        await self.all(sql, **params)

    async def first(self, sql: Statement, /, **params: Any) -> Row | None:
        return next(iter(await self.all(sql, **params)), None)

    async def one(self, sql: Statement, /, **params: Any) -> Row:
        (row,) = await self.all(sql, **params)
        return row

    async def column(self, sql: Statement, /, **params: Any) -> list[Any]:
        return [row[0] for row in await self.all(sql, **params)]

    async def value(self, sql: Statement, /, **params: Any) -> Any:
        return next(iter(await self.column(sql, **params)), None)

    async def now(self) -> datetime:
        now: datetime = await self.value("SELECT ebbtide.now()")
        return now


class Transaction(Queries):
    def __init__(self, connection: Connection, cipher: Cipher) -> None:
        self.connection, self.cipher = connection, cipher
        self.to_wake: set[Pass] = set()
        self.to_announce: list[str] = []
        self.to_tell_redis: list[Callable[[Redis], Awaitable[None]]] = []

    def wake(self, *passes: Pass) -> None:
        """Wakes these passes once this transaction has committed."""
        self.to_wake.update(passes)

    def announce(self, subjects: Iterable[str]) -> None:
        """Tells those who wait on these once this transaction has committed."""
        self.to_announce += subjects

    def after_commit(self, tell: Callable[[Redis], Awaitable[None]]) -> None:
        """For Redis's hints, which must never run ahead of the truth."""
        self.to_tell_redis.append(tell)

    async def _execute(self, sql: Statement, params: dict[str, Any]) -> list[Row]:
        return await _fetch(self.connection, sql, params)


class Database(Queries):
    def __init__(
        self, url: str, cipher: Cipher, redis: Redis, wakeups: Wakeups, news: News, connections: int
    ) -> None:
        self.cipher, self._redis, self._wakeups, self._news = cipher, redis, wakeups, news
        self._options = connection_options(url)
        self.connections = Capacity(connections, "every PostgreSQL connection is busy")
        self.pool = Pool(self._options, self.connections)
        self.impatient = _Impatient(self.pool)

    async def _execute(self, sql: Statement, params: dict[str, Any]) -> list[Row]:
        for pause in _LOCK_PAUSES:
            with suppress(psycopg.errors.LockNotAvailable):
                return await self.impatient._execute(sql, params)
            await asyncio.sleep(pause)
        return await self.impatient._execute(sql, params)

    async def vacuum(self, table: str) -> None:
        """It cannot share a transaction with the usual limits, and may need longer."""
        sql = f"VACUUM (SKIP_LOCKED, TRUNCATE false) {table}"
        with refusing():
            await run_long(self._options, sql, _LONGEST_VACUUM_SECONDS)

    @asynccontextmanager
    async def transaction(self, *, dry_run: bool = False) -> AsyncIterator[Transaction]:
        with refusing():
            async with self.pool.connection() as connection:
                await connection.execute(_BEGIN)
                tx = Transaction(connection, self.cipher)
                yield tx
                if dry_run:
                    return
                await connection.commit()
        self._wakeups.wake(*tx.to_wake)
        self._news.announce(tx.to_announce)
        for tell in tx.to_tell_redis:
            await tell(self._redis)


class _Impatient(Queries):
    """For a statement that many callers share: it gives up at the first lock that it meets."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    async def _execute(self, sql: Statement, params: dict[str, Any]) -> list[Row]:
        async with self._pool.connection() as connection:
            return await _fetch(connection, sql, params)
