"""Operations on one Postgres connection: configuring its session, and running statements within a timeout."""

from typing import Any

import asyncpg
from sqlalchemy import Connection
from sqlalchemy.engine.interfaces import IsolationLevel
from sqlalchemy.util import await_

from banditd.database.backends import postgres_sql
from banditd.database.backends.base import Operation, ResultRows
from banditd.database.backends.postgres_pool import PooledConnection
from banditd.errors import StoreAuthenticationError
from banditd.runtime.timeouts import StallTolerantTimer


class DriverConnection(asyncpg.Connection):
    async def close(self, *, timeout: float | None = None) -> None:  # noqa: ASYNC109
        self.terminate()  # A graceful close waits for the server, which may be frozen or unreachable.


async def detect_pooler(connection: DriverConnection) -> bool:
    """Return whether the connection is to a pooler, which reports a process id of its own."""
    return bool(await connection.fetchval("SELECT pg_backend_pid()") != connection.get_server_pid())


async def apply_session_settings(connection: DriverConnection, is_behind_pooler: bool) -> None:
    """Behind a pooler, session settings would leak to other clients, so the server's are only checked."""
    if not is_behind_pooler:
        await connection.execute(postgres_sql.CONFIGURE_SESSION)
    elif await connection.fetchval(f"SELECT {postgres_sql.IS_COMMIT_ASYNCHRONOUS}"):
        raise StoreAuthenticationError(
            "the database is unreachable",
            diagnostic="synchronous_commit is off, so a crash would lose counted rewards, and behind a"
            " pooler banditd cannot change that; run ALTER ROLE ... SET synchronous_commit = on",
        )


async def load_array_types(connection: DriverConnection) -> None:
    """Make asyncpg introspect the array types now, in one transaction.

    asyncpg disables JIT before its introspection query, which otherwise takes seconds. Behind a pooler, only
    a transaction keeps those two statements on the same server connection.
    """
    await connection.execute("BEGIN")
    await connection.fetch(postgres_sql.SELECT_ARRAY_TYPES)
    await connection.execute("COMMIT")


def fetch_unprepared(sql: str, parameters: tuple[object, ...], connection: Connection) -> ResultRows:
    result = connection.exec_driver_sql(sql, parameters)
    return result.all() if result.returns_rows else []


def fetch_prepared(
    sql: str, parameters: tuple[object, ...], timeout_seconds: float, pooled: PooledConnection
) -> ResultRows:
    """Run a prepared statement on the driver's connection, which takes 40% less CPU than SQLAlchemy does."""
    timer = StallTolerantTimer(timeout_seconds, pooled.driver.terminate)
    try:
        if sql not in pooled.statements:
            pooled.statements[sql] = await_(pooled.driver.prepare(sql))
        rows: ResultRows = await_(pooled.statements[sql].fetch(*parameters))
        return rows
    finally:
        timer.cancel()


def run_transaction[Result](
    isolation_level: IsolationLevel,
    operation: Operation[Result],
    timeout_seconds: float,
    pooled: PooledConnection,
) -> Result:
    connection = pooled.connection
    adapter: Any = connection.connection.dbapi_connection
    connection.dialect.set_isolation_level(adapter, isolation_level)
    # The timeout closes the socket. Cancelling the query would need a response from a frozen server.
    timer = StallTolerantTimer(timeout_seconds, pooled.driver.terminate)
    try:
        with connection.begin():
            return operation(connection)
    finally:
        timer.cancel()
