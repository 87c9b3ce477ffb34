"""Commit reward events in batches before responding, or else queue them in the journal."""

from collections.abc import Sequence
from dataclasses import dataclass

from banditd.database.backends.base import Database
from banditd.database.rewards import commit_reward_events
from banditd.domain.reward_batch import RewardEvent
from banditd.domain.reward_rules import (
    QUEUED,
    RewardOutcome,
)
from banditd.engine.catalog.catalog import Catalog
from banditd.engine.results.aggregator import Aggregator
from banditd.engine.rewards.journal import JournalService
from banditd.errors import UnavailableError
from banditd.runtime.batcher import Batcher

COMMIT_TIMEOUT_SECONDS = 1.5
MAX_COMMIT_TIMEOUT_SECONDS = 2.5
"""With the journal's timeout, it stays below the 4 s for which the Python client waits."""
JOURNAL_TIMEOUT_SECONDS = 1.0


@dataclass(slots=True)
class _PendingEvent:
    event: RewardEvent
    outcomes: list[RewardOutcome] | None = None


class RewardWriter:
    def __init__(
        self, database: Database, catalog: Catalog, aggregator: Aggregator, journal_service: JournalService
    ) -> None:
        self._database = database
        self._catalog = catalog
        self._aggregator = aggregator
        self._journal_service = journal_service
        self._commits = Batcher(
            self._commit_events,
            timeout_seconds=COMMIT_TIMEOUT_SECONDS,
            max_concurrency=database.max_concurrent_writes,
        )
        self._journal_appends = Batcher(
            self._enqueue_events, timeout_seconds=JOURNAL_TIMEOUT_SECONDS, max_concurrency=1
        )
        database.commit_callbacks.append(self._commits.reset_timeouts)

    def adapt_to_latency(self) -> None:
        """Give a commit the time for its round trips: up to four, and as many again in the queue."""
        timeout_seconds = self._database.latency.extend_timeout(COMMIT_TIMEOUT_SECONDS, 8)
        self._commits.configure(
            timeout_seconds=min(timeout_seconds, MAX_COMMIT_TIMEOUT_SECONDS),
            max_concurrency=self._database.max_concurrent_writes,
        )

    async def store_events(self, events: Sequence[RewardEvent]) -> list[list[RewardOutcome]]:
        """Commit the events, or else queue them, or else raise `UnavailableError`."""
        # They are submitted together, because two concurrent commits could apply them out of order.
        pending = [_PendingEvent(event) for event in events]
        await self._commits.submit(pending)
        if pending[0].outcomes is None:
            await self._journal_appends.submit(pending)
        outcome_lists = [item.outcomes for item in pending if item.outcomes is not None]
        if not outcome_lists:
            raise UnavailableError("the database is unreachable and the journal cannot take this; retry it")
        return outcome_lists

    async def _commit_events(self, pending: list[_PendingEvent]) -> None:
        events = [item.event for item in pending]
        outcome_lists = await commit_reward_events(
            self._database, events, has_links=self._catalog.link_key is not None
        )
        for item, outcomes in zip(pending, outcome_lists, strict=True):
            item.outcomes = outcomes
        # Only the primary goal moves the weights, so the others are left to the periodic scan.
        candidates = (candidate for event in events if isinstance(event, list) for candidate in event)
        keys = {candidate.experiment_key for candidate in candidates if not candidate.is_secondary_goal}
        experiments_by_key = self._catalog.experiments_by_key
        self._aggregator.mark_dirty(experiments_by_key[key] for key in keys if key in experiments_by_key)

    async def _enqueue_events(self, pending: list[_PendingEvent]) -> None:
        if await self._journal_service.enqueue_events([item.event for item in pending]):
            for item in pending:
                # A commit that timed out may have finished in the meantime.
                item.outcomes = item.outcomes or [QUEUED] * (
                    len(item.event) if isinstance(item.event, list) else 1
                )
