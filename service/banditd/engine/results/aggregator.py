"""Add deltas to the stored evidence, counts and Q values.

This is cheap, so counts do not wait for the model.
"""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any

import orjson
from pydantic import model_validator
from sqlalchemy import Connection

from banditd.database import results
from banditd.database.backends.base import Database
from banditd.database.results import AggregatesRow, AggregationInput, WriteSchedule
from banditd.domain.experiment import Experiment
from banditd.domain.storage_format import deserialize_definition
from banditd.engine.catalog.catalog import Catalog
from banditd.engine.catalog.loaded_experiment import LoadedExperiment
from banditd.engine.catalog.snapshot_sync import SnapshotSync
from banditd.engine.results.aggregates import VersionedAggregates
from banditd.engine.results.evidence_log import build_log_entry, is_checkpoint_due, load_aggregates
from banditd.engine.results.lost_variants import store_lost_variants
from banditd.engine.results.model_updater import ModelUpdater, compute_model_update
from banditd.engine.results.pacing import reset_after_clock_step
from banditd.errors import NotFoundError, UnavailableError, UnreadableDefinitionError
from banditd.learning.analysis.verdict import Conclusion
from banditd.runtime.clock import get_time
from banditd.runtime.faults import record_fault

EAGER_DECISION_LIMIT = 10_000
"""An experiment with fewer decisions does not wait for the scan, since it learns most from each event."""
EAGER_DECISION_BATCHES = 10
"""The number of decision commits that trigger such an aggregation. One reward does so too."""
DELAY_PER_EXPERIMENT_SECONDS = 0.04
"""The sleep after a round, for each experiment in it, so that many busy experiments cost no more than one."""
SCAN_INTERVAL_SECONDS = 0.4
MAX_ROUND_SECONDS = 1.4
"""The longest time between two aggregations.

Counts may lag by two seconds, which includes publishing them.
"""
MODEL_UPDATE_LEASE_SECONDS = 3.0
"""The time after an aggregation from which another worker may do the model update."""
MAX_EXPERIMENTS_PER_TRANSACTION = 50
MAX_CELLS_PER_TRANSACTION = 40_000
"""Segments times variants, summed over the experiments. The size of the evidence grows with it."""
MAX_SETTINGS_BYTES_PER_TRANSACTION = 2 * 1024 * 1024
MIN_TIMEOUT_SECONDS = 3.0
MAX_TIMEOUT_SECONDS = 600.0

type Inspector = Callable[[VersionedAggregates, bool], Awaitable[bool]]
"""Reacts to new aggregates, and returns whether it has made them out of date. The second argument says
whether a caller is waiting for the results."""


