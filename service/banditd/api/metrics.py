"""`GET /metrics`: the experiments' results from the database, and the counters of this instance's workers."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version

from fastapi import Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, REGISTRY, Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily, InfoMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector

from banditd.api.experiment_metrics import format_experiment_metrics
from banditd.engine.engine import Engine
from banditd.errors import UnavailableError
from banditd.web.request_metrics import convert_durations_to_histogram
from banditd.web.routing import READERS, ContextDependency, Router

router = Router("operations")

_BUILD_INFO = InfoMetricFamily("banditd_build", "The running version.", {"version": version("banditd")})


@router.route(
    "GET",
    "/metrics",
    READERS,
    name="metrics",
    response_class=Response,
    responses={200: {"content": {"text/plain": {}}}},
)
async def get_metrics(context: ContextDependency) -> Response:
    """Return Prometheus metrics. Those labelled `experiment` are the same on every replica."""
    experiment_metrics = b""
    with suppress(UnavailableError):  # The instance's metrics must stay available during an outage.
        experiment_metrics = await format_experiment_metrics(*await context.engine.queries.get_overview())
    collector = _InstanceCollector([family async for family in _collect_store_metrics(context.engine)])
    instance_metrics = await asyncio.to_thread(generate_latest, collector)
    return Response(instance_metrics + experiment_metrics, media_type=CONTENT_TYPE_PLAIN_0_0_4)


@dataclass
class _InstanceCollector:
    store_metrics: list[Metric]

    def collect(self) -> Iterator[Metric]:
        yield _BUILD_INFO
        yield from self.store_metrics
        yield from convert_durations_to_histogram(_collect_counters())


def _collect_counters() -> Iterator[Metric]:
    """Yield the counters of all workers under `banditd serve`, or of this process under another server."""
    if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
        yield from MultiProcessCollector(None).collect()  # type: ignore[no-untyped-call]
        return
    for family in REGISTRY.collect():
        # Export the same series in both modes: no process metrics, and no `_created` samples.
        if family.name.startswith("banditd_"):
            family.samples = [sample for sample in family.samples if not sample.name.endswith("_created")]
            yield family


async def _collect_store_metrics(engine: Engine) -> AsyncIterator[Metric]:
    with suppress(UnavailableError):  # While Redis is down the journal's size is unknown, so it is omitted.
        journal = engine.journal_service.journal
        depth = await journal.get_depth() if journal else 0
        dead_letter_count = await journal.get_dead_letter_count() if journal else 0
        yield GaugeMetricFamily("banditd_journal_depth", "Rewards waiting for the database.", depth)
        yield GaugeMetricFamily("banditd_journal_set_aside", "Unreadable journal entries.", dead_letter_count)
        yield GaugeMetricFamily(
            "banditd_journal_orphaned",
            "Rewards queued for the database that this one was copied from.",
            await engine.orphans.count_orphans(),
        )
    yield GaugeMetricFamily("banditd_journal_cap", "The maximum journal depth.", engine.config.journal_cap)
    with suppress(UnavailableError):
        count, age_seconds = await engine.outbox.measure_backlog() if engine.outbox.is_enabled else (0, 0)
        yield GaugeMetricFamily("banditd_notifications_pending", "Notifications not yet delivered.", count)
        yield GaugeMetricFamily(
            "banditd_notification_delay_seconds", "The age of the oldest pending notification.", age_seconds
        )
    store_up = GaugeMetricFamily(
        "banditd_store_up", "Whether this worker reaches the store.", labels=["store"]
    )
    for label, store in (("ledger", engine.database), ("cache", engine.cache)):
        if store:
            store_up.add_metric([label], store.breaker.is_closed)
    yield store_up
    database = engine.database
    yield GaugeMetricFamily(
        "banditd_database_read_only", "Whether the database refuses writes.", database.is_read_only
    )
    latency = database.latency
    yield GaugeMetricFamily(
        "banditd_database_latency_seconds", "The round-trip time to Postgres.", latency.seconds or 0
    )
    yield GaugeMetricFamily(
        "banditd_database_latency_timeout_ratio",
        "The network time of a decision, divided by BANDITD_CHOOSE_TIMEOUT.",
        latency.compute_timeout_share(engine.config.choose_timeout),
    )
