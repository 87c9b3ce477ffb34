"""The Postgres backend, on asyncpg.

A request batch is one statement, so it holds no lock after it returns.
"""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial

import asyncpg
import structlog
from sqlalchemy import URL, Connection, NullPool, Table
from sqlalchemy.engine.interfaces import IsolationLevel
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.util import await_, greenlet_spawn

from banditd.database.backends import postgres_sql
from banditd.database.backends.base import (
    CALL_TIMEOUT_SECONDS,
    ClaimResult,
    CommitInDoubtError,
    Database,
    DecisionRow,
    InputRows,
    KeyQuery,
    Operation,
    ResultRows,
)
from banditd.database.backends.postgres_connector import PostgresConnector
from banditd.database.backends.postgres_errors import (
    AUTHENTICATION_CODES,
    CONFLICT_CODES,
    DRIVER_ERRORS,
    NO_RESPONSE_CODES,
    READ_ONLY_CODE,
    get_error_code,
    translate_error,
)
from banditd.database.backends.postgres_pool import MAX_SIZE, ConnectionPool, PooledConnection
from banditd.database.backends.postgres_session import (
    DriverConnection,
    apply_session_settings,
    detect_pooler,
    fetch_prepared,
    fetch_unprepared,
    load_array_types,
    run_transaction,
)
from banditd.database.backends.postgres_sql import build_arrays
from banditd.errors import StoreAuthenticationError, UnavailableError
from banditd.runtime.faults import record_fault
from banditd.runtime.timeouts import StallTolerantTimer, apply_timeout

NEARBY_POOL_SIZE = 4
"""The connections that a worker keeps open. With a distant database it keeps the pool's maximum."""
CONNECT_TIMEOUT_SECONDS = 4.0
"""TCP, TLS and authentication take up to eight round trips, before the latency has been measured."""
SESSION_SETUP_TIMEOUT_SECONDS = 20.0
"""On the first connection, SQLAlchemy inspects the server in about 15 more round trips."""
MAX_TRANSACTION_ROUND_TRIPS = 40
"""The round trips that are added to a transaction's timeout, which is set for a nearby database."""
MAX_STATEMENT_ROUND_TRIPS = 10
"""The same for one statement, for which the driver may first have to look up types."""
PRIMARY_CHECK_INTERVAL_SECONDS = 1.0

log = structlog.get_logger(__name__)