class _ExperimentWithoutPayloads(Experiment):
    """Results do not depend on payloads, which can take far more time and memory than the evidence."""

    @model_validator(mode="before")
    @classmethod
    def _drop_payloads(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return fields | {"variants": [variant | {"payload": None} for variant in fields.get("variants", ())]}


def aggregate_deltas(
    database: Database, connection: Connection, experiment_keys: Collection[int], *, wait: bool = False
) -> list[VersionedAggregates]:
    """Consume the experiments' deltas in the caller's transaction.

    Without `wait`, an experiment whose results another transaction has locked is skipped.
    """
    now = get_time()
    inputs = results.lock_and_consume_deltas(connection, experiment_keys, wait=wait)
    outputs = database.run_cpu_bound(lambda: [_apply_deltas(item, now) for item in inputs])
    if outputs:
        results.save_aggregates(
            connection, [row for _, row in outputs], now, stale_at=now + MODEL_UPDATE_LEASE_SECONDS
        )
    return [versioned for versioned, _ in outputs]


def aggregate_and_update_model(database: Database, connection: Connection, experiment_key: int) -> None:
    """Do both in the caller's transaction, so that its change, the weights and the report commit together."""
    [versioned] = aggregate_deltas(database, connection, [experiment_key], wait=True)
    model_update = database.run_cpu_bound(lambda: compute_model_update(versioned))
    results.save_model_updates(connection, [model_update._replace(schedule=WriteSchedule())])


def _apply_deltas(stored: AggregationInput, now: float) -> tuple[VersionedAggregates, AggregatesRow]:
    experiment = deserialize_definition(_ExperimentWithoutPayloads, stored.definition)
    aggregates = load_aggregates(experiment, stored.evidence, stored.log_entries, stored.counters_json)
    if stored.conclusion_json:
        aggregates.learner.conclusion = Conclusion.model_validate_json(stored.conclusion_json)
    previous_memory = aggregates.learner.memory
    aggregates.add_deltas(deltas := orjson.loads(stored.deltas_json))
    aggregates.learner.update_policy_memory(now)
    aggregates.counters.activity.discard_old_signals(now)

    version, entry = stored.version + 1, build_log_entry(aggregates, stored.deltas_json)
    has_changed = bool(deltas) or aggregates.learner.memory is not previous_memory
    rewrites_evidence = has_changed and is_checkpoint_due(stored.evidence, [*stored.log_entries, entry])
    schedule = reset_after_clock_step(stored.schedule, now, stored.aggregated_at)
    row = AggregatesRow(
        stored.experiment_key,
        experiment.storage_id,
        aggregates.serialize_evidence() if rewrites_evidence else None,
        aggregates.serialize_counters(),
        aggregates.build_variant_rows(),
        schedule,
        keeps_evidence=not rewrites_evidence,
        log_entry=(version, entry) if has_changed and not rewrites_evidence else None,
    )
    # Stored integers take as little as one byte, and in memory every number takes eight.
    cell_count = len(experiment.variants) * aggregates.learner.design.segments.count
    cell_count *= 1 + len(aggregates.learner.design.guardrails)
    memory_bytes = 32_000 + 200 * cell_count + 8 * len(row.evidence or stored.evidence or b"")
    versioned = VersionedAggregates(
        stored.experiment_key, version, aggregates, schedule, memory_bytes, has_new_events=bool(deltas)
    )
    return versioned, row


class Aggregator:
    def __init__(
        self, database: Database, catalog: Catalog, snapshot_sync: SnapshotSync, model_updater: ModelUpdater
    ) -> None:
        self._database = database
        self._catalog = catalog
        self._snapshot_sync = snapshot_sync
        self._model_updater = model_updater
        self.inspectors: list[Inspector] = []
        self._dirty_keys: set[int] = set()
        self._scheduled_times: dict[int, float] = {}
        """By experiment key, the monotonic time from which it is due although it has no new events."""
        self._decision_batch_counts: Counter[int] = Counter()
        self._has_dirty_keys = asyncio.Event()
        self._next_scan_at = 0.0
        self._timeout_seconds = MIN_TIMEOUT_SECONDS

    def mark_dirty(self, experiments: Iterable[LoadedExperiment]) -> None:
        """Report that experiments may have new events. Large ones are left to the periodic scan."""
        self._dirty_keys.update(
            experiment.key for experiment in experiments if experiment.decision_count < EAGER_DECISION_LIMIT
        )
        if self._dirty_keys:
            self._has_dirty_keys.set()

    def count_decision_batch(self, experiments: Iterable[LoadedExperiment]) -> None:
        """Report committed decisions. A trickle is left to the periodic scan, which writes less often."""
        for experiment in experiments:
            self._decision_batch_counts[experiment.key] += 1
            if self._decision_batch_counts[experiment.key] >= EAGER_DECISION_BATCHES:
                self.mark_dirty([experiment])

    def schedule_aggregation(self, experiment_key: int, delay_seconds: float) -> None:
        self._scheduled_times[experiment_key] = time.monotonic() + delay_seconds

    async def run_inspectors(self, versioned: VersionedAggregates, *, is_awaited: bool = False) -> bool:
        """Return whether an inspector has made the aggregates out of date. The others are then skipped."""
        for inspector in self.inspectors:
            try:
                if await inspector(versioned, is_awaited):
                    return True
            except NotFoundError, UnavailableError:
                pass  # The experiment has just been deleted, or the store's client has recorded the fault.
            except Exception:
                experiment_id = versioned.aggregates.experiment.id
                record_fault("internal", "an inspection failed", experiment=experiment_id, exc_info=True)
        return False

    async def aggregate_due_experiments(self) -> None:
        """Run one round: wait for work, aggregate it, queue the model updates, and sleep."""
        experiment_keys = await self._wait_for_due_keys()
        started_at = time.monotonic()
        for chunk in self._split_into_transactions(experiment_keys):
            aggregated = await self.aggregate_experiments(chunk)
            for versioned in aggregated:
                # The inspectors come first, because the aggregates must not be used by two threads at once.
                if not await self.run_inspectors(versioned):
                    self._model_updater.enqueue_update(versioned)
            await self._snapshot_sync.publish_snapshots(
                [versioned.experiment_key for versioned in aggregated]
            )
        max_delay_seconds = max(MAX_ROUND_SECONDS - (time.monotonic() - started_at), SCAN_INTERVAL_SECONDS)
        await asyncio.sleep(min(DELAY_PER_EXPERIMENT_SECONDS * len(experiment_keys), max_delay_seconds))

    async def aggregate_experiments(
        self, experiment_keys: Collection[int], *, wait: bool = False
    ) -> list[VersionedAggregates]:
        """Aggregate in one transaction. An experiment that fails is logged, and omitted from the result."""
        started_at = time.monotonic()
        try:
            return await self._database.write(
                lambda connection: aggregate_deltas(self._database, connection, experiment_keys, wait=wait),
                timeout_seconds=self._timeout_seconds,
            )
        except Exception as error:
            is_unreadable = isinstance(error, UnreadableDefinitionError)
            if isinstance(error, UnavailableError) and not is_unreadable:
                raise
            if len(experiment_keys) > 1:  # Retry one by one, so that one experiment cannot block the others.
                return [item for key in experiment_keys for item in await self.aggregate_experiments([key])]
            if not is_unreadable and await self._store_lost_variants(*experiment_keys):
                return await self.aggregate_experiments(experiment_keys, wait=wait)
            if not is_unreadable:  # The catalog reports an unreadable definition when it loads it.
                record_fault(
                    "internal", "an aggregation failed", experiment=next(iter(experiment_keys)), exc_info=True
                )
            return []
        finally:
            # A backlog that cannot be aggregated within the timeout would only grow, so the timeout adapts.
            elapsed_seconds = time.monotonic() - started_at
            self._timeout_seconds = min(max(3 * elapsed_seconds, MIN_TIMEOUT_SECONDS), MAX_TIMEOUT_SECONDS)

    async def _store_lost_variants(self, experiment_key: int) -> bool:
        return await self._database.write(
            lambda connection: store_lost_variants(connection, experiment_key),
            timeout_seconds=MAX_TIMEOUT_SECONDS,
        )

    def _split_into_transactions(self, experiment_keys: Collection[int]) -> Iterator[list[int]]:
        """Yield chunks of bounded memory, in random order, so that a full model queue starves none."""
        chunk: list[int] = []
        cell_count = settings_bytes = 0
        for key in random.sample(list(experiment_keys), len(experiment_keys)):
            chunk.append(key)
            experiment = self._catalog.experiments_by_key.get(key)
            cell_count += experiment.size.cell_count if experiment else MAX_CELLS_PER_TRANSACTION
            settings_bytes += experiment.size.settings_bytes if experiment else 0
            if (
                len(chunk) == MAX_EXPERIMENTS_PER_TRANSACTION
                or cell_count >= MAX_CELLS_PER_TRANSACTION
                or settings_bytes >= MAX_SETTINGS_BYTES_PER_TRANSACTION
            ):
                yield chunk
                chunk, cell_count, settings_bytes = [], 0, 0
        if chunk:
            yield chunk

    def _needs_queueing(self, experiment_key: int) -> bool:
        """Return whether aggregating an experiment without deltas would lead to a model update."""
        experiment = self._catalog.experiments_by_key.get(experiment_key)
        is_readable = experiment is not None and not experiment.unreadable_reason
        return is_readable and self._model_updater.has_room_for(experiment_key)

    async def _wait_for_due_keys(self) -> set[int]:
        with suppress(TimeoutError):
            async with asyncio.timeout(self._next_scan_at - time.monotonic()):
                await self._has_dirty_keys.wait()
        self._has_dirty_keys.clear()
        keys, self._dirty_keys = self._dirty_keys, set()
        if time.monotonic() >= self._next_scan_at:
            self._next_scan_at = time.monotonic() + SCAN_INTERVAL_SECONDS
            now = get_time()
            aggregated_before = now - 1.5 * SCAN_INTERVAL_SECONDS
            keys_with_deltas, stale_keys = await self._database.read(
                lambda connection: (
                    results.list_experiments_with_deltas(connection, aggregated_before, now),
                    results.list_stale_experiments(connection, now),
                )
            )
            stale_keys = [key for key in stale_keys if self._needs_queueing(key)]
            keys.update(keys_with_deltas, stale_keys[:MAX_EXPERIMENTS_PER_TRANSACTION])
            for key in [key for key, due_at in self._scheduled_times.items() if due_at <= time.monotonic()]:
                del self._scheduled_times[key]
                keys.add(key)
        for key in keys:
            del self._decision_batch_counts[key]
        # The deltas of an unreadable experiment wait for a worker that can read it.
        return keys - {experiment.key for experiment in self._catalog.unreadable_runs}
