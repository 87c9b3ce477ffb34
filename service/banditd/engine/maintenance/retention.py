"""Delete events that are older than `BANDITD_RETENTION_DAYS`, without changing any result."""

from functools import partial

from sqlalchemy import Connection

from banditd.config import Config
from banditd.database import baselines, deletion, events, experiments, links, revisions
from banditd.database.backends.base import Database
from banditd.database.baselines import RetentionProgress
from banditd.engine.catalog.catalog import Catalog
from banditd.engine.maintenance.baseline import move_to_baseline
from banditd.engine.maintenance.throttle import write_throttled
from banditd.errors import ConflictError
from banditd.runtime.clock import get_time
from banditd.runtime.faults import record_fault
from banditd.time_units import DAY_SECONDS

ROWS_PER_TRANSACTION = 500
LEASE_SECONDS = 30.0
"""The time without progress after which another worker may continue a pass."""


class RetentionJob:
    def __init__(self, config: Config, database: Database, catalog: Catalog) -> None:
        self._database = database
        self._catalog = catalog
        self._retention_seconds = (config.retention_days or 0) * DAY_SECONDS
        self._pass_interval_seconds = min(DAY_SECONDS, self._retention_seconds / 10)
        self._refunds_due_at = 0.0

    async def delete_expired_events(self) -> None:
        """Make a pass over each experiment that is due, unless another worker is making one."""
        if not self._retention_seconds:
            return
        now = get_time()
        keys = [
            experiment.key
            for experiment in self._catalog.experiments_by_key.values()
            if not experiment.unreadable_reason
            and experiment.definition.created_at.timestamp() + experiment.definition.reward.max_window
            < now - self._retention_seconds
        ]
        progress = await self._database.read(
            lambda connection: baselines.get_retention_progress(connection, keys)
        )
        for key in keys:
            if progress[key].due_at <= now:
                await self._run_pass(key)
        if self._refunds_due_at <= now:
            await self._delete_orphaned_refunds(now - self._retention_seconds)
            self._refunds_due_at = now + self._pass_interval_seconds

    async def _run_pass(self, experiment_key: int) -> None:
        cursor = None
        try:
            while cursor := await write_throttled(
                self._database, partial(self._process_page, experiment_key, cursor)
            ):
                pass
        except ConflictError as error:
            record_fault("ledger", "retention skipped an experiment", cause=error.format_for_operator())

    async def _delete_orphaned_refunds(self, received_before: float) -> None:
        delete_page = partial(
            deletion.delete_orphaned_refunds, received_before=received_before, limit=ROWS_PER_TRANSACTION
        )
        cursor = ""
        while cursor := await write_throttled(self._database, partial(delete_page, after_event_id=cursor)):
            pass

    def _process_page(self, experiment_key: int, own_cursor: str | None, connection: Connection) -> str:
        """Delete the expired events of the next page of decisions. Return the cursor, or "" at the end.

        `own_cursor` is what this worker's previous call returned. If the stored cursor differs and its lease
        has not expired, the pass belongs to another worker.
        """
        revisions.lock_catalog(connection)
        now = get_time()
        experiment = experiments.find_experiment(connection, experiment_key)
        cursor, due_at = baselines.get_retention_progress(connection, [experiment_key])[experiment_key]
        if experiment is None or (cursor != own_cursor and due_at > now):
            return ""
        cutoff, is_finished = now - self._retention_seconds, experiment.state == "finished"
        rows = events.list_decisions(connection, experiment_key, cursor, ROWS_PER_TRANSACTION)
        expired_ids = {
            row.id
            for row in rows
            if row.decided_at + experiment.reward.max_window < cutoff and (is_finished or row.decided_at > 0)
        }
        if expired_ids:
            deletion.lock_rewards_table(connection)
            # An account is deleted only as a whole, once its latest entry has expired. Until then, a retry of
            # that entry must be recognised as a duplicate.
            expired_ids -= deletion.find_recently_rewarded(connection, experiment_key, expired_ids, cutoff)
        if expired_ids:
            move_to_baseline(connection, experiment_key, experiment, expired_ids)
            if is_finished:
                deletion.delete_decisions(connection, experiment_key, expired_ids)
                links.delete_decision_links(connection, experiment_key, expired_ids)
                experiments.invalidate_cached_decisions(
                    connection, experiment_key, revisions.increment_revision(connection)
                )
            else:
                deletion.reduce_to_assignments(connection, experiment_key, expired_ids)
        next_cursor: str = rows[-1].id if len(rows) == ROWS_PER_TRANSACTION else ""
        delay_seconds = LEASE_SECONDS if next_cursor else self._pass_interval_seconds
        baselines.save_retention_progress(
            connection, experiment_key, RetentionProgress(next_cursor, now + delay_seconds)
        )
        return next_cursor
