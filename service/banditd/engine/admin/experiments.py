"""Create, change and delete experiments. Each change is written to the change log."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import datetime

from sqlalchemy import Connection

from banditd.database import change_log, experiments, results
from banditd.database.backends.base import Database
from banditd.database.lift_likelihoods import list_lift_likelihoods
from banditd.database.revisions import increment_revision, lock_catalog
from banditd.domain.capacity import check_total_size
from banditd.domain.differences import diff_settings, list_incompatible_changes
from banditd.domain.experiment import Experiment
from banditd.domain.lifecycle import Cause, supersede_run
from banditd.domain.notifications import list_change_notifications
from banditd.domain.settings import NewExperiment
from banditd.engine.admin.catalog_change import commit_catalog_change
from banditd.engine.admin.dependencies import check_not_a_holdout, resolve_dependencies
from banditd.engine.catalog.catalog import READ_ROUND_TRIPS, Catalog
from banditd.engine.notifications.outbox import Outbox
from banditd.engine.results.aggregates import VersionedAggregates
from banditd.engine.results.aggregator import aggregate_and_update_model, aggregate_deltas
from banditd.engine.results.lost_variants import store_lost_variants
from banditd.engine.results.model_updater import ModelUpdater
from banditd.errors import ConflictError, UnavailableError
from banditd.learning.model.lift_prior import learn_lift_prior
from banditd.runtime.clock import get_datetime, get_time

PROPAGATION_SECONDS = 0.75
"""The time within which every worker has read a change to the catalog."""

type Transition = Callable[[Experiment, datetime], Experiment]


class ExperimentAdmin:
    """`actor` is the name that the change log records for the caller."""

    def __init__(
        self,
        database: Database,
        catalog: Catalog,
        model_updater: ModelUpdater,
        outbox: Outbox,
        convert_stored_amounts: Callable[[], Awaitable[None]],
    ) -> None:
        self._convert_stored_amounts = convert_stored_amounts
        self._database = database
        self._catalog = catalog
        self._model_updater = model_updater
        self._outbox = outbox

    async def create_experiment(self, actor: str, settings: NewExperiment) -> Experiment:
        experiment = Experiment.from_settings(settings, get_datetime())
        if experiment.reward.type in ("binary", "amount"):
            lift_prior = learn_lift_prior(await self._database.read(list_lift_likelihoods))
            experiment = experiment.model_copy(update={"lift_prior": lift_prior})

        self._check_total_size(experiment, None)

        def insert_experiment(connection: Connection) -> tuple[Experiment, float]:
            revision = increment_revision(connection)
            created = resolve_dependencies(connection, experiment)
            key = experiments.insert_experiment(connection, created, revision)
            change_log.record_change(
                connection, actor, "create", experiment.id, settings.model_dump(exclude_unset=True)
            )
            results.insert_empty_results(connection, key)
            aggregate_and_update_model(self._database, connection, key)
            self._outbox.add_notifications(connection, list_change_notifications(None, experiment, actor))
            return created, change_log.get_last_deletion_time(connection, experiment.id)

        created, deleted_at = await commit_catalog_change(self._database, self._catalog, insert_experiment)
        # If the id was just deleted, another worker may still serve the old experiment under it.
        await self._wait_for_propagation(deleted_at)
        return created

    async def update_experiment(
        self,
        actor: str,
        action: str,
        experiment_id: str,
        transition: Transition,
        *,
        cause: Cause | None = None,
    ) -> Experiment:
        """Apply a transition, such as `Experiment.pause`, and log it as `action` if it changes anything.

        A transition that increments `run` is stored as a new run. `cause` is for one that nobody requested.
        """

        def apply_transition(connection: Connection) -> tuple[Experiment, list[VersionedAggregates]]:
            lock_catalog(connection)
            key = experiments.get_experiment_key(connection, experiment_id)
            store_lost_variants(connection, key)  # A new variant must not inherit their decisions.
            revision = increment_revision(connection)
            previous = experiments.get_experiment(connection, key)
            updated = transition(previous, get_datetime())
            if not (differences := diff_settings(updated, previous)):
                return updated, []
            self._check_total_size(updated, previous)
            is_same_run = updated.run == previous.run
            updated = resolve_dependencies(connection, updated, (key, previous) if is_same_run else None)
            results.lock_results(connection, [key], wait=True)
            if cause:
                differences |= {"cause": cause.setting, "explanation": cause.explanation}
            change_log.record_change(connection, actor, action, experiment_id, differences)
            self._outbox.add_notifications(
                connection, list_change_notifications(previous, updated, actor, cause)
            )
            return updated, self._store_definition(connection, key, previous, updated, revision)

        updated, aggregated = await commit_catalog_change(self._database, self._catalog, apply_transition)
        # The model is fitted after the commit, so that no lock is held meanwhile. If this fails, the
        # aggregator's next round does it.
        with suppress(UnavailableError):
            for versioned in aggregated:
                await self._model_updater.update_now(versioned)
            if aggregated and updated.reward.currency:
                await self._convert_stored_amounts()
        if action in ("start", "restart") and not cause:  # The caller's next `choose` must reach this run.
            await self._wait_for_propagation(get_time())
        return updated

    async def delete_experiment(
        self, actor: str, experiment_id: str, check_precondition: Callable[[Experiment], None] | None = None
    ) -> None:
        """`check_precondition` receives the stored experiment in the transaction, and may raise."""

        def mark_deleted(connection: Connection) -> None:
            increment_revision(connection)
            key = experiments.get_experiment_key(connection, experiment_id)
            if check_precondition:
                check_precondition(experiments.get_experiment(connection, key))
            check_not_a_holdout(connection, experiment_id)
            experiments.mark_experiment_deleted(connection, key)
            change_log.record_change(connection, actor, "delete", experiment_id, {})

        await commit_catalog_change(self._database, self._catalog, mark_deleted)

    def _store_definition(
        self, connection: Connection, key: int, previous: Experiment, updated: Experiment, revision: int
    ) -> list[VersionedAggregates]:
        """Store `updated`, and return the aggregates whose model is to be fitted after the commit."""
        if updated.run != previous.run:
            experiments.update_experiment(connection, key, supersede_run(previous, get_datetime()), revision)
            next_key = experiments.insert_experiment(connection, updated, revision, previous_run_key=key)
            results.insert_empty_results(connection, next_key)
            aggregate_and_update_model(self._database, connection, next_key)
        else:
            _check_compatible_with_events(connection, key, previous, updated)
            experiments.update_experiment(connection, key, updated, revision)
        if previous.state == "draft":
            # The weights commit with the definition, because the previous ones may be for other variants.
            experiments.clear_draft_results(connection, key)
            aggregate_and_update_model(self._database, connection, key)
            return []
        return aggregate_deltas(self._database, connection, [key], wait=True)

    async def _wait_for_propagation(self, changed_at: float) -> None:
        """Wait until every worker has read a change that was committed at the Unix time `changed_at`."""
        propagation_seconds = self._database.latency.extend_timeout(PROPAGATION_SECONDS, READ_ROUND_TRIPS)
        await asyncio.sleep(min(changed_at + propagation_seconds - get_time(), propagation_seconds))

    def _check_total_size(self, updated: Experiment, previous: Experiment | None) -> None:
        replaced_id = updated.id
        if previous and previous.run != updated.run:
            replaced_id, previous = "", None  # The earlier run stays in memory beside the new one.
        others = [
            other for other in self._catalog.experiments_by_key.values() if other.storage_id != replaced_id
        ]
        check_total_size(updated, previous, [other.size for other in others])


def _check_compatible_with_events(
    connection: Connection, experiment_key: int, previous: Experiment, updated: Experiment
) -> None:
    """Raise `ConflictError` if the stored events would mean something else under the updated settings."""
    fields = list(list_incompatible_changes(updated, previous))
    if fields and experiments.has_decisions(connection, experiment_key):
        raise ConflictError(
            f"cannot change {' and '.join(fields)}: experiment {updated.id!r} already has decisions;"
            " add a variant, or restart the experiment as a draft"
        )
