"""Link unit ids.

A `choose` that has just found no link may still insert a decision, and cache it, after the link commits. A
link therefore stores a provisional row for every decision id that its ids could get, and blocks their cache
keys for a moment. `LinkReviewJob` then counts such decisions, and deletes the rows that stayed unused.
"""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import batched

from sqlalchemy import Connection

from banditd.cache import linked_decisions as cached_links
from banditd.cache.client import Cache
from banditd.config import Config
from banditd.database import links
from banditd.database.backends.base import Database
from banditd.database.decisions import find_decisions
from banditd.database.linked_decisions import find_members
from banditd.database.links import DecisionLink
from banditd.database.revisions import lock_catalog
from banditd.domain.assignment import get_decision_id
from banditd.domain.links import LinkBatch, LinkStatus, compute_unit_digest
from banditd.domain.unit_ids import is_placeholder_id
from banditd.engine.admin.catalog_change import commit_catalog_change
from banditd.engine.catalog.catalog import MAX_CURRENT_AGE_SECONDS, Catalog
from banditd.engine.catalog.loaded_experiment import LoadedExperiment
from banditd.engine.links.review import build_cache_keys, compute_chunk_size, count_new_decisions
from banditd.errors import UnavailableError
from banditd.runtime.batcher import Batcher
from banditd.runtime.clock import get_time

TIMEOUT_SECONDS = 8.0
CACHE_WRITE_MARGIN_SECONDS = 0.5
"""Added to `choose_timeout`, it covers the time from a lookup in the database to the write to the cache."""
MAX_ATTEMPTS = 3

type _UnitId = str | int


@dataclass(slots=True)
class _Request:
    unit_id: _UnitId
    alias: _UnitId
    is_trusted: bool
    unit_digest: str
    alias_digest: str
    status: LinkStatus | None = None


