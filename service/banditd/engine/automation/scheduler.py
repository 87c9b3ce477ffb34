"""Start and finish experiments at their scheduled times, or when a verdict is reached.

Every worker runs this. Each transition tests its condition again under the catalog's lock, so only the first
worker makes it. The conditions compare stored times with the present, so downtime only delays a transition.
"""

from collections.abc import Awaitable, Callable
from datetime import datetime

from banditd.domain import lifecycle
from banditd.domain.experiment import Experiment
from banditd.domain.lifecycle import Cause
from banditd.domain.stats import Stats
from banditd.engine.admin.experiments import ExperimentAdmin
from banditd.engine.automation.isolation import isolate_failure
from banditd.engine.catalog.catalog import Catalog
from banditd.engine.catalog.loaded_experiment import LoadedExperiment
from banditd.engine.notifications.announcer import Announcer
from banditd.engine.results.lost_variants import ACTOR
from banditd.engine.results.queries import ResultQueries
from banditd.errors import ConflictError, InvalidInputError
from banditd.runtime.clock import get_datetime

_SCHEDULED_START = Cause("starts_at", "It reached its scheduled start.")


class Scheduler:
    def __init__(
        self, catalog: Catalog, admin: ExperimentAdmin, queries: ResultQueries, announcer: Announcer
    ) -> None:
        self._catalog = catalog
        self._admin = admin
        self._queries = queries
        self._announcer = announcer
        self._refused_revisions: dict[int, int] = {}
        """By experiment key, the catalog revision at which its start was last refused."""

    async def apply_due_transitions(self) -> None:
        """Finish first, because that can free the share of an exclusion group that a start needs."""
        await self._apply_to_due(lifecycle.is_end_due, self._finish_at_end)
        await self._apply_to_due(lifecycle.is_start_due, self._start_draft)

    async def finish_early(self, experiment: LoadedExperiment) -> None:
        """Apply `auto_finish`, if the results allow it once they include every acknowledged event."""
        stats = await self._get_current_stats(experiment)
        cause = Cause("auto_finish", stats.verdict.summary)
        if lifecycle.can_auto_finish(experiment.definition, stats) and not stats.is_import_running(
            get_datetime()
        ):
            await self._finish(
                experiment, stats, cause, lambda stored, _: lifecycle.can_auto_finish(stored, stats)
            )

    async def _apply_to_due(
        self,
        is_due: Callable[[Experiment, datetime], bool],
        apply: Callable[[LoadedExperiment], Awaitable[None]],
    ) -> None:
        now, catalog = get_datetime(), self._catalog
        for experiment in [item for item in catalog.experiments.values() if is_due(item.definition, now)]:
            # Another worker may have changed it while this one handled the previous experiments.
            if catalog.experiments.get(experiment.id) is experiment:
                with isolate_failure(experiment):
                    await apply(experiment)

    async def _start_draft(self, experiment: LoadedExperiment) -> None:
        revision = self._catalog.version.revision
        if self._refused_revisions.get(experiment.key) == revision:
            return  # Only a change to the catalog can remove the cause.
        try:
            await self._admin.update_experiment(
                ACTOR, "start", experiment.id, lifecycle.start_if_due, cause=_SCHEDULED_START
            )
            self._refused_revisions.pop(experiment.key, None)
        except (ConflictError, InvalidInputError) as error:
            if str(error) != experiment.definition.start_error:
                await self._record_start_error(experiment, str(error))
            self._refused_revisions[experiment.key] = revision

    async def _record_start_error(self, experiment: LoadedExperiment, message: str) -> None:
        def set_start_error(stored: Experiment, now: datetime) -> Experiment:
            is_due = lifecycle.is_start_due(stored, now)
            return stored.model_copy(update={"start_error": message}) if is_due else stored

        await self._admin.update_experiment(
            ACTOR, "start_failed", experiment.id, set_start_error, cause=_SCHEDULED_START
        )

    async def _finish_at_end(self, experiment: LoadedExperiment) -> None:
        stats = await self._get_current_stats(experiment)
        await self._finish(experiment, stats, lifecycle.explain_scheduled_end(stats), lifecycle.is_end_due)

    async def _get_current_stats(self, experiment: LoadedExperiment) -> Stats:
        return Stats.model_validate_json(await self._queries.get_stats_json(experiment))

    async def _finish(
        self,
        experiment: LoadedExperiment,
        stats: Stats,
        cause: Cause,
        is_due: Callable[[Experiment, datetime], bool],
    ) -> None:
        def finish_if_due(stored: Experiment, now: datetime) -> Experiment:
            loaded = experiment.definition
            is_same_run = (stored.created_at, stored.run) == (loaded.created_at, loaded.run)
            if is_same_run and is_due(stored, now):
                return lifecycle.finish_as_advised(stored, stats, now)
            return stored

        await self._announcer.announce_results(experiment)
        await self._admin.update_experiment(ACTOR, "finish", experiment.id, finish_if_due, cause=cause)
