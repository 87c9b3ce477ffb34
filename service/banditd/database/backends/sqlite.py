"""The SQLite backend. One thread does all the writing, and each batch is handed to it once."""

import asyncio
import sqlite3
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import orjson
from sqlalchemy import URL, Connection, Engine, Table, create_engine, event, exc

from banditd.database import tables
from banditd.database.backends.base import (
    CALL_TIMEOUT_SECONDS,
    NO_CANDIDATE,
    ClaimResult,
    Database,
    DecisionRow,
    InputRows,
    KeyQuery,
    Operation,
    ResultRows,
    WriteConflictError,
)
from banditd.database.backends.sqlite_checkpoint import (
    LockedCheckpointer,
    build_checkpoint_pragmas,
    has_wal_reset_bug,
)
from banditd.database.decisions import FIND_DECISIONS
from banditd.database.deltas import build_delta_rows
from banditd.database.exclusion import find_key_holders
from banditd.database.write_positions import SELECT_WRITE_EPOCH, STAMPED_TABLE_NAMES
from banditd.domain.deltas import ResultDelta
from banditd.errors import ConfigurationError, UnavailableError
from banditd.runtime.faults import record_fault

MAX_ROWS_PER_INSERT = 512
_PRAGMAS = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
PRAGMA fullfsync = ON;
PRAGMA secure_delete = FAST;
PRAGMA cache_size = -2048;
"""
_CLAIM_DECISIONS = KeyQuery(
    (("experiment", int), ("id", str), ("claim", str), ("may_enrol", int)),
    """
    UPDATE decisions SET claims = claims || requested.claim FROM {requested}
    WHERE decisions.experiment = requested.experiment AND decisions.id = requested.id
        AND (claims IS NOT '' OR requested.may_enrol)
    RETURNING id, variant, probability, claims
    """,
)


class SQLite(Database):
    max_concurrent_writes = 1

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.description = f"SQLite at {path}"
        self._path = path
        self._read_engine = _create_engine(path, busy_timeout_seconds=CALL_TIMEOUT_SECONDS)
        # SQLite's busy handler backs off, so a busy worker would win the lock every time and starve the
        # others. `_begin_transaction` retries at a constant interval instead.
        self._write_engine = _create_engine(path, busy_timeout_seconds=0.001)
        self._write_executor = ThreadPoolExecutor(1, "sqlite-writer")
        self._checkpointer = LockedCheckpointer(path) if has_wal_reset_bug() else None

    async def probe(self) -> None:
        if sqlite3.sqlite_version_info < (3, 35):  # RETURNING needs 3.35.
            raise ConfigurationError(
                f"this Python has SQLite {sqlite3.sqlite_version}, and banditd needs 3.35 or later;"
                " use another Python, or set BANDITD_DATABASE_URL to a Postgres"
            )
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not self._path.exists():
                self._path.touch(mode=0o600)
            self._read_engine.connect().close()
        except (OSError, exc.DatabaseError) as error:
            cause = error.orig if isinstance(error, exc.DBAPIError) else error
            error_type = UnavailableError if "locked" in str(cause) else ConfigurationError
            raise error_type(f"cannot open {self.description} (see BANDITD_DATA_DIR): {cause}") from None

    async def read[Result](
        self,
        operation: Operation[Result],
        *,
        snapshot: bool = False,
        timeout_seconds: float = CALL_TIMEOUT_SECONDS,
    ) -> Result:
        with _translate_errors():
            return await asyncio.to_thread(
                _run_transaction, self._read_engine, "BEGIN", operation, timeout_seconds
            )

    async def write[Result](
        self, operation: Operation[Result], *, timeout_seconds: float = CALL_TIMEOUT_SECONDS
    ) -> Result:
        self.raise_if_writes_blocked()
        with _translate_errors():
            result = await asyncio.get_running_loop().run_in_executor(
                self._write_executor, self._run_write, operation, timeout_seconds
            )
        for callback in self.commit_callbacks:
            callback()
        return result

    def run_cpu_bound[Result](self, function: Callable[[], Result]) -> Result:
        return function()  # Operations already run on a thread.

    async def fetch_by_keys(self, query: KeyQuery, keys: InputRows) -> ResultRows:
        # This runs on the event loop: in WAL mode a reader never waits for a lock, and a thread would
        # contend for the GIL on every row.
        with _translate_errors(), closing(self._read_engine.raw_connection()) as pooled_connection:
            driver: Any = pooled_connection.driver_connection
            rows: ResultRows = driver.execute(
                _build_key_query(query), (orjson.dumps(keys).decode(),)
            ).fetchall()
            return rows

    async def write_by_keys(self, query: KeyQuery, keys: InputRows) -> ResultRows:
        def execute_statement(connection: Connection) -> ResultRows:
            driver: Any = connection.connection.driver_connection
            rows: ResultRows = driver.execute(
                _build_key_query(query), (orjson.dumps(keys).decode(),)
            ).fetchall()
            return rows

        return await self.write(execute_statement)

    async def insert_rows(self, rows_by_table: Mapping[Table, InputRows]) -> None:
        def insert_chunks(connection: Connection) -> None:
            driver: Any = connection.connection.driver_connection
            for table, rows in rows_by_table.items():
                is_stamped = rows and table.name in STAMPED_TABLE_NAMES
                stamp = driver.execute(SELECT_WRITE_EPOCH).fetchone() if is_stamped else ()
                for start in range(0, len(rows), MAX_ROWS_PER_INSERT):
                    chunk = rows[start : start + MAX_ROWS_PER_INSERT]
                    driver.execute(_build_insert(table, len(chunk)), tuple(chain(stamp, *chunk)))

        await self.write(insert_chunks)

    async def insert_decisions(
        self, decisions: Sequence[DecisionRow], now: float, claim: str | None = None
    ) -> set[str]:
        while decisions:
            try:
                rows = [
                    (*row[:5], now, row.control_probability, claim, row.exclusion_key, row.unit_id)
                    for row in decisions
                ]
                await self.insert_rows(
                    {tables.decisions: rows, tables.deltas: _build_decision_deltas(decisions, now)}
                )
                break
            except WriteConflictError:
                stored = await self.fetch_by_keys(FIND_DECISIONS, [decision[:2] for decision in decisions])
                decisions = [decisions[index] for index, variant_index, _ in stored if variant_index is None]
                decisions = await self._drop_taken_keys(decisions)
        return {decision.id for decision in decisions}

    async def _drop_taken_keys(self, decisions: Sequence[DecisionRow]) -> list[DecisionRow]:
        """Omit each row whose exclusion key a stored decision or another of the rows has."""
        rows_by_key = {row.exclusion_key: row for row in decisions if row.exclusion_key is not None}
        holders = await find_key_holders(self, list(rows_by_key)) if rows_by_key else {}
        free_rows = [row for key, row in rows_by_key.items() if key not in holders]
        return free_rows + [row for row in decisions if row.exclusion_key is None]

    async def claim_decisions(
        self,
        decisions: Sequence[DecisionRow],
        now: float,
        claim: str,
        own_watermark: str,
        unit_digests: Mapping[str, str],
    ) -> list[ClaimResult]:
        keys = [(*row[:2], claim, row.variant_index != NO_CANDIDATE) for row in decisions]
        results = {
            row.id: ClaimResult(row.id, "absent", 0, 0)
            for row in decisions
            if row.variant_index == NO_CANDIDATE
        }
        for decision_id, variant_index, probability, claims in await self.write_by_keys(
            _CLAIM_DECISIONS, keys
        ):
            results[decision_id] = ClaimResult(
                decision_id, "assigned" if claims == claim else "claimed", variant_index, float(probability)
            )
        return list(results.values())

    async def end_abandoned_transactions(self) -> None:
        """Do nothing: a file lock is released only when its process ends, which the supervisor ensures."""

    async def close(self) -> None:
        await asyncio.to_thread(self._write_executor.shutdown)
        self._write_engine.dispose()
        self._read_engine.dispose()

    def _run_write[Result](self, operation: Operation[Result], timeout_seconds: float) -> Result:
        if (checkpointer := self._checkpointer) and checkpointer.is_checkpoint_due():
            # This is a transaction of its own, since only one that begins after a checkpoint resets the log.
            _run_transaction(
                self._write_engine,
                "BEGIN IMMEDIATE",
                lambda _: checkpointer.run_checkpoint(),
                timeout_seconds,
            )
        return _run_transaction(self._write_engine, "BEGIN IMMEDIATE", operation, timeout_seconds)


def _create_engine(path: Path, busy_timeout_seconds: float) -> Engine:
    engine = create_engine(
        URL.create("sqlite", database=str(path)),
        isolation_level="AUTOCOMMIT",
        connect_args={"timeout": CALL_TIMEOUT_SECONDS, "cached_statements": 64},
        max_overflow=-1,
        pool_use_lifo=True,
        hide_parameters=True,
    )
    pragmas = (
        f"{_PRAGMAS} {build_checkpoint_pragmas()} PRAGMA busy_timeout = {busy_timeout_seconds * 1000:.0f};"
    )
    event.listen(engine, "connect", lambda connection, _: connection.executescript(pragmas))
    return engine


def _run_transaction[Result](
    engine: Engine, begin_statement: str, operation: Operation[Result], timeout_seconds: float
) -> Result:
    # In autocommit mode SQLAlchemy sends no BEGIN, but its commit and rollback still reach the driver.
    with engine.begin() as connection:
        _begin_transaction(connection.connection.driver_connection, begin_statement, timeout_seconds)
        return operation(connection)


def _begin_transaction(driver: Any, begin_statement: str, timeout_seconds: float) -> None:
    deadline = time.monotonic() + timeout_seconds
    while not driver.in_transaction:
        try:
            driver.execute(begin_statement)
        except sqlite3.OperationalError as error:
            if not error.sqlite_errorname.startswith("SQLITE_BUSY") or time.monotonic() > deadline:
                raise


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except sqlite3.IntegrityError as error:
        if "UNIQUE" in str(error):  # The message of the trigger on `rewards` contains this word too.
            raise WriteConflictError from error
        raise
    except (exc.OperationalError, sqlite3.OperationalError) as error:
        cause = error.orig if isinstance(error, exc.DBAPIError) else error
        record_fault("ledger", "the database refused a call", cause=str(cause))
        raise UnavailableError("the database is unreachable", diagnostic=str(cause)) from error


def _build_decision_deltas(decisions: Sequence[DecisionRow], now: float) -> InputRows:
    deltas: dict[int, ResultDelta] = defaultdict(lambda: ResultDelta(decisions=[]))
    group_sizes = Counter([(row.experiment_key, *row[2:6]) for row in decisions])
    for (
        experiment_key,
        variant_index,
        segment,
        probability,
        control_probability,
    ), count in group_sizes.items():
        deltas[experiment_key]["decisions"].append(
            (now, variant_index, segment, probability, count, control_probability)
        )
    return build_delta_rows(deltas)


@cache
def _build_key_query(query: KeyQuery) -> str:
    columns = ", ".join(
        f"json_extract(value, '$[{index}]') AS {name}" for index, (name, _) in enumerate(query.key_columns)
    )
    return query.sql.format(requested=f"(SELECT {columns}, key AS position FROM json_each(?)) AS requested")


@cache
def _build_insert(table: Table, row_count: int) -> str:
    """Return the statement. For a stamped table, its first parameter is the stamp of all rows."""
    parameters = {"write_epoch": "?1"} if table.name in STAMPED_TABLE_NAMES else {}
    parameters |= {f'"{column.name}"': "?" for column in table.columns}
    placeholders = f"({','.join(parameters.values())})"
    return f"INSERT INTO {table.name} ({','.join(parameters)}) VALUES " + ",".join([placeholders] * row_count)
