"""Erase a unit's decisions and rewards from both stores, without changing any result."""

import asyncio
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from itertools import batched

from sqlalchemy import Connection

from banditd.cache.client import Cache
from banditd.cache.decisions import delete_erased_decision
from banditd.database import change_log, decisions, deletion, experiments, links, unmatched_rewards
from banditd.database.backends.base import Database
from banditd.database.revisions import increment_revision
from banditd.domain.links import compute_unit_digest
from banditd.engine.catalog.catalog import Catalog
from banditd.engine.maintenance.baseline import move_to_baseline
from banditd.engine.rewards.journal import JournalService
from banditd.engine.rewards.payment_links import PaymentLinkService
from banditd.errors import UnavailableError

TRANSACTION_TIMEOUT_SECONDS = 4.0
MAX_EXPERIMENTS_PER_TRANSACTION = 20
"""Each transaction blocks all rewards while it runs, so a unit in many experiments takes several."""
CACHE_WRITE_DELAY_SECONDS = 0.1
"""Twice the interval at which workers flush their cache writes.

By then, a worker that read the decision just before its erasure has normally cached it, so the deletion from
the cache comes last.
"""
RETRY_DELAY_SECONDS = 2.0

type _DecisionKey = tuple[int, str]
"""(experiment key, decision id)"""


class ErasureService:
    def __init__(
        self,
        database: Database,
        cache: Cache | None,
        catalog: Catalog,
        journal_service: JournalService,
        payment_links: PaymentLinkService,
    ) -> None:
        self._payment_links = payment_links
        self._database = database
        self._cache = cache
        self._catalog = catalog
        self._journal_service = journal_service
        self._retry_tasks: set[asyncio.Task[None]] = set()

    async def erase_unit(self, actor: str, unit_id: str | int) -> dict[str, int]:
        """Return the number of reward entries deleted in each experiment that had the unit.

        It erases every id that is linked to `unit_id` too, and is idempotent.
        """
        await self._catalog.refresh()
        await self._drain_journal()
        own_keys = {
            (experiment.key, decision_id)
            for experiment in self._catalog.experiments_by_key.values()
            for decision_id in experiment.list_decision_ids(unit_id)
        }
        link_key = self._catalog.link_key
        digest = compute_unit_digest(link_key, unit_id) if link_key else ""
        entry_counts = Counter[str]()
        erased_keys: list[_DecisionKey] = []
        # The links go last, so that a failed erasure can be repeated, and only if none has been added.
        while True:
            person = await self._database.read(partial(links.find_person, digest=digest)) if digest else None
            await self._payment_links.erase_unit(unit_id, person.digests if person else ())
            if digest:
                digests = person.digests if person else [digest]
                await self._database.write(partial(unmatched_rewards.delete_unit_rewards, digests=digests))
            possible_keys = sorted(own_keys.union(person.decision_keys if person else ()))
            erased_keys += await self._erase_stored_decisions(actor, possible_keys, entry_counts)
            if not person or await self._database.write(partial(links.delete_person, expected=person)):
                break
        await self._catalog.refresh()
        # The cache also has the decisions under the keys of the person's other ids.
        erased_experiments = {experiment_key for experiment_key, _ in erased_keys}
        keys = [key for key in possible_keys if key[0] in erased_experiments]
        if self._cache and keys:
            retry_task = asyncio.create_task(self._retry_cache_deletion(self._cache, keys))
            self._retry_tasks.add(retry_task)
            retry_task.add_done_callback(self._retry_tasks.discard)
            await asyncio.sleep(CACHE_WRITE_DELAY_SECONDS)
            await self._delete_from_cache(self._cache, keys)
        if journal := self._journal_service.journal:
            decision_ids = [decision_id for _, decision_id in possible_keys]
            await journal.delete_dead_letters(decision_ids + (person.digests if person else []))
        return dict(sorted(entry_counts.items()))

    async def _erase_stored_decisions(
        self, actor: str, possible_keys: list[_DecisionKey], entry_counts: Counter[str]
    ) -> list[_DecisionKey]:
        """Return the keys that had a decision, and add the deleted reward entries to `entry_counts`."""
        stored = await decisions.find_decisions(self._database, possible_keys) if possible_keys else []
        keys = [key for key, decision in zip(possible_keys, stored, strict=True) if decision]
        for chunk in batched(keys, MAX_EXPERIMENTS_PER_TRANSACTION, strict=False):
            entry_counts.update(
                await self._database.write(
                    partial(_erase_decisions, actor, chunk), timeout_seconds=TRANSACTION_TIMEOUT_SECONDS
                )
            )
        return keys

    async def _drain_journal(self) -> None:
        """Replay the journal first, since a queued reward of the unit would otherwise outlive the erasure."""
        try:
            await self._journal_service.replay_journal()
        except UnavailableError as error:
            raise UnavailableError(
                f"nothing was erased, since the journal cannot be emptied: {error}"
            ) from None

    async def _delete_from_cache(self, cache: Cache, keys: list[_DecisionKey]) -> None:
        for experiment_key, decision_id in keys:
            if experiment := self._catalog.experiments_by_key.get(experiment_key):
                cache_epoch, erasure_count = self._catalog.version.cache_epoch, experiment.row.erasure_count
                await delete_erased_decision(cache, cache_epoch, experiment_key, erasure_count, decision_id)

    async def _retry_cache_deletion(self, cache: Cache, keys: list[_DecisionKey]) -> None:
        """Delete the cache keys again after a delay, until Redis accepts.

        A slow worker may have written them after the first deletion. If that deletion failed, repeating the
        erasure would not help, because the database no longer says which keys to delete.
        """
        while True:
            await asyncio.sleep(RETRY_DELAY_SECONDS)
            with suppress(UnavailableError):
                return await self._delete_from_cache(cache, keys)


def _erase_decisions(actor: str, keys: Iterable[_DecisionKey], connection: Connection) -> dict[str, int]:
    revision = increment_revision(connection)
    deletion.lock_rewards_table(connection)
    entry_counts = Counter[str]()
    for experiment_key, decision_id in keys:
        # Check again under the lock. After a concurrent erasure the unit can enrol again between the recount
        # and the deletion, and that decision would be deleted without being in the baseline.
        experiment = experiments.find_experiment(connection, experiment_key)
        if experiment and decisions.has_decision(connection, experiment_key, decision_id):
            entry_counts[experiment.id] += move_to_baseline(
                connection, experiment_key, experiment, [decision_id]
            )
            deletion.delete_decisions(connection, experiment_key, [decision_id])
            experiments.invalidate_cached_decisions(connection, experiment_key, revision)
    change_log.record_change(connection, actor, "erase_unit", None, {"experiments": sorted(entry_counts)})
    return entry_counts
