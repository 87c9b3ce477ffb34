"""Stored experiment definitions."""

import secrets

from pydantic_core import from_json, to_json
from sqlalchemy import Connection, delete, exists, func, insert, select, update

from banditd import limits
from banditd.database.tables import decisions, evidence_log, experiments, history, results, variant_stats
from banditd.domain.experiment import Experiment
from banditd.domain.runs import get_experiment_id
from banditd.domain.storage_format import deserialize_definition, serialize_definition
from banditd.errors import ConflictError, InvalidInputError, NotFoundError
from banditd.runtime.clock import get_time


def insert_experiment(
    connection: Connection, experiment: Experiment, revision: int, previous_run_key: int | None = None
) -> int:
    """Store a new experiment or run, and return the key that its events and results are stored under."""
    if connection.scalar(select(exists().where(experiments.c.id == experiment.id))):
        raise ConflictError(f"experiment {experiment.id!r} already exists")
    if connection.execute(select(func.count(experiments.c.id))).scalar_one() >= limits.MAX_EXPERIMENTS:
        raise InvalidInputError(
            f"there may be {limits.MAX_EXPERIMENTS} experiments at most; delete a finished one first"
        )
    # 53 bits are exact in JSON and Lua, whose numbers are doubles.
    experiment_key = previous_run_key + 1 if previous_run_key else secrets.randbelow(2**53 - limits.MAX_RUNS)
    connection.execute(
        insert(experiments).values(
            experiment=experiment_key,
            id=experiment.id,
            definition=serialize_definition(experiment),
            salt=secrets.token_hex(32),
            revision=revision,
            erasures=0,
        )
    )
    return experiment_key


def get_experiment_key(connection: Connection, experiment_id: str) -> int:
    key: int | None = connection.scalar(
        select(experiments.c.experiment).where(experiments.c.id == experiment_id)
    )
    if key is None or get_experiment_id(experiment_id) != experiment_id:  # An earlier run is read-only.
        raise NotFoundError(f"there is no experiment {experiment_id!r}")
    return key


def find_definition(connection: Connection, experiment_key: int) -> str | None:
    """Return the serialized definition, or None if the experiment has been deleted."""
    query = select(experiments.c.definition).where(experiments.c.experiment == experiment_key)
    return connection.scalar(query) or None


def find_experiment(connection: Connection, experiment_key: int) -> Experiment | None:
    definition = find_definition(connection, experiment_key)
    return None if definition is None else deserialize_definition(Experiment, definition)


def find_experiment_by_id(connection: Connection, experiment_id: str) -> Experiment | None:
    definition = connection.scalar(select(experiments.c.definition).where(experiments.c.id == experiment_id))
    return deserialize_definition(Experiment, definition) if definition else None


def find_experiments_with(connection: Connection, setting: str, value: str) -> dict[int, Experiment]:
    """Return, by key, the experiments and earlier runs in which a top-level setting has this value."""
    # The text search only selects candidates, since a payload can contain the same text.
    is_mentioned = experiments.c.definition.contains(
        to_json({setting: value}).decode()[1:-1], autoescape=True
    )
    query = select(experiments.c.experiment, experiments.c.definition).where(is_mentioned)
    return {
        key: deserialize_definition(Experiment, definition)
        for key, definition in connection.execute(query.order_by(experiments.c.id))
        if from_json(definition).get(setting) == value
    }


def get_experiment(connection: Connection, experiment_key: int) -> Experiment:
    if experiment := find_experiment(connection, experiment_key):
        return experiment
    raise NotFoundError("the experiment has been deleted")


def update_experiment(
    connection: Connection, experiment_key: int, experiment: Experiment, revision: int
) -> None:
    values = {
        "id": experiment.storage_id,
        "definition": serialize_definition(experiment),
        "revision": revision,
    }
    connection.execute(update(experiments).where(experiments.c.experiment == experiment_key).values(values))


def mark_experiment_deleted(connection: Connection, experiment_key: int) -> None:
    """Release the id and delete the results of every run. The events, possibly millions, are purged later."""
    values = {"id": None, "definition": "", "salt": "", "deleted_at": get_time()}
    run_keys = experiment_key - limits.MAX_RUNS + 1, experiment_key
    connection.execute(update(experiments).where(experiments.c.experiment.between(*run_keys)).values(values))
    for table in (results, variant_stats, evidence_log):
        connection.execute(delete(table).where(table.c.experiment.between(*run_keys)))


def clear_draft_results(connection: Connection, experiment_key: int) -> None:
    """Delete what was stored under a draft's previous settings, such as rows of variants that it has lost."""
    if not has_decisions(connection, experiment_key):
        connection.execute(update(results).where(results.c.experiment == experiment_key).values(tally="{}"))
        for table in (variant_stats, evidence_log, history):
            connection.execute(delete(table).where(table.c.experiment == experiment_key))


def invalidate_cached_decisions(connection: Connection, experiment_key: int, revision: int) -> None:
    """Change the prefix of the experiment's cache keys, so that its cached decisions are never read."""
    statement = update(experiments).where(experiments.c.experiment == experiment_key)
    connection.execute(statement.values(erasures=experiments.c.erasures + 1, revision=revision))


def has_decisions(connection: Connection, experiment_key: int) -> bool:
    """Return whether the experiment has any decision, including one that only its evidence still counts."""
    has_evidence = exists().where(results.c.experiment == experiment_key, results.c.evidence.is_not(None))
    return bool(
        connection.scalar(select(has_evidence | exists().where(decisions.c.experiment == experiment_key)))
    )
