"""Compare the results in both stores with the events, and optionally repair them, under live traffic."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Sequence
from typing import NamedTuple

from banditd.cache import decisions as cached_decisions
from banditd.cache import snapshots as cached_snapshots
from banditd.cache.client import Cache
from banditd.database import results
from banditd.database.backends.base import Database
from banditd.database.decisions import find_decisions
from banditd.engine.catalog.catalog import Catalog
from banditd.engine.catalog.loaded_experiment import LoadedExperiment
from banditd.engine.catalog.snapshot_sync import SnapshotSync
from banditd.engine.maintenance.recount import Mismatch, recount_experiment
from banditd.engine.maintenance.repair import repair_experiment
from banditd.errors import ConflictError, NotFoundError, UnavailableError, UnreadableDefinitionError

MAX_CACHE_LAG_SECONDS = 2.0


class CheckResult(NamedTuple):
    """The field names are keys of `banditd check --json`."""

    experiment: str
    decisions: int
    mismatches: list[Mismatch]
    repaired: bool


class ConsistencyChecker:
    def __init__(
        self, database: Database, cache: Cache | None, catalog: Catalog, snapshot_sync: SnapshotSync
    ) -> None:
        self._database = database
        self._cache = cache
        self._catalog = catalog
        self._snapshot_sync = snapshot_sync

    async def check_consistency(
        self, experiments: Sequence[LoadedExperiment], *, repair: bool
    ) -> AsyncIterator[CheckResult]:
        """Yield the result of each experiment, except one that is deleted during the check."""
        # The task holds the scan's error, so that the database is still checked when Redis is unreachable.
        cache_scan = asyncio.create_task(self._count_wrong_cached_decisions(experiments))
        await asyncio.wait([cache_scan])
        for experiment in experiments:
            try:
                yield await self._check_experiment(experiment, cache_scan, repair)
            except NotFoundError:
                continue
            except (ConflictError, UnreadableDefinitionError) as error:
                yield CheckResult(
                    experiment.storage_id,
                    experiment.decision_count,
                    [Mismatch("ledger", str(error))],
                    repaired=False,
                )

    async def _check_experiment(
        self, experiment: LoadedExperiment, cache_scan: Awaitable[Counter[str]], repair: bool
    ) -> CheckResult:
        recount = await recount_experiment(self._database, experiment.key)
        decision_count = int(recount.expected.learner.totals.count.sum())
        if repair and recount.mismatches:
            await repair_experiment(self._database, experiment.key)
            await self._catalog.refresh()
            await self._snapshot_sync.publish_snapshots([experiment.key])
        try:
            cache_mismatches = (
                await self._check_cache(self._cache, experiment.key, await cache_scan) if self._cache else []
            )
        except UnavailableError as error:
            unchecked = Mismatch("redis", f"it could not be checked: {error.format_for_operator()}")
            return CheckResult(
                experiment.storage_id, decision_count, [*recount.mismatches, unchecked], repaired=False
            )
        if repair and cache_mismatches:
            await self._snapshot_sync.discard_cache()
            await self._snapshot_sync.publish_snapshots(list(self._catalog.experiments_by_key))
        mismatches = recount.mismatches + cache_mismatches
        return CheckResult(
            experiment.storage_id, decision_count, mismatches, repaired=repair and bool(mismatches)
        )

    async def _check_cache(
        self, cache: Cache, experiment_key: int, wrong_counts: Counter[str]
    ) -> list[Mismatch]:
        try:
            details = [await self._compare_cached_snapshot(cache, experiment_key)]
        except ValueError, KeyError, TypeError:
            details = ["it holds an unreadable value"]
        # Only the current prefix matters. An erasure during the scan leaves its key under the previous one.
        experiment = self._catalog.experiments_by_key.get(experiment_key)
        if experiment and (count := wrong_counts[experiment.cache_prefix]):
            details.append(f"cached decisions that the database lacks, or that differ from its own: {count}")
        return [Mismatch("redis", detail) for detail in details if detail]

    async def _compare_cached_snapshot(self, cache: Cache, experiment_key: int) -> str | None:
        """Describe what is wrong with the snapshot in Redis. It may be missing, or briefly behind."""
        deadline = time.monotonic() + MAX_CACHE_LAG_SECONDS
        first_stored_version = None
        while True:
            await self._catalog.refresh()
            cache_epoch = self._catalog.version.cache_epoch
            cached = (await cached_snapshots.get_snapshots(cache, cache_epoch, [experiment_key])).get(
                experiment_key
            )
            snapshots = await self._database.read(
                lambda connection: results.get_snapshots(connection, [experiment_key]), snapshot=True
            )
            stored = snapshots.get(experiment_key)
            if cached is None or stored is None:
                return None
            if cached["version"] > stored["version"]:
                return "its results are newer than the database's, as after a restore"
            if cached["version"] == stored["version"]:
                return None if cached == stored else "its counts, Q or weights differ from the database's"
            first_stored_version = first_stored_version or stored["version"]
            if cached["version"] >= first_stored_version:
                return None  # Redis is keeping up, and only traffic keeps the two versions apart.
            if time.monotonic() > deadline:
                return f"its results are more than {MAX_CACHE_LAG_SECONDS:.0f} seconds behind the database's"
            await asyncio.sleep(0.1)

    async def _count_wrong_cached_decisions(self, experiments: Sequence[LoadedExperiment]) -> Counter[str]:
        """Scan Redis once, and count by key prefix the decisions that differ from the database's."""
        keys_by_prefix = {experiment.cache_prefix: experiment.key for experiment in experiments}
        wrong_counts = Counter[str]()
        if not (keys_by_prefix and self._cache):
            return wrong_counts
        async for page in self._cache.scan_keys(cached_decisions.KEY_PATTERN):
            parsed_keys = (cached_decisions.parse_key(key.decode(errors="replace")) for key in page)
            relevant = [
                (prefix, decision_id) for prefix, decision_id in parsed_keys if prefix in keys_by_prefix
            ]
            if not relevant:
                continue
            # Redis is read first, since everything in it was committed before it was cached.
            cached, linked_ids = await _read_cached_decisions(
                self._cache, [cached_decisions.build_key(*key) for key in relevant]
            )
            stored = await find_decisions(
                self._database,
                [
                    (keys_by_prefix[prefix], linked_ids.get(index, decision_id))
                    for index, (prefix, decision_id) in enumerate(relevant)
                ],
            )
            for (prefix, _), cached_decision, stored_decision in zip(relevant, cached, stored, strict=True):
                wrong_counts[prefix] += cached_decision is not None and cached_decision != stored_decision
        return wrong_counts


async def _read_cached_decisions(cache: Cache, keys: list[str]) -> tuple[Sequence[object], dict[int, str]]:
    """Like `get_decisions`, but a value that cannot be parsed is returned as its error."""
    try:
        return await cached_decisions.get_decisions(cache, keys)
    except ValueError as error:
        if len(keys) == 1:
            return [error], {}
        results = [await _read_cached_decisions(cache, [key]) for key in keys]
        linked_ids = {index: ids[0] for index, (_, ids) in enumerate(results) if ids}
        return [decision for [decision], _ in results], linked_ids
