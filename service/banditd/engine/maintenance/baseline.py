"""A baseline keeps the aggregates of deleted events, so that deleting them changes no result."""

from collections.abc import Collection

from sqlalchemy import Connection

from banditd.database import baselines, deletion, events
from banditd.domain.experiment import Experiment
from banditd.engine.results.aggregates import Aggregates
from banditd.errors import ConflictError


def try_load_aggregates(
    experiment: Experiment, evidence: bytes | None, counters_json: str = "{}"
) -> Aggregates | None:
    """Return None if the stored values are corrupt, which can raise any type of exception."""
    try:
        aggregates = Aggregates(experiment, evidence, counters_json)
        # Some corruption shows only when the arrays are processed.
        aggregates.serialize_evidence()
        aggregates.learner.goals.load_all_evidence()
    except Exception:
        return None
    return aggregates


def aggregate_events(
    connection: Connection, experiment_key: int, experiment: Experiment, decision_ids: Collection[str] | None
) -> Aggregates:
    """Return the baseline plus the events of these decisions, or with None plus all events."""
    aggregates = try_load_aggregates(experiment, *baselines.get_baseline(connection, experiment_key))
    if aggregates is None:
        raise ConflictError(
            f"the baseline of {experiment.id} is unreadable; restore its row in `baselines` from a backup,"
            " or delete that row and run `banditd check --repair` to count only the events that are left"
        )
    aggregates.learner.goals.restart_missing_goals(aggregates.list_rewarded_goals())
    for delta in events.stream_events_as_deltas(connection, experiment_key, decision_ids):
        aggregates.add_deltas([delta])
    return aggregates


def move_to_baseline(
    connection: Connection, experiment_key: int, experiment: Experiment, decision_ids: Collection[str]
) -> int:
    """Add decisions to the baseline, delete their reward entries, and return the number of those.

    The caller must delete the decisions, or reduce them to assignments, in the same transaction.
    """
    aggregates = aggregate_events(connection, experiment_key, experiment, decision_ids)
    baselines.save_baseline(
        connection, experiment_key, aggregates.serialize_evidence(), aggregates.serialize_counters()
    )
    return deletion.delete_rewards(connection, experiment_key, decision_ids)
