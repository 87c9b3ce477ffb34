"""The outbox of notifications. A worker leases a row for each attempt, and holds no lock while it sends."""

import html
import secrets
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any, NamedTuple

import orjson
from sqlalchemy import Connection, Row, delete, exists, func, insert, select, update

from banditd.database.tables import notifications
from banditd.domain.notifications import MAX_RETRY_DELAY_SECONDS, Delivery, Notification
from banditd.errors import NotFoundError
from banditd.runtime.clock import FUTURE_TOLERANCE_SECONDS, get_time

LEASE_SECONDS = 20
"""The time after which another worker repeats an attempt whose outcome was never stored."""

_IS_PENDING = notifications.c.due_at.is_not(None)


class Attempt(NamedTuple):
    id: str
    experiment_id: str | None
    body_json: str
    number: int
    """Counts from 1."""


def insert_notification(connection: Connection, notification: Notification) -> str:
    """Queue a notification in the caller's transaction, and return its id."""
    notification_id, now = f"msg_{secrets.token_hex(16)}", get_time()
    connection.execute(
        insert(notifications).values(
            id=notification_id,
            experiment_id=notification.data["experiment"],
            body_json=notification.serialize(datetime.fromtimestamp(now, UTC)),
            created_at=now,
            attempt_count=0,
            due_at=now,
        )
    )
    return notification_id


def list_due_attempts(connection: Connection, limit: int) -> list[Attempt]:
    """Return the next attempts. An experiment's notifications get their first attempts in order."""
    now, earlier = get_time(), notifications.alias()
    # A time that is further ahead than any worker sets was written before the clock was set back.
    future = now + FUTURE_TOLERANCE_SECONDS
    is_due = (notifications.c.due_at <= now) | (notifications.c.due_at > future + MAX_RETRY_DELAY_SECONDS)
    is_leased = func.coalesce(notifications.c.leased_at, 0).between(now - LEASE_SECONDS, future)
    has_predecessor = exists().where(
        earlier.c.due_at.is_not(None),
        earlier.c.error.is_(None),
        earlier.c.experiment_id == notifications.c.experiment_id,
        earlier.c.created_at < notifications.c.created_at,
    )
    query = select(*notifications.c["id", "experiment_id", "body_json"], notifications.c.attempt_count + 1)
    query = query.where(_IS_PENDING, is_due, ~is_leased, ~has_predecessor)
    rows = connection.execute(query.order_by(notifications.c.due_at, notifications.c.created_at).limit(limit))
    return [Attempt._make(row) for row in rows]


def lease_attempts(connection: Connection, attempts: Iterable[Attempt]) -> list[Attempt]:
    """Return those of `attempts` that no other worker has leased since they were listed."""
    return [
        attempt
        for attempt in sorted(attempts)  # A consistent lock order prevents deadlocks.
        if connection.execute(
            update(notifications)
            .where(notifications.c.id == attempt.id, notifications.c.attempt_count == attempt.number - 1)
            .values(attempt_count=attempt.number, leased_at=get_time())
        ).rowcount
    ]


def record_success(connection: Connection, attempt: Attempt) -> None:
    values = {"delivered_at": get_time(), "due_at": None, "leased_at": None, "error": None}
    connection.execute(update(notifications).where(notifications.c.id == attempt.id).values(values))


def record_failure(connection: Connection, attempt: Attempt, error: str, delay_seconds: float | None) -> None:
    """Schedule the next attempt in `delay_seconds`, or with None, give up."""
    is_latest_attempt = (notifications.c.id == attempt.id) & (notifications.c.attempt_count == attempt.number)
    due_at = None if delay_seconds is None else get_time() + delay_seconds
    statement = update(notifications).where(is_latest_attempt, _IS_PENDING)
    connection.execute(statement.values(due_at=due_at, leased_at=None, error=error))


def schedule_retry(connection: Connection, notification_id: str) -> None:
    """Make a notification due now, unless it has been delivered."""
    statement = update(notifications).where(
        notifications.c.id == notification_id, notifications.c.delivered_at.is_(None)
    )
    connection.execute(statement.values(due_at=get_time()))


def get_delivery(connection: Connection, notification_id: str) -> Delivery:
    row = connection.execute(select(notifications).where(notifications.c.id == notification_id)).first()
    if row is None:
        raise NotFoundError(f"there is no notification {notification_id!r}")
    return _build_delivery(row)


def list_deliveries(connection: Connection, limit: int) -> list[Delivery]:
    """Return the latest notifications, the newest first."""
    query = select(notifications).order_by(notifications.c.created_at.desc()).limit(limit)
    return [_build_delivery(row) for row in connection.execute(query)]


def measure_backlog(connection: Connection) -> tuple[int, float]:
    """Return the number of pending notifications, and the age in seconds of the oldest."""
    query = select(func.count(), func.min(notifications.c.created_at)).where(_IS_PENDING)
    count, created_at = connection.execute(query).one()
    return count, max(get_time() - created_at, 0) if count else 0


def delete_settled_notifications(connection: Connection, created_before: float) -> None:
    connection.execute(delete(notifications).where(notifications.c.created_at < created_before, ~_IS_PENDING))


def _build_delivery(row: Row[Any]) -> Delivery:
    body = orjson.loads(row.body_json)
    return Delivery(
        id=row.id,
        type=body["type"],
        experiment=row.experiment_id,
        text=html.unescape(body["text"]),
        created_at=row.created_at,
        status="delivered" if row.delivered_at else "pending" if row.due_at else "failed",
        attempt_count=row.attempt_count,
        next_attempt_at=row.due_at,
        delivered_at=row.delivered_at,
        error=row.error,
    )