class LinkService:
    def __init__(self, config: Config, database: Database, cache: Cache | None, catalog: Catalog) -> None:
        self._database = database
        self._cache = cache
        self._catalog = catalog
        self._race_seconds = config.choose_timeout + CACHE_WRITE_MARGIN_SECONDS
        self._is_enabled_everywhere = False
        self._enabling_lock = asyncio.Lock()
        self._commits = Batcher(self._commit_links, timeout_seconds=TIMEOUT_SECONDS, max_concurrency=1)

    async def link_units(
        self, pairs: Sequence[tuple[_UnitId, _UnitId]], *, is_trusted: bool = True
    ) -> list[LinkStatus]:
        """Link each (unit id, alias) in order, and return the statuses. It is idempotent.

        `is_trusted` is False for a browser key. Raises `UnavailableError` if the database does not respond.
        """
        statuses: list[LinkStatus] = ["invalid"] * len(pairs)
        valid_indexes = [index for index, pair in enumerate(pairs) if not any(map(is_placeholder_id, pair))]
        for indexes in batched(valid_indexes, compute_chunk_size(self._catalog), strict=False):
            hash_id = partial(compute_unit_digest, await self._enable_linking())
            requests = [
                _Request(unit_id, alias, is_trusted, hash_id(unit_id), hash_id(alias))
                for unit_id, alias in map(pairs.__getitem__, indexes)
            ]
            await self._commits.submit(requests)
            for index, request in zip(indexes, requests, strict=True):
                if request.status is None:
                    raise UnavailableError("the database did not confirm the link; retry it")
                statuses[index] = request.status
        return statuses

    async def _enable_linking(self) -> str:
        """Return the key of unit digests, once every worker has had the time to learn that links exist."""
        async with self._enabling_lock:
            if not (self._is_enabled_everywhere and self._catalog.link_key):
                enabled_at = await self._database.read(links.find_enabled_time)
                if enabled_at is None:
                    enabled_at = await commit_catalog_change(
                        self._database, self._catalog, partial(links.enable_linking, now=get_time())
                    )
                await asyncio.sleep(MAX_CURRENT_AGE_SECONDS - max(get_time() - enabled_at, 0))
                await self._catalog.refresh()
                self._is_enabled_everywhere = True
        return self._catalog.link_key or ""

    async def _commit_links(self, requests: list[_Request]) -> None:
        # Most requests repeat a link, as on every page view of a signed-in user, and need no transaction.
        members = await find_members(self._database, _list_digests(requests))
        new_requests = []
        for request in requests:
            unit, alias = members.get(request.unit_digest), members.get(request.alias_digest)
            if unit and alias:
                request.status = "duplicate" if unit.person == alias.person else "conflict"
            else:
                new_requests.append(request)
        for chunk in batched(new_requests, compute_chunk_size(self._catalog), strict=False):
            await self._commit_chunk(chunk)

    async def _commit_chunk(self, requests: Sequence[_Request]) -> None:
        for _ in range(MAX_ATTEMPTS):
            revision = self._catalog.version.revision
            experiments = list(self._catalog.experiments_by_key.values())
            rows = await self._build_rows(requests, experiments)
            known_keys = {experiment.key for experiment in experiments}
            operation = partial(self._save_links, requests, rows, known_keys, revision)
            if result := await self._database.write(operation, timeout_seconds=TIMEOUT_SECONDS):
                break
            await self._catalog.refresh()
        else:
            return
        statuses, decision_keys = result
        if self._cache:
            with suppress(UnavailableError):  # The review deletes the keys once Redis responds.
                cache_keys = build_cache_keys(self._catalog, decision_keys)
                await cached_links.block_keys(self._cache, cache_keys, self._race_seconds)
        for request, status in zip(requests, statuses, strict=True):
            request.status = status

    async def _build_rows(
        self, requests: Sequence[_Request], experiments: Sequence[LoadedExperiment]
    ) -> dict[str, list[DecisionLink]]:
        """Return the links of each id, by its digest, with no person yet."""
        unit_ids = {request.unit_digest: request.unit_id for request in requests}
        unit_ids |= {request.alias_digest: request.alias for request in requests}
        rows: dict[str, list[DecisionLink]] = {digest: [] for digest in unit_ids}
        # A finished experiment enrols nobody, so only the decisions that it has need a row.
        finished: list[tuple[str, DecisionLink]] = []
        for digest, unit_id in unit_ids.items():
            for experiment in experiments:
                for decision_id in experiment.list_decision_ids(unit_id):
                    row = DecisionLink(experiment.key, decision_id, "", True)
                    if experiment.definition.state == "finished":
                        finished.append((digest, row))
                    else:
                        rows[digest].append(row)
        stored = await find_decisions(self._database, [row[:2] for _, row in finished]) if finished else []
        for (digest, row), decision in zip(finished, stored, strict=True):
            if decision:
                rows[digest].append(row)
        return rows

    def _save_links(
        self,
        requests: Sequence[_Request],
        rows_by_digest: dict[str, list[DecisionLink]],
        known_keys: set[int],
        revision: int,
        connection: Connection,
    ) -> tuple[list[LinkStatus], list[tuple[int, str]]] | None:
        """Return the statuses and the persons' decision keys, or None if an experiment has no rows yet."""
        lock_catalog(connection)
        if not known_keys.issuperset(links.list_experiments_changed_since(connection, revision)):
            return None
        members = links.get_members(connection, _list_digests(requests))
        id_counts = links.count_ids(connection, {member.person for member in members.values()})
        batch = LinkBatch(members, id_counts)
        statuses = [
            batch.apply_link(request.unit_digest, request.alias_digest, is_trusted=request.is_trusted)
            for request in requests
        ]
        if not batch.changed_members:
            return statuses, []
        rows = {
            row[:2]: row._replace(person=member.person)
            for digest, member in batch.changed_members.items()
            if digest not in members
            for row in rows_by_digest[digest]
        }
        persons = set(id_counts)
        for request, status in zip(requests, statuses, strict=True):
            if status == "linked" and (person := batch.get_person(request.alias_digest)) not in persons:
                persons.add(person)
                rows |= {row[:2]: row for row in self._build_anchors(request.alias, person)}
        persons = {member.person for member in batch.changed_members.values()}
        links.save_members(connection, batch.changed_members)
        links.save_decision_links(connection, rows.values())
        count_new_decisions(connection, persons)
        links.schedule_review(connection, persons, get_time() + self._race_seconds, is_final=False)
        return statuses, links.list_decision_keys(connection, persons) if self._cache else []

    def _build_anchors(self, alias: _UnitId, person: str) -> Iterator[DecisionLink]:
        """Keep the draws of a person's first alias, so that signing in enrols no visitor who was excluded."""
        for experiment in self._catalog.experiments.values():
            exclusion_key = experiment.compute_exclusion_key(alias)
            definition = experiment.definition
            if definition.state != "finished" and (definition.traffic < 1 or exclusion_key is not None):
                unit_hash = experiment.hasher.hash_unit(alias)
                row = DecisionLink(experiment.key, get_decision_id(unit_hash), person, False)
                yield row._replace(unit_hash=unit_hash.hex(), exclusion_key=exclusion_key)


def _list_digests(requests: Sequence[_Request]) -> set[str]:
    return {digest for request in requests for digest in (request.unit_digest, request.alias_digest)}
