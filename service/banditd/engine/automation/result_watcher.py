"""React to new results: announce verdicts and warnings, and apply `auto_finish`."""

from functools import partial
from itertools import batched

from banditd.database import announcements
from banditd.database.announcements import SummaryRow
from banditd.database.backends.base import Database
from banditd.domain.lifecycle import can_auto_finish
from banditd.domain.stats import Stats
from banditd.engine.automation.isolation import isolate_failure
from banditd.engine.automation.scheduler import Scheduler
from banditd.engine.catalog.catalog import Catalog
from banditd.engine.catalog.loaded_experiment import LoadedExperiment
from banditd.engine.notifications.announcer import Announcer
from banditd.runtime.clock import get_datetime

SUMMARIES_PER_READ = 20
"""Parsing them blocks the event loop."""


class ResultWatcher:
    def __init__(
        self, database: Database, catalog: Catalog, announcer: Announcer, scheduler: Scheduler
    ) -> None:
        self._database = database
        self._catalog = catalog
        self._announcer = announcer
        self._scheduler = scheduler
        self._inspected_versions: dict[int, int] = {}
        """By experiment key, the version of the results that this worker has last reacted to."""

    async def inspect_new_results(self) -> None:
        watched = {
            experiment.key: experiment
            for experiment in self._catalog.experiments.values()
            if (self._announcer.is_enabled or experiment.definition.auto_finish)
            and experiment.definition.state in ("running", "paused")
        }
        inspected = self._inspected_versions
        for key in inspected.keys() - watched.keys():
            del inspected[key]
        versions = {
            key: experiment.snapshot_version
            for key, experiment in watched.items()
            if inspected.get(key) != experiment.snapshot_version
        }
        for keys in batched(versions, SUMMARIES_PER_READ, strict=False):
            for row in await self._database.read(partial(announcements.list_summaries, experiment_keys=keys)):
                with isolate_failure(experiment := watched[row.experiment_key]):
                    stats = Stats.model_validate_json(row.summary_json)
                    if not stats.is_import_running(get_datetime()):
                        await self._inspect_summary(experiment, row, stats)
                        inspected[experiment.key] = versions[experiment.key]

    async def _inspect_summary(self, experiment: LoadedExperiment, row: SummaryRow, stats: Stats) -> None:
        if self._announcer.is_enabled and self._announcer.is_outdated(experiment, stats, row):
            await self._announcer.announce_results(experiment)
        if can_auto_finish(experiment.definition, stats):
            await self._scheduler.finish_early(experiment)
