"""Each experiment's stored results: evidence, counts and Q values, weights and report."""

from collections.abc import Collection, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import orjson
from sqlalchemy import (
    Boolean,
    ColumnElement,
    Connection,
    bindparam,
    case,
    exists,
    func,
    insert,
    select,
    update,
)

from banditd.database import evidence_log
from banditd.database.deltas import consume_joined_deltas
from banditd.database.history import HistoryPoint, save_points
from banditd.database.tables import deltas, experiments, results, variant_stats
from banditd.database.upsert import build_upsert
from banditd.domain.runs import RUN_SEPARATOR
from banditd.runtime.clock import FUTURE_TOLERANCE_SECONDS, get_time

MAX_SUSPENSION_SECONDS = 30
"""A suspension that ends later than this was written before the clock was set back."""


class WriteSchedule(NamedTuple):
    """The Unix times from which new weights and a new report may be stored."""

    weights_due_at: float = 0.0
    report_due_at: float = 0.0


class AggregationInput(NamedTuple):
    experiment_key: int
    version: int
    definition: str
    evidence: bytes | None
    counters_json: str
    conclusion_json: str | None
    aggregated_at: float
    schedule: WriteSchedule
    log_entries: list[str]
    """What `evidence` does not include yet."""
    deltas_json: str
    """A JSON array of `ResultDelta`."""


class VariantStatsRow(NamedTuple):
    """The field names are column names, and keys of the snapshots in Redis."""

    variant: str
    count: int  # type: ignore[assignment]
    conversions: int
    reward_sum: float
    q: float


class AggregatesRow(NamedTuple):
    experiment_key: int
    experiment_id: str
    evidence: bytes | None
    counters_json: str
    variants: list[VariantStatsRow]
    schedule: WriteSchedule = WriteSchedule()
    keeps_evidence: bool = False
    """Whether the stored evidence and its log stay. Otherwise `evidence` replaces both."""
    log_entry: tuple[int, str] | None = None
    """The version and JSON of an entry to append to the log."""


class StoredReport(NamedTuple):
    report_json: str
    summary_json: str
    history_point: HistoryPoint
    conclusion_json: str | None


class ModelUpdate(NamedTuple):
    experiment_key: int
    source_version: int
    """The version of the aggregates that it was computed from."""
    weights_json: str
    report: StoredReport | None
    """None if the stored report is kept."""
    schedule: WriteSchedule
    stale_at: float | None
    """When the next update is needed, even if no event arrives."""
    is_report_complete: bool = True
    """If False, the report is stored as out of date, so that a request for results computes a new one."""


def insert_empty_results(connection: Connection, experiment_key: int) -> None:
    connection.execute(
        insert(results).values(
            experiment=experiment_key,
            version=0,
            tally="{}",
            folded_at=0,
            weights="[]",
            report="{}",
            brief="{}",
            report_version=0,
            computed_at=0,
        )
    )


def list_experiments_with_deltas(connection: Connection, aggregated_before: float, now: float) -> list[int]:
    """Return the experiments that have deltas, and no aggregation between `aggregated_before` and `now`."""
    is_due = ~results.c.folded_at.between(aggregated_before, now + 1)
    return list(connection.scalars(select(results.c.experiment).where(is_due, _has_deltas(connection))))


def list_stale_experiments(connection: Connection, now: float) -> list[int]:
    """Return the experiments that need a model update, the longest overdue first."""
    query = select(results.c.experiment).where(_is_report_expired(now))
    return list(connection.scalars(query.order_by(results.c.stale_at)))


def lock_results(connection: Connection, experiment_keys: Collection[int], *, wait: bool) -> list[int]:
    """Lock result rows until the commit, and return their keys. Without `wait`, locked rows are skipped."""
    query = select(results.c.experiment).where(results.c.experiment.in_(experiment_keys))
    return list(
        connection.scalars(query.order_by(results.c.experiment).with_for_update(skip_locked=not wait))
    )


