"""The log of who changed which experiment or key, and when."""

from typing import Any

from pydantic_core import from_json, to_json
from sqlalchemy import Connection, case, exists, func, insert, select

from banditd.database.tables import changes, installation
from banditd.domain.stats import LoggedChange
from banditd.runtime.clock import get_time

MAX_PAGE_DETAIL_LENGTH = 1024 * 1024
"""One change can hold 1.6 MB of payloads, so a page of whole changes would not fit in memory."""
MAX_SMALL_DETAIL_LENGTH = 4_096

_OMITTED_DETAIL = '{"omitted":"too large for this page; list the changes with a smaller limit"}'


def record_change(
    connection: Connection, actor: str, action: str, experiment_id: str | None, detail: dict[str, Any]
) -> None:
    """Log a change under the current revision. Call it at most once after each `increment_revision`."""
    connection.execute(
        insert(changes).values(
            revision=select(installation.c.revision).scalar_subquery(),
            at=get_time(),
            actor=actor,
            action=action,
            experiment_id=experiment_id,
            detail_json=to_json(detail).decode(),
        )
    )


def list_changes(
    connection: Connection, experiment_id: str | None, before_revision: int | None, limit: int
) -> list[LoggedChange]:
    """Return changes with the latest first. Beyond `MAX_PAGE_DETAIL_LENGTH`, large details are omitted."""
    latest_first = changes.c.revision.desc()
    length = func.length(changes.c.detail_json)
    preceding_length = func.sum(length).over(order_by=latest_first, rows=(None, 0)) - length
    is_omitted = (length > MAX_SMALL_DETAIL_LENGTH) & (preceding_length > MAX_PAGE_DETAIL_LENGTH)
    detail_json = case((is_omitted, _OMITTED_DETAIL), else_=changes.c.detail_json).label("detail_json")
    columns = [column for column in changes.c if column is not changes.c.detail_json]
    query = select(*columns, detail_json).order_by(latest_first).limit(limit)
    if experiment_id is not None:
        # The changes before the last deletion belong to another experiment that had the same id.
        deletions = changes.alias()
        deleted_revision = select(func.coalesce(func.max(deletions.c.revision), 0)).where(
            deletions.c.experiment_id == experiment_id, deletions.c.action == "delete"
        )
        query = query.where(
            changes.c.experiment_id == experiment_id, changes.c.revision > deleted_revision.scalar_subquery()
        )
    if before_revision is not None:
        query = query.where(changes.c.revision < before_revision)
    rows = connection.execute(query).mappings()
    return [LoggedChange.model_validate({**row, "detail": from_json(row["detail_json"])}) for row in rows]


def has_logged_action(connection: Connection, action: str) -> bool:
    return bool(connection.scalar(select(exists().where(changes.c.action == action))))


def get_last_deletion_time(connection: Connection, experiment_id: str) -> float:
    """Return when an experiment with this id was last deleted, or 0 if none was."""
    conditions = changes.c.experiment_id == experiment_id, changes.c.action == "delete"
    return connection.scalar(select(func.max(changes.c.at)).where(*conditions)) or 0.0
