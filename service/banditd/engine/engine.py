"""Construct the stores and services of one worker, and run its background jobs."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager, suppress

from banditd.cache.client import CALL_TIMEOUT_SECONDS, Cache
from banditd.config import Config
from banditd.database.backends.factory import create_database
from banditd.engine.admin.change_log import ChangeLog
from banditd.engine.admin.exchange_rates import ExchangeRateAdmin
from banditd.engine.admin.experiments import ExperimentAdmin
from banditd.engine.admin.keys import KeyAdmin
from banditd.engine.admin.sessions import SessionAdmin
from banditd.engine.automation.guardrails import GuardrailMonitor
from banditd.engine.automation.result_watcher import ResultWatcher
from banditd.engine.automation.scheduler import Scheduler
from banditd.engine.catalog.catalog import Catalog
from banditd.engine.catalog.catalog_exchange import CatalogExchange
from banditd.engine.catalog.installation import Installation
from banditd.engine.catalog.snapshot_sync import SnapshotSync
from banditd.engine.decisions.crawlers import load_pattern_index
from banditd.engine.decisions.service import DecisionService
from banditd.engine.health.clients import ClientMonitor
from banditd.engine.health.signals import HealthSignals
from banditd.engine.jobs import Job, run_in_background
from banditd.engine.links.review import LinkReviewJob
from banditd.engine.links.service import LinkService
from banditd.engine.maintenance.check import ConsistencyChecker
from banditd.engine.maintenance.erasure import ErasureService
from banditd.engine.maintenance.goal_rebuild import GoalRebuilder
from banditd.engine.maintenance.purge import purge_deleted_experiments, purge_unit_ids
from banditd.engine.maintenance.retention import RetentionJob
from banditd.engine.maintenance.revaluation import RevaluationJob
from banditd.engine.notifications.announcer import Announcer
from banditd.engine.notifications.outbox import Outbox
from banditd.engine.notifications.sender import NotificationSender
from banditd.engine.results.aggregator import Aggregator
from banditd.engine.results.model_updater import ModelUpdater
from banditd.engine.results.queries import ResultQueries
from banditd.engine.rewards.journal import JournalService
from banditd.engine.rewards.orphans import OrphanService
from banditd.engine.rewards.payment_links import PaymentLinkService
from banditd.engine.rewards.service import RewardService
from banditd.engine.rewards.shops import ShopRegistry
from banditd.engine.rewards.webhook_log import WebhookLog
from banditd.errors import UnavailableError
from banditd.runtime.circuit_breaker import PROBE_INTERVAL_SECONDS

CLOSE_TIMEOUT_SECONDS = 2


class Engine:
    """Create it inside the event loop that it runs on. It connects to a store only on first use."""

    def __init__(self, config: Config, cache_timeout_seconds: float = CALL_TIMEOUT_SECONDS) -> None:
        self.config = config
        self.database = database = create_database(config)
        redis_url = config.redis_url
        self.cache = cache = Cache(redis_url.get_secret_value(), cache_timeout_seconds) if redis_url else None
        self.catalog = catalog = Catalog(config, database)
        self.snapshot_sync = SnapshotSync(database, cache, catalog)
        self.installation = installation = Installation(config, database, cache, catalog)
        self.catalog_exchange = CatalogExchange(cache, catalog, installation, self.snapshot_sync)

        self.health_signals = HealthSignals(database, catalog)
        self.client_monitor = ClientMonitor(database, self.health_signals)
        self.model_updater = ModelUpdater(database, self.snapshot_sync)
        self.aggregator = Aggregator(database, catalog, self.snapshot_sync, self.model_updater)
        self.queries = ResultQueries(database, self.aggregator, self.model_updater, self.health_signals)

        self.decisions = DecisionService(
            config, database, cache, catalog, self.aggregator, self.health_signals
        )
        self.links = LinkService(config, database, cache, catalog)
        self.link_review = LinkReviewJob(database, cache, catalog)
        self.journal_service = JournalService(config, database, cache, catalog, installation)
        self.orphans = OrphanService(cache, catalog, installation, self.journal_service)
        self.rewards = RewardService(
            database,
            catalog,
            self.catalog_exchange,
            self.aggregator,
            self.journal_service,
            self.health_signals,
        )

        self.payment_links = PaymentLinkService(database)
        self.shops = ShopRegistry(config, database)
        self.webhook_log = WebhookLog(database)
        self.revaluation = RevaluationJob(database, catalog, self.snapshot_sync)
        self.exchange_rates = ExchangeRateAdmin(database, catalog, self.revaluation.apply_new_rates)
        self.outbox = Outbox(config, database)
        self.notification_sender = NotificationSender(config, database)
        self.experiment_admin = ExperimentAdmin(
            database, catalog, self.model_updater, self.outbox, self.revaluation.apply_declared_currencies
        )
        self.goal_rebuilder = GoalRebuilder(database, self.snapshot_sync)
        guardrail_monitor = GuardrailMonitor(self.aggregator, self.experiment_admin)
        self.aggregator.inspectors += (
            self.goal_rebuilder.request_rebuild,
            guardrail_monitor.enforce_guardrails,
        )
        announcer = Announcer(database, self.outbox)
        self.scheduler = Scheduler(catalog, self.experiment_admin, self.queries, announcer)
        self.result_watcher = ResultWatcher(database, catalog, announcer, self.scheduler)
        self.key_admin = KeyAdmin(database, catalog)
        self.session_admin = SessionAdmin(database, catalog)
        self.change_log = ChangeLog(database)

        self.erasure = ErasureService(database, cache, catalog, self.journal_service, self.payment_links)
        self.retention = RetentionJob(config, database, catalog)
        self.checker = ConsistencyChecker(database, cache, catalog, self.snapshot_sync)

    def list_jobs(self) -> list[Job]:
        """Return the table of periodic jobs."""
        has_cache = self.cache is not None
        breakers = [store.breaker for store in (self.database, self.cache) if store]
        return [
            *(Job(breaker.probe_if_needed, PROBE_INTERVAL_SECONDS) for breaker in breakers),
            Job(self._adapt_to_database, 0.25),
            Job(self.database.end_abandoned_transactions, 1),
            Job(self.catalog_exchange.refresh_catalog, 0.25),
            Job(self.catalog_exchange.reconcile_copy, 0.25, has_cache),
            Job(self.installation.record_identity, 0.25),
            Job(self.installation.register_in_cache, 0.75, has_cache),
            Job(self.orphans.log_orphans, 2, has_cache),
            Job(self.snapshot_sync.pull_snapshots, 0.25),
            Job(self.snapshot_sync.reconcile_cache, 0.75, has_cache),
            Job(self.decisions.claims.withdraw_when_queued, 0),
            Job(self.decisions.claims.retract_when_withdrawn, 0.02),
            Job(self.decisions.claims.publish_watermark, 0.25),
            Job(self.decisions.flush_cache_writes, 0.05, has_cache),
            Job(self.link_review.review_due_links, 0.25),
            Job(self.journal_service.replay_with_lease, 0.5, has_cache),
            Job(self.session_admin.store_pending_sign_outs, 0.5),
            Job(self.aggregator.aggregate_due_experiments, 0),
            Job(self.model_updater.process_queue, 0),
            Job(self.goal_rebuilder.rebuild_next_experiment, 0),
            Job(self.health_signals.flush_due_signals, 1),
            Job(self.scheduler.apply_due_transitions, 0.5),
            Job(self.result_watcher.inspect_new_results, 1),
            Job(self.notification_sender.deliver_due_notifications, 0.5, self.outbox.is_enabled),
            Job(self.outbox.delete_expired_notifications, 3600, self.outbox.is_enabled),
            Job(self._purge_deleted_experiments, 5),
            Job(lambda: purge_unit_ids(self.database, self.catalog), 5),
            Job(self.webhook_log.flush_buffer, 1),
            Job(self.shops.load_registered_shop, 60, self.config.shopify_secret is not None),
            Job(self.revaluation.revalue_due_goals, 5),
            Job(self.link_review.delete_unmatched_rewards, 60),
            Job(self.payment_links.delete_expired_records, 3600),
            Job(self.retention.delete_expired_events, 60, self.config.retention_days is not None),
        ]

    @asynccontextmanager
    async def run_jobs(self) -> AsyncIterator[None]:
        """Prepare for requests, run the periodic jobs until the block exits, and then close the stores."""
        load_pattern_index()
        await asyncio.gather(
            _suppress_outage(self.database.warm_up()),
            _suppress_outage(self.catalog_exchange.refresh_catalog()),
        )
        try:
            async with run_in_background(self.list_jobs()):
                yield
        finally:
            with suppress(UnavailableError):
                await self.decisions.flush_cache_writes()
            with suppress(UnavailableError):
                await self.health_signals.flush_all_signals()
            with suppress(UnavailableError, TimeoutError):
                async with asyncio.timeout(CLOSE_TIMEOUT_SECONDS):
                    await self.decisions.claims.flush()
            await self.close()

    async def close(self) -> None:
        with suppress(TimeoutError):  # A frozen store must not delay the exit.
            async with asyncio.timeout(CLOSE_TIMEOUT_SECONDS):
                await self.database.close()
                if self.cache:
                    await self.cache.close()

    async def _adapt_to_database(self) -> None:
        self.decisions.adapt_to_latency()
        self.rewards.writer.adapt_to_latency()
        await self.database.monitor_connections()

    async def _purge_deleted_experiments(self) -> None:
        await purge_deleted_experiments(self.database)


async def _suppress_outage(call: Awaitable[None]) -> None:
    with suppress(UnavailableError):
        await call
