"""Apply `domain.dependencies` to the stored experiments. The caller must have locked the catalog."""

from functools import cache, partial

from sqlalchemy import Connection

from banditd.database import experiments
from banditd.domain import dependencies
from banditd.domain.experiment import Experiment
from banditd.runtime.clock import get_time


def resolve_dependencies(
    connection: Connection, updated: Experiment, stored: tuple[int, Experiment] | None = None
) -> Experiment:
    """Check `updated` against the other experiments, and return it with its share of its exclusion group.

    `stored` is its key and its previous definition, unless it is a new experiment or a new run.
    """
    key, previous = stored or (None, None)
    if updated.holdout and (
        not previous
        or (previous.holdout, previous.exclusion_group) != (updated.holdout, updated.exclusion_group)
    ):
        dependencies.check_holdout(updated, cache(partial(experiments.find_experiment_by_id, connection)))
    if previous and previous.policy.type == "fixed":
        dependencies.check_holdout_change(updated, _list_dependents(connection, updated.id))
    if not updated.exclusion_group:
        return updated.model_copy(update={"membership": None})

    members = experiments.find_experiments_with(connection, "exclusion_group", updated.exclusion_group)
    now = get_time()
    membership = dependencies.allocate_share(updated, previous, list(members.values()), now)
    if key is not None and key not in members and experiments.has_decisions(connection, key):
        others_with_decisions = [
            other
            for other_key, other in members.items()
            if dependencies.holds_units(other, membership.seed, now)
            and experiments.has_decisions(connection, other_key)
        ]
        dependencies.check_late_join(updated, others_with_decisions)
    return updated.model_copy(update={"membership": membership})


def check_not_a_holdout(connection: Connection, experiment_id: str) -> None:
    dependencies.check_deletion(experiment_id, _list_dependents(connection, experiment_id))


def _list_dependents(connection: Connection, holdout_id: str) -> list[Experiment]:
    runs = experiments.find_experiments_with(connection, "holdout", holdout_id).values()
    return [run for run in runs if not run.superseded_at]
