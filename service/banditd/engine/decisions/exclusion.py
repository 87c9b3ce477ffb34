"""Keep a unit out of an experiment while another member of its exclusion group holds it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

from sqlalchemy import Connection

from banditd.database import experiments
from banditd.database.backends.base import Database
from banditd.database.decisions import find_decisions
from banditd.database.exclusion import find_key_holders, release_keys
from banditd.domain.dependencies import holds_units
from banditd.domain.experiment import Experiment
from banditd.engine.catalog.catalog import Catalog
from banditd.engine.catalog.loaded_experiment import LoadedExperiment
from banditd.engine.decisions.choice import Choice
from banditd.runtime.clock import get_time

type _DecisionIdsByHolder = dict[tuple[int, LoadedExperiment], list[str]]
"""By (the holder's experiment key, the experiment that needs the exclusion keys)."""


class ExclusionGuard:
    """Each method takes choices that have an `exclusion_key`."""

    def __init__(self, database: Database, catalog: Catalog) -> None:
        self._database = database
        self._catalog = catalog
        self._indexed_experiments: Mapping[int, LoadedExperiment] = {}
        self._unkeyed_members_by_seed: dict[str, list[LoadedExperiment]] = {}

    async def exclude_unkeyed_units(self, choices: Sequence[Choice]) -> None:
        """Exclude the units that another member enrolled without the key, which the unique index misses."""
        if not (members_by_seed := self._get_unkeyed_members()):
            return
        now = get_time()
        lookups = [
            (choice, (member.key, decision_id))
            for choice in choices
            for member in members_by_seed.get(choice.experiment.group_seed, ())
            if _excludes_units(member.definition, choice.experiment, now)
            for decision_id in member.list_decision_ids(choice.visit.unit_id)
        ]
        stored = await find_decisions(self._database, [key for _, key in lookups]) if lookups else []
        for (choice, _), decision in zip(lookups, stored, strict=True):
            if decision:
                choice.exclude_from_group()

    async def exclude_held_units(self, choices: Sequence[Choice]) -> list[tuple[Choice, int, str]]:
        """Exclude the units whose key a member holds.

        Returns (choice, experiment key, decision id) for each key whose holder seems to have released it.
        """
        holders = await find_key_holders(self._database, [choice.exclusion_key or 0 for choice in choices])
        now, released = get_time(), []
        for choice in choices:
            holder = holders.get(choice.exclusion_key or 0)
            if holder is None or holder[0] == choice.experiment.key:
                continue
            member = self._catalog.experiments_by_key.get(holder[0])
            if member and _excludes_units(member.definition, choice.experiment, now):
                choice.exclude_from_group()
            else:
                released.append((choice, *holder))
        return released

    async def resolve_conflicts(self, choices: Sequence[Choice]) -> bool:
        """Resolve the choices whose insert the unique index refused, or else free their keys.

        Returns whether any holder had released a key, in which case the insert can be repeated at once.
        """
        released = await self.exclude_held_units(choices)
        decision_ids: _DecisionIdsByHolder = defaultdict(list)
        for choice, holder_key, decision_id in released:
            decision_ids[holder_key, choice.experiment].append(decision_id)
        holding_keys = await self._database.write(partial(_release_keys, decision_ids)) if released else ()
        for choice, holder_key, _ in released:
            if holder_key in holding_keys:
                choice.exclude_from_group()
        for choice in choices:
            if not choice.may_enrol:  # The lookup after the insert found no decision of its own.
                choice.set_excluded()
        return bool(released)

    def _get_unkeyed_members(self) -> dict[str, list[LoadedExperiment]]:
        if (
            self._indexed_experiments is not self._catalog.experiments_by_key
        ):  # Each change replaces the dict.
            self._indexed_experiments, self._unkeyed_members_by_seed = self._catalog.experiments_by_key, {}
            for experiment in self._indexed_experiments.values():
                if (membership := experiment.definition.membership) and membership.has_unkeyed_decisions:
                    self._unkeyed_members_by_seed.setdefault(membership.seed, []).append(experiment)
        return self._unkeyed_members_by_seed


def _excludes_units(holder: Experiment, requester: LoadedExperiment, now: float) -> bool:
    """An experiment's earlier run has the same id, and does not keep its units from the next one."""
    return holder.id != requester.id and holds_units(holder, requester.group_seed, now)


def _release_keys(decision_ids: _DecisionIdsByHolder, connection: Connection) -> set[int]:
    """Free the keys, and return the experiments that still hold theirs, contrary to a stale catalog."""
    holding_keys = set()
    for (experiment_key, requester), ids in decision_ids.items():
        holder = experiments.find_experiment(connection, experiment_key)
        if holder and _excludes_units(holder, requester, get_time()):
            holding_keys.add(experiment_key)
        else:
            release_keys(connection, experiment_key, ids)
    return holding_keys
