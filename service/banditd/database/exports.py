"""Read the pages of an export. Each query covers a bounded range of a primary key."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Column, ColumnElement, Connection, Table, func, or_, select, tuple_

from banditd.database.events import ENTRY_ORDER, IS_COUNTED, JOIN_DECISION, stream_rows
from banditd.database.tables import decisions, rankings, rewards
from banditd.database.write_positions import is_written_after
from banditd.domain.export_query import WritePosition

ROWS_PER_RANGE = 20_000
"""Bounds the time of a query whose filter matches few rows."""

_DECISION_COLUMNS = decisions.c["decided_at", "variant", "segment", "probability", "unit_id"]


class RowFilter(NamedTuple):
    experiment_key: int
    since: float | None = None
    written_after: WritePosition | None = None
    newly_closed: tuple[float, float] | None = None
    """With `written_after`, the range of decision times whose reward window has closed since."""


class IdRange(NamedTuple):
    after_id: str
    last_id: str | None
    """None for a range that extends to the end of the table."""


def find_next_range(connection: Connection, table: Table, experiment_key: int, after_id: str) -> IdRange:
    id_column = table.primary_key.columns[1]
    query = select(id_column).where(table.c.experiment == experiment_key, id_column > after_id)
    return IdRange(after_id, connection.scalar(query.order_by(id_column).offset(ROWS_PER_RANGE - 1).limit(1)))


def list_decisions(
    connection: Connection, row_filter: RowFilter, id_range: IdRange, goals: Sequence[str], limit: int
) -> Sequence[Any]:
    """Return decisions in id order. A closed window, a refund or an entry for one of `goals` changes one."""
    conditions = [
        IS_COUNTED,
        *_build_conditions(decisions.c.id, decisions.c.decided_at, row_filter, id_range),
    ]
    if (position := row_filter.written_after) and row_filter.newly_closed:
        rewarded_ids = select(rewards.c.decision_id).where(
            *_build_conditions(rewards.c.decision_id, None, row_filter, id_range),
            rewards.c.goal.in_(goals) | (rewards.c.type == "refund"),
            is_written_after(connection, rewards, position),
        )
        start, end = row_filter.newly_closed
        conditions.append(
            or_(
                is_written_after(connection, decisions, position),
                (decisions.c.decided_at >= start) & (decisions.c.decided_at < end),
                decisions.c.id.in_(rewarded_ids),
            )
        )
    query = select(decisions.c.id, *_DECISION_COLUMNS).where(*conditions)
    return connection.execute(query.order_by(decisions.c.id).limit(limit)).all()


def get_balances(
    connection: Connection, experiment_key: int, goal: str, first_id: str, last_id: str
) -> dict[str, tuple[float, bool]]:
    """Return (net total, converted) for each rewarded decision in an inclusive range of ids."""
    query = select(*rewards.c["decision_id", "total", "converted"]).where(
        rewards.c.experiment == experiment_key,
        rewards.c.goal == goal,
        rewards.c.decision_id >= first_id,
        rewards.c.decision_id <= last_id,
    )
    chunks = stream_rows(connection, query.order_by(*ENTRY_ORDER))
    return {decision_id: (total, converted) for rows in chunks for decision_id, total, converted in rows}


def list_goal_entries(
    connection: Connection, experiment_key: int, goals: Sequence[str], first_id: str, last_id: str
) -> Iterator[Any]:
    """Yield the entries of `goals`, and all refunds, of an inclusive range of decision ids, in order."""
    sent_value = func.coalesce(rewards.c.original_value, rewards.c.value).label("sent_value")
    query = select(*rewards.c["decision_id", "goal", "type", "total", "converted", "occurred_at"], sent_value)
    query = query.where(
        rewards.c.experiment == experiment_key,
        rewards.c.decision_id >= first_id,
        rewards.c.decision_id <= last_id,
        rewards.c.goal.in_(goals) | (rewards.c.type == "refund"),
    )
    for rows in stream_rows(connection, query.order_by(*ENTRY_ORDER)):
        yield from rows


def list_reward_entries(
    connection: Connection,
    row_filter: RowFilter,
    id_range: IdRange,
    after_key: tuple[str, str, int] | None,
    limit: int,
) -> Sequence[Any]:
    """Return entries in (decision id, goal, sequence) order, each joined with its decision."""
    conditions = _build_conditions(rewards.c.decision_id, rewards.c.received_at, row_filter, id_range)
    if after_key:
        conditions[0] = tuple_(*ENTRY_ORDER) > tuple_(*after_key)
    if row_filter.written_after:
        conditions.append(is_written_after(connection, rewards, row_filter.written_after))
    query = select(rewards, *_DECISION_COLUMNS).join(decisions, JOIN_DECISION).where(*conditions)
    return connection.execute(query.order_by(*ENTRY_ORDER).limit(limit)).all()


def list_rankings(
    connection: Connection, row_filter: RowFilter, id_range: IdRange, limit: int
) -> Sequence[Any]:
    conditions = _build_conditions(rankings.c.event_id, rankings.c.received_at, row_filter, id_range)
    if row_filter.written_after:
        conditions.append(is_written_after(connection, rankings, row_filter.written_after))
    query = select(rankings).where(*conditions)
    return connection.execute(query.order_by(rankings.c.event_id).limit(limit)).all()


def _build_conditions(
    id_column: Column[Any], time_column: Column[Any] | None, row_filter: RowFilter, id_range: IdRange
) -> list[ColumnElement[bool]]:
    """Return the conditions on the experiment, the range and the time. The first is the range's start."""
    conditions = [id_column > id_range.after_id, id_column.table.c.experiment == row_filter.experiment_key]
    if id_range.last_id is not None:
        conditions.append(id_column <= id_range.last_id)
    if time_column is not None and row_filter.since is not None:
        conditions.append(time_column >= row_filter.since)
    return conditions