class Postgres(Database):
    max_concurrent_writes = 2

    def __init__(self, url: URL) -> None:
        super().__init__()
        self.description = f"Postgres at {url.set(query={}).render_as_string(hide_password=True)}"
        self._is_behind_pooler = url.query.get("pgbouncer") == "true"
        self._connector = PostgresConnector(url)
        self._engine = create_async_engine(
            "postgresql+asyncpg://",
            connect_args={
                "async_creator_fn": self._open_connection,
                # An unnamed statement is sent with every use, so a pooler can run it on any connection.
                "prepared_statement_name_func": lambda: "" if self._is_behind_pooler else None,
            },
            isolation_level="AUTOCOMMIT",
            poolclass=NullPool,
            hide_parameters=True,
        ).sync_engine
        self._pool = ConnectionPool(self._open_pooled_connection)
        self._is_serving = False
        self._next_primary_check_at = 0.0

    async def probe(self) -> None:
        try:
            await self._use_connection(self._check_server, is_background=False)
        except UnavailableError:
            self._pool.discard_all()  # If the host has vanished, each of them would time out in turn.
            raise
        if not self.breaker.is_closed:
            await self._fill_pool()

    async def warm_up(self) -> None:
        self._is_serving = True
        self._pool.resize(NEARBY_POOL_SIZE)
        try:
            await self.probe()
        except UnavailableError:
            self.breaker.open_if_failed()
            raise
        await self._fill_pool()

    async def monitor_connections(self) -> None:
        self.breaker.raise_if_open()
        await self._use_connection(self._check_server, is_background=True)
        self._pool.resize(self._get_min_pool_size())
        if self.is_read_only and time.monotonic() >= self._next_primary_check_at:
            self._next_primary_check_at = time.monotonic() + PRIMARY_CHECK_INTERVAL_SECONDS
            await self._look_for_primary()

    async def read[Result](
        self,
        operation: Operation[Result],
        *,
        snapshot: bool = False,
        timeout_seconds: float = CALL_TIMEOUT_SECONDS,
    ) -> Result:
        self.breaker.raise_if_open()
        isolation_level: IsolationLevel = "REPEATABLE READ" if snapshot else "AUTOCOMMIT"
        return await self._run_operation(isolation_level, operation, timeout_seconds)

    async def write[Result](
        self, operation: Operation[Result], *, timeout_seconds: float = CALL_TIMEOUT_SECONDS
    ) -> Result:
        def run_with_server_timeouts(connection: Connection) -> Result:
            lock_seconds = self.latency.extend_timeout(timeout_seconds, MAX_TRANSACTION_ROUND_TRIPS) * 0.75
            idle_seconds = self.latency.extend_timeout(timeout_seconds / 2, 2)
            connection.exec_driver_sql(
                postgres_sql.SET_TRANSACTION_TIMEOUTS,
                (f"{lock_seconds * 1000:.0f}", f"{idle_seconds * 1000:.0f}"),
            )
            return operation(connection)

        self._raise_if_not_writable()
        self.breaker.raise_if_open()
        return await self._run_operation("READ COMMITTED", run_with_server_timeouts, timeout_seconds)

    def run_cpu_bound[Result](self, function: Callable[[], Result]) -> Result:
        return await_(asyncio.to_thread(function))

    async def fetch_by_keys(self, query: KeyQuery, keys: InputRows) -> ResultRows:
        return await self._execute_statement(postgres_sql.build_key_query(query), *build_arrays(keys))

    async def write_by_keys(self, query: KeyQuery, keys: InputRows) -> ResultRows:
        self._raise_if_not_writable()
        return await self.fetch_by_keys(query, keys)

    async def insert_rows(self, rows_by_table: Mapping[Table, InputRows]) -> None:
        self._raise_if_not_writable()
        tables = tuple(table for table, rows in rows_by_table.items() if rows)
        # Rows are sorted, so that two batches lock their keys in the same order and cannot deadlock.
        columns = (array for table in tables for array in build_arrays(sorted(rows_by_table[table])))
        await self._execute_statement(postgres_sql.build_insert(tables), *columns)

    async def insert_decisions(
        self, decisions: Sequence[DecisionRow], now: float, claim: str | None = None
    ) -> set[str]:
        [[inserted_ids]] = await self._write_decisions(postgres_sql.INSERT_DECISIONS, decisions, now, claim)
        return set(inserted_ids or ())

    async def claim_decisions(
        self,
        decisions: Sequence[DecisionRow],
        now: float,
        claim: str,
        own_watermark: str,
        unit_digests: Mapping[str, str],
    ) -> list[ClaimResult]:
        rows = await self._write_decisions(
            postgres_sql.CLAIM_DECISIONS,
            decisions,
            now,
            claim,
            own_watermark,
            [*unit_digests],
            [*unit_digests.values()],
        )
        return [ClaimResult._make(row) for row in rows]

    async def end_abandoned_transactions(self) -> None:
        for process_id, _ in await self._execute_statement(postgres_sql.END_ABANDONED_TRANSACTIONS):
            record_fault("ledger", "ended the transaction of a frozen worker", backend=process_id)

    async def close(self) -> None:
        await self._pool.close()

    def _raise_if_not_writable(self) -> None:
        self.raise_if_writes_blocked()
        if self.is_read_only:
            raise UnavailableError("the database is read-only")

    def _get_min_pool_size(self) -> int:
        return (MAX_SIZE if self.latency.is_distant else NEARBY_POOL_SIZE) if self._is_serving else 0

    async def _fill_pool(self) -> None:
        self._pool.resize(self._get_min_pool_size())
        await self._pool.wait_until_connected()

    def _check_server(self, pooled: PooledConnection) -> None:
        timer = StallTolerantTimer(CALL_TIMEOUT_SECONDS, pooled.driver.terminate)
        try:
            self._set_read_only(await_(self._query_read_only(pooled.driver)) or self.is_read_only)
        finally:
            timer.cancel()

    async def _query_read_only(self, driver: DriverConnection) -> bool:
        """Return whether the session is read-only. That takes one round trip, which is measured."""
        started_at = time.monotonic()
        command_tag = await driver.execute(postgres_sql.SELECT_IF_READ_ONLY)
        self.latency.add_sample(time.monotonic() - started_at)
        return bool(command_tag == "SELECT 1")

    async def _look_for_primary(self) -> None:
        """Connect anew, because after a failover the same host name resolves to the new primary."""
        self._pool.discard_one()  # The server may grant no additional connection.
        with suppress(*DRIVER_ERRORS, UnavailableError):
            driver = await self._open_connection()
            try:
                async with apply_timeout(CALL_TIMEOUT_SECONDS):
                    is_read_only = await self._query_read_only(driver)
            finally:
                driver.terminate()
            if not is_read_only:
                self._pool.discard_all()
                await self._fill_pool()
                self._set_read_only(False)

    def _set_read_only(self, is_read_only: bool) -> None:
        if is_read_only and not self.is_read_only:
            log.warning("the database is read-only", kind="ledger")
        elif self.is_read_only and not is_read_only:
            log.info("the database accepts writes again", kind="ledger")
        self.is_read_only = is_read_only

    async def _open_pooled_connection(self) -> PooledConnection:
        async with apply_timeout(SESSION_SETUP_TIMEOUT_SECONDS):
            connection = await greenlet_spawn(self._engine.connect)
        pooled = PooledConnection(connection, connection.connection.driver_connection)
        timeout_seconds = self.latency.extend_timeout(CALL_TIMEOUT_SECONDS, MAX_TRANSACTION_ROUND_TRIPS)
        timer = StallTolerantTimer(timeout_seconds, pooled.driver.terminate)
        try:
            if self._is_serving or self._is_behind_pooler:
                await load_array_types(pooled.driver)
            if self._is_serving:
                await greenlet_spawn(self._prepare_decision_statements, pooled)
        except BaseException:
            pooled.close()
            raise
        finally:
            timer.cancel()
        return pooled

    def _prepare_decision_statements(self, pooled: PooledConnection) -> None:
        """Prepare them now, since that takes a round trip that `choose` does not have."""
        for sql, parameters in postgres_sql.list_decision_statements():
            try:
                if self._is_behind_pooler:  # SQLAlchemy caches a statement only by running it.
                    self._fetch_rows(sql, parameters, pooled)
                else:
                    pooled.statements[sql] = await_(pooled.driver.prepare(sql))
            except DRIVER_ERRORS:
                if pooled.driver.is_closed():
                    raise  # Any other error, such as that of a read-only server, leaves it usable.
        # Preparing opens an implicit transaction, which would hold its locks until the next statement.
        await_(pooled.driver.execute("SELECT"))

    async def _open_connection(self, **_: object) -> DriverConnection:
        try:
            async with apply_timeout(
                self._connector.settings.connect_timeout_seconds or CONNECT_TIMEOUT_SECONDS
            ):
                connection = await self._connector.connect(DriverConnection)
                try:
                    await self._configure_session(connection)
                except BaseException:
                    connection.terminate()
                    raise
        except StoreAuthenticationError as error:
            self.breaker.record_failure(error.diagnostic or str(error))
            raise
        except asyncpg.PostgresError as error:
            if error.sqlstate.startswith(AUTHENTICATION_CODES):
                raise
            # Any other refusal to connect is an outage, such as a database that is closed for maintenance.
            raise ConnectionError(str(error)) from error
        return connection

    async def _configure_session(self, connection: DriverConnection) -> None:
        is_first_measurement = self.latency.seconds is None
        self._set_read_only(await self._query_read_only(connection) or self.is_read_only)
        if is_first_measurement:
            self._pool.resize(self._get_min_pool_size())
        self._is_behind_pooler |= await detect_pooler(connection)
        await apply_session_settings(connection, self._is_behind_pooler)

    async def _execute_statement(self, sql: str, *parameters: object) -> ResultRows:
        self.breaker.raise_if_open()
        return await self._use_connection(partial(self._fetch_rows, sql, parameters), is_background=False)

    async def _write_decisions(
        self, sql: str, decisions: Sequence[DecisionRow], *scalars: object
    ) -> ResultRows:
        # Concurrent statements deadlock unless they reach both unique keys in the same order.
        ordered = sorted(decisions, key=lambda row: (row.exclusion_key or 0, row.experiment_key, row.id))
        was_sent = False

        def send_statement(pooled: PooledConnection) -> ResultRows:
            nonlocal was_sent
            was_sent = True
            return self._fetch_rows(sql, (*build_arrays(ordered), *scalars), pooled)

        self._raise_if_not_writable()
        self.breaker.raise_if_open()
        try:
            return await self._use_connection(send_statement, is_background=False)
        except UnavailableError as error:
            if was_sent and get_error_code(error.__cause__).startswith(NO_RESPONSE_CODES):
                raise CommitInDoubtError(error.cause) from error
            raise

    def _fetch_rows(self, sql: str, parameters: tuple[object, ...], pooled: PooledConnection) -> ResultRows:
        timeout_seconds = self.latency.extend_timeout(CALL_TIMEOUT_SECONDS, MAX_STATEMENT_ROUND_TRIPS)
        if self._is_behind_pooler:
            return run_transaction(
                "AUTOCOMMIT",
                partial(fetch_unprepared, sql, parameters),
                timeout_seconds,
                pooled,
            )
        return fetch_prepared(sql, parameters, timeout_seconds, pooled)

    async def _run_operation[Result](
        self, isolation_level: IsolationLevel, operation: Operation[Result], timeout_seconds: float
    ) -> Result:
        timeout_seconds = self.latency.extend_timeout(timeout_seconds, MAX_TRANSACTION_ROUND_TRIPS)
        return await self._use_connection(
            partial(run_transaction, isolation_level, operation, timeout_seconds), is_background=True
        )

    async def _use_connection[Result](
        self, function: Callable[[PooledConnection], Result], *, is_background: bool
    ) -> Result:
        """Run synchronous code with a connection on the event loop, and translate the driver's errors."""
        timeout_seconds = self.latency.extend_timeout(CALL_TIMEOUT_SECONDS, MAX_TRANSACTION_ROUND_TRIPS)
        try:
            pooled = await self._pool.acquire(timeout_seconds, is_background=is_background)
            try:
                return await greenlet_spawn(function, pooled)
            except (asyncio.CancelledError, *DRIVER_ERRORS) as error:
                if get_error_code(error) not in CONFLICT_CODES:
                    pooled.driver.terminate()  # It may be in the middle of a statement or a transaction.
                raise
            finally:
                self._pool.release(pooled)
        except DRIVER_ERRORS as error:
            if get_error_code(error) == READ_ONLY_CODE:
                self._set_read_only(True)
            raise translate_error(error, self.breaker, self.description) from error
