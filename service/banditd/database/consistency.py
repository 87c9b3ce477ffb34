"""Queries for comparing an experiment's stored aggregates with its events, and for replacing them."""

from sqlalchemy import Connection, delete, select, update

from banditd.database.results import MAX_SUSPENSION_SECONDS, VariantStatsRow
from banditd.database.tables import results, variant_stats
from banditd.errors import NotFoundError


def get_stored_aggregates(connection: Connection, experiment_key: int) -> tuple[bytes | None, str]:
    """Return the serialized evidence and reward counters."""
    query = select(results.c.evidence, results.c.tally).where(results.c.experiment == experiment_key)
    row = connection.execute(query).first()
    if row is None:
        raise NotFoundError("the experiment has been deleted")
    return row.evidence, row.tally


def get_variant_stats(connection: Connection, experiment_key: int) -> dict[int, VariantStatsRow]:
    """Return the stored counts by variant index."""
    query = select(*variant_stats.c["position", *VariantStatsRow._fields])
    rows = connection.execute(query.where(variant_stats.c.experiment == experiment_key))
    return {index: VariantStatsRow(*values) for index, *values in rows}


def delete_variant_stats(connection: Connection, experiment_key: int) -> None:
    connection.execute(delete(variant_stats).where(variant_stats.c.experiment == experiment_key))


def suspend_aggregation(connection: Connection, experiment_key: int, until: float | None) -> None:
    """Make the aggregator leave the experiment's deltas in place until a time. None resumes it."""
    connection.execute(update(results).where(results.c.experiment == experiment_key).values(held_until=until))


def is_aggregation_suspended(connection: Connection, experiment_key: int, now: float) -> bool:
    is_held = results.c.held_until.between(now, now + MAX_SUSPENSION_SECONDS)
    return bool(connection.scalar(select(is_held).where(results.c.experiment == experiment_key)))
