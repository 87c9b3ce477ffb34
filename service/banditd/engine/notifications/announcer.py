"""Queue a notification for each new verdict and health warning."""

from sqlalchemy import Connection

from banditd.database import announcements, results
from banditd.database.announcements import SummaryRow
from banditd.database.backends.base import Database
from banditd.domain.announcements import Announcements, update_announcements
from banditd.domain.stats import Stats
from banditd.engine.catalog.loaded_experiment import LoadedExperiment
from banditd.engine.notifications.outbox import Outbox
from banditd.runtime.clock import get_time


class Announcer:
    def __init__(self, database: Database, outbox: Outbox) -> None:
        self._database = database
        self._outbox = outbox
        self.is_enabled = outbox.is_enabled

    def is_outdated(self, experiment: LoadedExperiment, stats: Stats, row: SummaryRow) -> bool:
        """Return whether `announce_results` would write anything, so that most reports need no write."""
        previous = _parse_announcements(row)
        return update_announcements(previous, experiment.definition, stats, get_time())[0] != previous

    async def announce_results(self, experiment: LoadedExperiment) -> None:
        """Compare the stored report with what has been announced. The row lock admits one worker."""

        def store_announcements(connection: Connection) -> None:
            results.lock_results(connection, [experiment.key], wait=True)
            for row in announcements.list_summaries(connection, [experiment.key]):
                stats = Stats.model_validate_json(row.summary_json)
                updated, notifications = update_announcements(
                    _parse_announcements(row), experiment.definition, stats, get_time()
                )
                announcements.save_announcements(connection, experiment.key, updated.model_dump_json())
                self._outbox.add_notifications(connection, notifications)

        if self.is_enabled:
            await self._database.write(store_announcements)


def _parse_announcements(row: SummaryRow) -> Announcements:
    return Announcements.model_validate_json(row.announcements_json or "{}")
