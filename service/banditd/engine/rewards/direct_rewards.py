"""Find the runs that a reward is evaluated in, and the decision of one that names its experiment."""

from itertools import dropwhile
from operator import attrgetter

from banditd.domain.requests import Reward
from banditd.domain.reward_rules import RewardCandidate, build_reward_candidate, get_occurrence_time
from banditd.engine.catalog.catalog import Catalog
from banditd.engine.catalog.loaded_experiment import LoadedExperiment
from banditd.errors import InvalidInputError
from banditd.runtime.clock import get_time


def build_direct_candidate(experiment: LoadedExperiment, reward: Reward) -> RewardCandidate:
    """Return the candidate of a reward that names its experiment, or raise `InvalidInputError`."""
    decision_id = reward.decision_id
    if decision_id is None:
        if reward.unit_id is not None:
            decision_id = experiment.compute_decision_id(reward.unit_id)
        elif reward.model_fields_set.isdisjoint(("decision_id", "unit_id")):
            # An explicit null is accepted: it is the decision_id of a choice that was not recorded.
            raise InvalidInputError("give a decision_id or a unit_id")
    return build_reward_candidate(
        experiment.key, experiment.definition.reward, decision_id, reward, get_time()
    )


def list_open_earlier_runs(
    catalog: Catalog, experiment: LoadedExperiment, reward: Reward
) -> list[LoadedExperiment]:
    """Return the oldest run that may take `reward`, and the later ones, which may have enrolled its unit.

    The previous run is always included, so that it can respond `expired`.
    """
    occurred_at = get_occurrence_time(reward, get_time())
    runs = list(
        dropwhile(
            lambda run: run.key < experiment.key - 1 and run.last_window_closes_at < occurred_at,
            (run for run in catalog.earlier_runs.get(experiment.id, ()) if run.key < experiment.key),
        )
    )
    for run in runs:
        run.raise_if_unreadable()
    return runs


def add_later_runs(catalog: Catalog, takers: list[LoadedExperiment]) -> list[LoadedExperiment]:
    """Return `takers` in the catalog's order, with every later run that may have enrolled the same unit."""
    runs = {run.key: run for run in takers}
    for taker in takers:
        key = taker.key + 1
        while key not in runs and (later := catalog.experiments_by_key.get(key)):
            runs[key] = later
            key += 1
    return sorted(runs.values(), key=attrgetter("id", "key"))


async def find_next_run(catalog: Catalog, experiment: LoadedExperiment) -> LoadedExperiment | None:
    """Return the run that another worker has just begun, and that may have made the decision."""
    await catalog.try_refresh()
    latest = catalog.experiments.get(experiment.id)
    return latest if latest and latest.definition.run > experiment.definition.run else None