def lock_and_consume_deltas(
    connection: Connection, experiment_keys: Collection[int], *, wait: bool
) -> list[AggregationInput]:
    """Lock result rows, delete their deltas, and return both.

    Deltas are deleted rather than tracked by a high-water mark, which would skip a row that commits late.
    """
    locked_keys = lock_results(connection, experiment_keys, wait=wait)
    is_locked = results.c.experiment.in_(locked_keys)
    now = get_time()
    is_not_under_repair = ~func.coalesce(results.c.held_until, 0).between(now, now + MAX_SUSPENSION_SECONDS)
    consumable_keys = select(results.c.experiment).where(is_locked, is_not_under_repair)
    joined_deltas = consume_joined_deltas(connection, deltas.c.experiment.in_(consumable_keys))
    log_entries = evidence_log.list_entries(connection, locked_keys)
    rows = connection.execute(
        select(
            *results.c["experiment", "version"],
            experiments.c.definition,
            *results.c["evidence", "tally", "conclusion", "folded_at", *WriteSchedule._fields],
        )
        .join(experiments, experiments.c.experiment == results.c.experiment)
        .where(is_locked)
    )
    return [
        AggregationInput._make(
            (
                *row[:-2],
                WriteSchedule(*row[-2:]),
                log_entries[row.experiment],
                f"[{joined_deltas.get(row.experiment, '')}]",
            )
        )
        for row in rows
    ]


def save_aggregates(
    connection: Connection, rows: Sequence[AggregatesRow], now: float, stale_at: float
) -> None:
    """Store aggregates in locked rows.

    From `stale_at`, or once new weights are due, another worker updates the model if this one has not.
    """
    statement = (
        update(results)
        .where(results.c.experiment == bindparam("key"))
        .values(version=results.c.version + 1, folded_at=now)
    )
    parameters = [
        {
            "key": row.experiment_key,
            "tally": row.counters_json,
            "stale_at": max(stale_at, row.schedule.weights_due_at),
            **row.schedule._asdict(),
            **({} if row.keeps_evidence else {"evidence": row.evidence}),
        }
        for row in rows
    ]
    for _, same_columns in groupby(sorted(parameters, key=len), key=len):
        connection.execute(statement, list(same_columns))
    if replaced_keys := [row.experiment_key for row in rows if not row.keeps_evidence]:
        evidence_log.delete_entries(connection, replaced_keys)
    evidence_log.append_entries(
        connection, [(row.experiment_key, *row.log_entry) for row in rows if row.log_entry]
    )
    variant_rows = [
        {
            "experiment": row.experiment_key,
            "position": index,
            "experiment_id": row.experiment_id,
            **stats._asdict(),
        }
        for row in rows
        for index, stats in enumerate(row.variants)
    ]
    connection.execute(build_upsert(connection, variant_stats), variant_rows)


def save_model_updates(connection: Connection, updates: Sequence[ModelUpdate]) -> None:
    """Store weights and reports, unless the stored ones were computed from later aggregates."""
    source_version = bindparam("source_version", type_=results.c.version.type)
    is_current = results.c.version == source_version
    next_stale_at = bindparam("next_stale_at", type_=results.c.stale_at.type)
    save_weights = (
        update(results)
        .where(results.c.experiment == bindparam("key"), results.c.weights_version < source_version)
        .values(
            version=results.c.version + 1,
            weights_version=source_version,
            stale_at=case((is_current, next_stale_at), else_=results.c.stale_at),
        )
    )
    is_complete = bindparam("is_report_complete", type_=Boolean)
    save_report = save_weights.values(
        report_version=case((is_current & is_complete, results.c.version + 1), else_=source_version)
    )
    # A consistent lock order prevents deadlocks.
    ordered = sorted(updates, key=lambda model_update: model_update.experiment_key)
    for has_report, group in groupby(ordered, key=lambda model_update: model_update.report is not None):
        connection.execute(
            save_report if has_report else save_weights, [_build_update_parameters(item) for item in group]
        )
    if points := [model_update.report.history_point for model_update in updates if model_update.report]:
        save_points(connection, points)


