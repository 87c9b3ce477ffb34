"""Delete events, for erasure, for retention, and after their experiment was deleted."""

import math
from collections.abc import Collection
from itertools import batched

from sqlalchemy import ColumnElement, Connection, Table, delete, exists, func, select, update

from banditd.database import links, tables
from banditd.database.tables import decisions, experiments, orders, rewards

MAX_IDS_PER_STATEMENT = 5_000
PURGE_CHUNK_ROWS = 500
TOMBSTONE_SECONDS = 3600
"""How long a deleted experiment's row is kept, so that events from workers with a stale catalog are purged.
"""

_REWARDS_LOCK_ID = int.from_bytes(b"rewards")
"""An advisory lock that the trigger on `rewards` takes in shared mode."""


def lock_rewards_table(connection: Connection) -> None:
    """Block reward inserts until the commit. On SQLite, every write transaction already does."""
    if connection.dialect.name == "postgresql":
        connection.execute(select(func.pg_advisory_xact_lock(_REWARDS_LOCK_ID)))


def wait_for_reward_inserts(connection: Connection) -> None:
    """Wait until the reward inserts in progress have ended, without blocking later ones until the commit."""
    if connection.dialect.name == "postgresql":
        lock = func.pg_advisory_lock(_REWARDS_LOCK_ID)
        connection.execute(select(lock, func.pg_advisory_unlock(_REWARDS_LOCK_ID)))


def delete_rewards(connection: Connection, experiment_key: int, decision_ids: Collection[str]) -> int:
    """Delete the decisions' reward entries, and orders that no entry refers to. Return the entry count."""
    return _delete_reward_entries(
        connection, (rewards.c.experiment == experiment_key) & rewards.c.decision_id.in_(decision_ids)
    )


def delete_decisions(connection: Connection, experiment_key: int, decision_ids: Collection[str]) -> None:
    connection.execute(
        delete(decisions).where(decisions.c.experiment == experiment_key, decisions.c.id.in_(decision_ids))
    )


def reduce_to_assignments(connection: Connection, experiment_key: int, decision_ids: Collection[str]) -> None:
    """Clear the time, context and unit id of decisions. Their units keep the variant, and earn no more."""
    statement = update(decisions).where(
        decisions.c.experiment == experiment_key, decisions.c.id.in_(decision_ids)
    )
    connection.execute(statement.values(decided_at=-math.inf, segment=0, unit_id=None))


def find_recently_rewarded(
    connection: Connection, experiment_key: int, decision_ids: Collection[str], since: float
) -> set[str]:
    query = select(rewards.c.decision_id).where(
        rewards.c.experiment == experiment_key,
        rewards.c.decision_id.in_(decision_ids),
        rewards.c.received_at >= since,
    )
    return set(connection.scalars(query.distinct()))


def delete_orphaned_refunds(
    connection: Connection, after_event_id: str, received_before: float, limit: int
) -> str:
    """Among the next `limit` orders, delete the old refunds whose order never arrived.

    Returns the event id to continue after, or an empty string at the end of the table.
    """
    query = select(orders.c.event_id, func.max(orders.c.received_at)).where(
        orders.c.event_id > after_event_id
    )
    rows = connection.execute(
        query.group_by(orders.c.event_id).order_by(orders.c.event_id).limit(limit)
    ).all()
    if expired_ids := [event_id for event_id, received_at in rows if received_at < received_before]:
        lock_rewards_table(connection)
        _delete_unreferenced_orders(connection, expired_ids)
    return rows[-1][0] if len(rows) == limit else ""


def list_deleted_experiments(connection: Connection) -> list[tuple[int, float]]:
    """Return the key and the deletion time of each deleted experiment that still has a row."""
    query = select(experiments.c.experiment, experiments.c.deleted_at).where(experiments.c.id.is_(None))
    return [(key, deleted_at) for key, deleted_at in connection.execute(query)]


def purge_chunk(connection: Connection, experiment_key: int, deleted_at: float, now: float) -> bool:
    """Delete a bounded number of a deleted experiment's rows, and return whether more may remain."""
    tombstone = select(experiments.c.experiment).where(experiments.c.experiment == experiment_key)
    if connection.scalar(tombstone.with_for_update(skip_locked=True)) is None:
        return False  # Another worker is purging it.
    if connection.scalar(select(exists().where(rewards.c.experiment == experiment_key))):
        chunk, _ = _find_first_chunk(connection, rewards, experiment_key)
        lock_rewards_table(connection)
        _delete_reward_entries(connection, chunk)
        return True
    if links.purge_decision_links(connection, experiment_key, PURGE_CHUNK_ROWS):
        return True
    for table in (decisions, tables.rankings, tables.history):
        chunk, is_last = _find_first_chunk(connection, table, experiment_key)
        connection.execute(delete(table).where(chunk))
        if not is_last:
            return True
    for table in (tables.baselines, tables.currencies, tables.deltas):
        connection.execute(delete(table).where(table.c.experiment == experiment_key))
    if now - deleted_at > TOMBSTONE_SECONDS:
        connection.execute(delete(experiments).where(experiments.c.experiment == experiment_key))
    return False


def _find_first_chunk(
    connection: Connection, table: Table, experiment_key: int
) -> tuple[ColumnElement[bool], bool]:
    """Return the condition for an experiment's first rows, and whether they are all of its rows.

    It is a range of the primary key. A list of ids can be planned as a filter on all the experiment's rows.
    """
    of_experiment, id_column = table.c.experiment == experiment_key, table.primary_key.columns[1]
    query = select(id_column).where(of_experiment).order_by(id_column)
    last_id = connection.scalar(query.offset(PURGE_CHUNK_ROWS - 1).limit(1))
    return (of_experiment, True) if last_id is None else (of_experiment & (id_column <= last_id), False)


def _delete_reward_entries(connection: Connection, condition: ColumnElement[bool]) -> int:
    event_ids = list(connection.scalars(delete(rewards).where(condition).returning(rewards.c.event_id)))
    for chunk in batched(sorted(set(event_ids) - {None}), MAX_IDS_PER_STATEMENT, strict=False):
        _delete_unreferenced_orders(connection, chunk)
    return len(event_ids)


def _delete_unreferenced_orders(connection: Connection, event_ids: Collection[str]) -> None:
    """Delete each order's rows, under all its linked ids, unless an entry counts it under one of them."""
    is_link = (orders.c.kind == "link") & orders.c.event_id.in_(event_ids)
    links = connection.execute(select(orders.c.event_id, orders.c.refund_id).where(is_link)).all()
    linked_ids = {linked_id for link in links for linked_id in link}
    counted = select(rewards.c.event_id).where(rewards.c.event_id.in_(linked_ids), rewards.c.type == "amount")
    counted_ids = set(connection.scalars(counted)) if links else set()
    kept_ids = {linked_id for link in links if counted_ids.intersection(link) for linked_id in link}
    is_referenced = exists().where(rewards.c.event_id == orders.c.event_id, rewards.c.type == "amount")
    connection.execute(
        delete(orders).where(orders.c.event_id.in_({*event_ids, *linked_ids} - kept_ids), ~is_referenced)
    )
