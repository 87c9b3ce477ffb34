"""Queue rewards in Redis while the database is unreachable, and replay them when it is back."""

import secrets
from collections.abc import Sequence

import orjson
from prometheus_client import Counter
from pydantic import ConfigDict, TypeAdapter

from banditd.cache.client import Cache
from banditd.cache.journal import Journal, JournalEntry
from banditd.config import Config
from banditd.database.backends.base import Database
from banditd.database.rewards import commit_reward_events
from banditd.domain.reward_batch import RewardEvent
from banditd.domain.storage_format import FORMAT_VERSION
from banditd.engine.catalog.catalog import Catalog
from banditd.engine.catalog.installation import Installation
from banditd.errors import InvalidInputError
from banditd.runtime.faults import record_fault

REPLAY_BATCH_SIZE = 200

_queued_counter = Counter("banditd_queued_total", "Rewards and refunds that were queued in the journal.")
_EVENT_ADAPTER: TypeAdapter[RewardEvent] = TypeAdapter(RewardEvent, config=ConfigDict(allow_inf_nan=False))
_DATA_ERRORS = (ValueError, OverflowError, TypeError, InvalidInputError)
"""Errors that an entry's own content causes. After any other error, the entry stays in the journal."""


class JournalService:
    def __init__(
        self,
        config: Config,
        database: Database,
        cache: Cache | None,
        catalog: Catalog,
        installation: Installation,
    ) -> None:
        self._database = database
        self._cache = cache
        self._catalog = catalog
        self._installation = installation
        self._capacity = config.journal_cap
        self._worker_id = secrets.token_hex(8)

    @property
    def journal(self) -> Journal | None:
        return Journal(self._cache, self._catalog.version.installation_id) if self._cache else None

    async def enqueue_events(self, events: Sequence[RewardEvent]) -> bool:
        """Queue all the events, or return False if there is no Redis or the journal is full."""
        await self._installation.verify_ownership()
        if not (journal := self.journal):
            return False
        if not await journal.append_events(
            [orjson.dumps(event, default=list) for event in events], self._capacity
        ):
            record_fault("overload", "the journal is at its cap", cap=self._capacity)
            return False
        _queued_counter.inc(len(events))
        return True

    async def replay_journal(self, *, use_lease: bool = False) -> None:
        """Commit the queued events. An entry that is replayed twice still counts once.

        With `use_lease`, stop if another worker is replaying, since the two would only conflict. An entry of
        a later format stays in the journal for a worker that can read it.
        """
        await self._installation.verify_ownership()
        journal, last_id = self.journal, None
        while journal and self._database.breaker.is_closed:
            if use_lease and not await journal.acquire_lease(self._worker_id):
                return
            entries = await journal.read_entries(last_id, REPLAY_BATCH_SIZE)
            if not entries:
                return
            last_id = entries[-1].id
            if readable := [entry for entry in entries if entry.format_version <= FORMAT_VERSION]:
                await self._replay_entries(journal, readable)

    async def replay_with_lease(self) -> None:
        await self.replay_journal(use_lease=True)

    async def _replay_entries(self, journal: Journal, entries: list[JournalEntry]) -> None:
        try:
            await self._commit_entries(entries)
        except _DATA_ERRORS:
            for entry in entries:
                await self._commit_or_dead_letter(journal, entry)
        await journal.delete_entries(entries)

    async def _commit_or_dead_letter(self, journal: Journal, entry: JournalEntry) -> None:
        try:
            await self._commit_entries([entry])
        except _DATA_ERRORS as error:
            record_fault(
                "journal_entry", "a journal entry is set aside", entry=entry.id, cause=type(error).__name__
            )
            await journal.move_to_dead_letter(entry)

    async def _commit_entries(self, entries: list[JournalEntry]) -> None:
        await commit_reward_events(
            self._database,
            [_EVENT_ADAPTER.validate_json(entry.event) for entry in entries],
            has_links=self._catalog.link_key is not None,
        )
