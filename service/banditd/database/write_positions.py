"""Find the event rows that were committed after a `WritePosition`, whatever their timestamps say.

On Postgres a write's number is its transaction id, which every row version already has as `xmin`. A database
that has lost commits uses their ids again, so each export also commits a marker. If that has survived a
restart or a failover, all later transactions have higher ids than the export's position.

SQLite has one writer at a time, which stamps its rows in the column `write_epoch`. The stamp is the larger of
the Unix time and the stored epoch, and an export raises that epoch above all earlier stamps. The epoch
protects against a clock that is set back, and the time against a database that is set back to a backup.
"""

from sqlalchemy import ColumnElement, Connection, Table, literal_column, text

from banditd.domain.export_query import MAX_PENDING_WRITES, WritePosition

STAMPED_TABLE_NAMES = frozenset(("decisions", "rewards", "preferences"))
MAX_TRANSACTION_AGE = 2**30
"""`xmin` has 32 bits, and `age` wraps around at twice this distance."""

SELECT_WRITE_EPOCH = """
SELECT max(CAST(strftime('%s') AS INTEGER), coalesce(max(CAST(value AS INTEGER)), 0))
FROM properties WHERE name = 'write_epoch'
"""
_RAISE_WRITE_EPOCH = f"""
INSERT OR REPLACE INTO properties VALUES ('write_epoch', ({SELECT_WRITE_EPOCH}) + 1)
"""
_SELECT_STORED_EPOCH = "SELECT value FROM properties WHERE name = 'write_epoch'"
# A standby's snapshot does not list the transactions in progress.
_SELECT_SNAPSHOT = "SELECT pg_current_snapshot()::text, pg_is_in_recovery()"
_UPSERT_MARKER = text("""
INSERT INTO properties VALUES (:name, pg_current_xact_id()::text)
ON CONFLICT (name) DO UPDATE SET value = excluded.value
""")
_SELECT_MARKER = text("SELECT value, xmin::text FROM properties WHERE name = :name")


def get_write_position(connection: Connection) -> WritePosition:
    """Return a position that no write which commits from now on precedes."""
    if connection.dialect.name == "sqlite":
        return WritePosition(int(connection.exec_driver_sql(_SELECT_STORED_EPOCH).scalar() or 0))
    snapshot, is_standby = connection.exec_driver_sql(_SELECT_SNAPSHOT).one()
    oldest_id, next_id, pending_text = snapshot.split(":")
    pending_ids = tuple(map(int, filter(None, pending_text.split(","))))
    if is_standby or len(pending_ids) > MAX_PENDING_WRITES:
        return WritePosition(int(oldest_id))
    return WritePosition(int(next_id), pending_ids)


def raise_write_epoch(connection: Connection) -> None:
    """On SQLite, move the position past every committed row."""
    connection.exec_driver_sql(_RAISE_WRITE_EPOCH)


def save_marker(connection: Connection, incarnation_checksum: int) -> None:
    """On Postgres, store this transaction's id, which is at least the `next_id` of any earlier position."""
    connection.execute(_UPSERT_MARKER, {"name": f"export_marker.{incarnation_checksum}"})


def has_marker_after(connection: Connection, incarnation_checksum: int, position: WritePosition) -> bool:
    """Return whether the database still has a commit that followed `position` in that incarnation."""
    if connection.dialect.name == "sqlite":
        return False
    row = connection.execute(_SELECT_MARKER, {"name": f"export_marker.{incarnation_checksum}"}).first()
    # A dump or logical replication copies the value, but gives the row another `xmin`.
    return row is not None and int(row.value) % 2**32 == int(row.xmin) and int(row.value) >= position.next_id


def is_comparable(connection: Connection, earlier: WritePosition, current: WritePosition) -> bool:
    """Return whether `is_written_after` can still find the rows that follow `earlier`."""
    if connection.dialect.name == "sqlite":
        return True
    return 0 <= current.next_id - earlier.next_id < MAX_TRANSACTION_AGE


def is_written_after(connection: Connection, table: Table, position: WritePosition) -> ColumnElement[bool]:
    """Return a condition that holds for each row that was inserted or updated after `position`."""
    if connection.dialect.name == "sqlite":
        return literal_column(f"coalesce({table.name}.write_epoch, 0)") >= position.next_id
    pending_ids = ",".join(str(pending_id % 2**32) for pending_id in position.pending_ids)
    return literal_column(
        f"(age({table.name}.xmin) BETWEEN 0 AND age('{position.next_id % 2**32}'::xid)"
        f" OR {table.name}.xmin = ANY('{{{pending_ids}}}'::xid[]))"
    )
