"""Queries of results, for the API and the console."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

import orjson

from banditd.database import history, results
from banditd.database.backends.base import Database
from banditd.domain.export_query import ExportFormat, ExportKind, ExportQuery
from banditd.engine.catalog.loaded_experiment import LoadedExperiment
from banditd.engine.health.signals import HealthSignals
from banditd.engine.results.aggregates import VersionedAggregates
from banditd.engine.results.aggregator import Aggregator
from banditd.engine.results.export import EXPORTS
from banditd.engine.results.export_csv import stream_csv
from banditd.engine.results.export_parquet import MAX_ENCODERS, stream_parquet
from banditd.engine.results.model_updater import ModelUpdater
from banditd.errors import NotFoundError, UnavailableError
from banditd.runtime.clock import get_time

MAX_CONCURRENT_FITS = 2
LARGE_CELL_COUNT = 500
"""Segments times variants, from which a fit counts as large."""


class ResultQueries:
    def __init__(
        self,
        database: Database,
        aggregator: Aggregator,
        model_updater: ModelUpdater,
        health_signals: HealthSignals,
    ) -> None:
        self._database = database
        self._aggregator = aggregator
        self._model_updater = model_updater
        self._health_signals = health_signals
        self._stats_locks: WeakValueDictionary[int, asyncio.Lock] = WeakValueDictionary()
        # Fits take memory and database connections. Large ones have slots of their own, so that they
        # cannot delay small ones.
        self._small_fit_slots = asyncio.Semaphore(MAX_CONCURRENT_FITS)
        self._large_fit_slots = asyncio.Semaphore(MAX_CONCURRENT_FITS)
        self._encoder_slots = asyncio.Semaphore(MAX_ENCODERS)

    async def get_stats_json(self, experiment: LoadedExperiment) -> str:
        """Return the experiment's `Stats`, including every decision and reward that has been acknowledged."""
        is_large = experiment.size.cell_count >= LARGE_CELL_COUNT
        async with self._stats_locks.setdefault(experiment.key, asyncio.Lock()):
            with suppress(UnavailableError):
                await self._health_signals.flush_experiment_signals(experiment)
            stored = await self._database.read(
                lambda connection: results.find_report(connection, experiment.key, get_time())
            )
            if stored is None:
                raise NotFoundError(f"there is no experiment {experiment.id!r}")
            report_json, is_current = stored
            if is_current:
                return report_json
            async with self._large_fit_slots if is_large else self._small_fit_slots:
                with suppress(UnavailableError):  # If the database cannot write, the stored report is served.
                    for versioned in await self._aggregate_and_inspect(experiment.key):
                        report_json = await self._model_updater.update_now(versioned, is_paced=True)
        return report_json

    async def _aggregate_and_inspect(self, experiment_key: int) -> list[VersionedAggregates]:
        """Aggregate again whenever an inspector has changed the results, as a suspension does."""
        aggregated = await self._aggregator.aggregate_experiments([experiment_key], wait=True)
        for _ in self._aggregator.inspectors:
            if not (aggregated and await self._aggregator.run_inspectors(aggregated[0], is_awaited=True)):
                break
            aggregated = await self._aggregator.aggregate_experiments([experiment_key], wait=True)
        return aggregated

    async def get_history_json(self, experiment: LoadedExperiment, max_points: int) -> bytes:
        points = await self._database.read(
            lambda connection: history.list_points(connection, experiment.key, max_points)
        )
        return orjson.dumps({"points": [_upgrade_point(point) for point in points]})

    async def get_overview(self) -> tuple[Sequence[Any], Sequence[Any]]:
        """Return the summaries and counts of all experiments, as `database.results.get_overview` does."""
        self._database.raise_if_writes_blocked()
        return await self._database.read(results.get_overview)

    async def open_export(
        self, experiment: LoadedExperiment, kind: ExportKind, file_format: ExportFormat, query: ExportQuery
    ) -> tuple[AsyncGenerator[bytes], str]:
        """Return the chunks of the file, which the caller must close, and the cursor for the next export."""
        export = EXPORTS[kind](self._database, experiment)
        next_cursor = await export.apply_query(query)
        chunks = stream_csv(export) if file_format == "csv" else stream_parquet(export, self._encoder_slots)
        return chunks, next_cursor


def _upgrade_point(point_json: str) -> object:
    """Return a history point to serialize. The gain of format 1 was over an even split, so it is omitted."""
    if '"gain_interval":' in point_json:
        return orjson.Fragment(point_json)
    return orjson.loads(point_json) | {"gain": None, "gain_interval": None}
