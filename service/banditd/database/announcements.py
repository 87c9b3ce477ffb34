"""Each experiment's latest summary, beside the record of what has been announced about it."""

from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import Connection, select, update

from banditd.database.tables import results


class SummaryRow(NamedTuple):
    experiment_key: int
    summary_json: str
    announcements_json: str | None


def list_summaries(connection: Connection, experiment_keys: Collection[int]) -> list[SummaryRow]:
    query = select(*results.c["experiment", "brief", "announcements_json"])
    rows = connection.execute(query.where(results.c.experiment.in_(experiment_keys)))
    return [SummaryRow._make(row) for row in rows]


def save_announcements(connection: Connection, experiment_key: int, announcements_json: str) -> None:
    statement = update(results).where(results.c.experiment == experiment_key)
    connection.execute(statement.values(announcements_json=announcements_json))
