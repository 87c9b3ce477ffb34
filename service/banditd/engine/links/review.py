"""Review each new link twice, for decisions, rewards and cache writes that were concurrent with it."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from typing import Any

from sqlalchemy import Connection

from banditd.cache import linked_decisions as cached_links
from banditd.cache.client import Cache
from banditd.cache.decisions import build_key
from banditd.database import links
from banditd.database.backends.base import Database
from banditd.database.links import DecisionLink
from banditd.database.revisions import lock_catalog
from banditd.domain.deltas import ResultDelta
from banditd.domain.links import count_overlap
from banditd.engine.catalog.catalog import Catalog
from banditd.engine.links.unmatched_rewards import delete_expired_rewards, replay_unmatched_rewards
from banditd.runtime.clock import get_time

FINAL_REVIEW_DELAY_SECONDS = 30.0
"""It exceeds the time for which a statement without a response can still commit."""
MAX_PERSONS_PER_TRANSACTION = 500
MAX_ROWS_PER_TRANSACTION = 10_000
"""Ids times experiments. A transaction holds the catalog's lock, so it must be short."""
TIMEOUT_SECONDS = 8.0


class LinkReviewJob:
    def __init__(self, database: Database, cache: Cache | None, catalog: Catalog) -> None:
        self._database = database
        self._cache = cache
        self._catalog = catalog

    async def review_due_links(self) -> None:
        """A review stays due until Redis has deleted the person's keys, so it outlasts any outage."""
        while self._catalog.link_key:
            limit = compute_chunk_size(self._catalog)
            reviews = await self._database.read(partial(links.list_due_reviews, now=get_time(), limit=limit))
            if not reviews:
                return
            if self._cache:
                persons = [review.person for review in reviews]
                keys = await self._database.read(partial(links.list_decision_keys, persons=persons))
                await cached_links.delete_keys(self._cache, build_cache_keys(self._catalog, keys))
            # By the final review, every reward that was concurrent with the link has been committed.
            if final_persons := [review.person for review in reviews if review.is_final]:
                await replay_unmatched_rewards(self._database, final_persons)
            await self._database.write(partial(_complete_reviews, reviews), timeout_seconds=TIMEOUT_SECONDS)

    async def delete_unmatched_rewards(self) -> None:
        if self._catalog.link_key:
            await delete_expired_rewards(self._database)


def compute_chunk_size(catalog: Catalog) -> int:
    """Return the number of links that one transaction may handle."""
    row_count = 2 * max(len(catalog.experiments_by_key), 1)
    return max(1, min(MAX_PERSONS_PER_TRANSACTION, MAX_ROWS_PER_TRANSACTION // row_count))


def build_cache_keys(catalog: Catalog, decision_keys: Iterable[tuple[int, str]]) -> list[str]:
    return [
        build_key(experiment.cache_prefix, decision_id)
        for experiment_key, decision_id in decision_keys
        if (experiment := catalog.experiments_by_key.get(experiment_key))
    ]


def count_new_decisions(connection: Connection, persons: Collection[str]) -> None:
    """Copy the persons' uncounted decisions to their links, and add their overlap to the results."""
    pairs_by_person: dict[tuple[int, str], list[tuple[DecisionLink, DecisionLink]]] = defaultdict(list)
    for stored, updated in links.list_decided_links(connection, persons):
        pairs_by_person[stored.experiment, stored.person].append((stored, updated))
    new_links: list[DecisionLink] = []
    deltas: dict[int, ResultDelta] = {}
    for (experiment_key, _), pairs in pairs_by_person.items():
        if uncounted := [updated for stored, updated in pairs if stored.variant is None]:
            new_links += uncounted
            before, after = (
                count_overlap(link.variant for link in version if link.variant is not None)
                for version in zip(*pairs, strict=True)
            )
            if before != after:
                delta = deltas.setdefault(experiment_key, ResultDelta(linked_people=[]))
                delta["linked_people"].append((after[0] - before[0], after[1] - before[1]))
    links.save_decision_links(connection, new_links)
    links.insert_deltas(connection, deltas)


def _complete_reviews(reviews: Sequence[Any], connection: Connection) -> None:
    lock_catalog(connection)
    # A review that has changed was completed by another worker, or belongs to a newer link.
    unchanged = set(reviews) & set(links.list_reviews(connection, [review.person for review in reviews]))
    count_new_decisions(connection, [review.person for review in unchanged])
    links.finish_reviews(connection, [review.person for review in unchanged if review.is_final])
    first_reviewed = [review.person for review in unchanged if not review.is_final]
    links.schedule_review(connection, first_reviewed, get_time() + FINAL_REVIEW_DELAY_SECONDS, is_final=True)