def get_versions(connection: Connection) -> dict[int, int]:
    return dict(connection.execute(select(results.c.experiment, results.c.version)).all())


def get_snapshots(connection: Connection, experiment_keys: Collection[int]) -> dict[int, dict[str, Any]]:
    """Return each experiment's version, counts, Q values and weights. It needs a snapshot transaction."""
    query = select(*results.c["experiment", "version", "weights"]).where(
        results.c.experiment.in_(experiment_keys)
    )
    snapshots = {
        key: {"version": version, "weights": orjson.loads(weights), "variants": {}}
        for key, version, weights in connection.execute(query)
    }
    query = select(variant_stats).where(variant_stats.c.experiment.in_(list(snapshots)))
    for key, _, experiment_id, variant_id, *values in connection.execute(query):
        snapshots[key]["id"] = experiment_id
        snapshots[key]["variants"][variant_id] = dict(zip(VariantStatsRow._fields[1:], values, strict=True))
    return snapshots


def find_report(connection: Connection, experiment_key: int, now: float) -> tuple[str, bool] | None:
    """Return the stored report's JSON, and whether it is up to date."""
    has_deltas = exists().where(deltas.c.experiment == experiment_key)
    is_stale = (results.c.report_version < results.c.version) | _is_report_expired(now) | has_deltas
    row = connection.execute(
        select(results.c.report, is_stale).where(results.c.experiment == experiment_key)
    ).first()
    return None if row is None else (row[0], not row[1])


def get_overview(connection: Connection) -> tuple[Sequence[Any], Sequence[Any]]:
    """Return the rows (experiment, report, reported_at, behind) of current runs, and all `variant_stats`."""
    earlier_run_keys = select(experiments.c.experiment).where(experiments.c.id.contains(RUN_SEPARATOR))
    is_behind = (results.c.report_version < results.c.version) | _has_deltas(connection)
    summaries = select(
        results.c.experiment,
        results.c.brief.label("report"),
        results.c.computed_at.label("reported_at"),
        is_behind.label("behind"),
    ).where(results.c.experiment.not_in(earlier_run_keys))
    return connection.execute(summaries).all(), connection.execute(select(variant_stats)).all()


def _build_update_parameters(model_update: ModelUpdate) -> dict[str, object]:
    parameters: dict[str, object] = {
        "key": model_update.experiment_key,
        "source_version": model_update.source_version,
        "weights": model_update.weights_json,
        "weights_due_at": model_update.schedule.weights_due_at,
        "next_stale_at": model_update.stale_at,
    }
    if report := model_update.report:
        parameters |= {
            "is_report_complete": model_update.is_report_complete,
            "report": report.report_json,
            "brief": report.summary_json,
            "conclusion": report.conclusion_json,
            "computed_at": report.history_point.computed_at,
            "report_due_at": model_update.schedule.report_due_at,
        }
    return parameters


def _is_report_expired(now: float) -> ColumnElement[bool]:
    """Test whether the report is due, or is dated in the future because the clock has been set back."""
    future = now + FUTURE_TOLERANCE_SECONDS
    return (results.c.stale_at <= now) | (results.c.computed_at > future) | (results.c.folded_at > future)


def _has_deltas(connection: Connection) -> ColumnElement[bool]:
    """Test whether a `results` row has deltas: an index probe on Postgres, one scan on SQLite."""
    keys_with_deltas = select(deltas.c.experiment)
    if connection.dialect.name == "postgresql":
        first_delta = keys_with_deltas.where(deltas.c.experiment == results.c.experiment).limit(1)
        return first_delta.scalar_subquery().is_not(None)
    return results.c.experiment.in_(keys_with_deltas)
