"""Choose a unit's variant: from the cache, then from the database, and if neither responds, the control."""

from collections.abc import Mapping, Sequence

from prometheus_client import Counter

from banditd.cache import decisions as cached_decisions
from banditd.cache.client import Cache
from banditd.config import Config
from banditd.database.backends.base import Database
from banditd.domain.assignment import CONTROL_INDEX
from banditd.domain.eligibility import UNKNOWN_HOLDOUT, Visit
from banditd.domain.requests import UnitRequest
from banditd.engine.catalog.catalog import Catalog
from banditd.engine.catalog.loaded_experiment import LoadedExperiment
from banditd.engine.decisions.cache_writer import CacheWriter
from banditd.engine.decisions.choice import CallerConnection, Choice
from banditd.engine.decisions.claims import ClaimTracker
from banditd.engine.decisions.crawlers import is_crawler
from banditd.engine.decisions.enrolment import Enrolment
from banditd.engine.decisions.exclusion import ExclusionGuard
from banditd.engine.decisions.holdouts import HoldoutResolver
from banditd.engine.decisions.imports import ImportService
from banditd.engine.decisions.links import LinkResolver
from banditd.engine.health.signals import HealthSignals
from banditd.engine.results.aggregator import Aggregator
from banditd.runtime.batcher import Batcher

LOOKUP_TIMEOUT_SECONDS = 0.025
"""Added to the default `choose_timeout`, it keeps a response within 250 ms when both stores hang."""
BATCHES_PER_ROUND_TRIP = 4
MIN_RETURNING_SHARE = 0.1
"""Below this share of returning units, a cache lookup for every unit costs more than its hits save."""

_degraded_counter = Counter(
    "banditd_degraded_total", "Choices that got the control because no store responded."
)


class DecisionService:
    def __init__(
        self,
        config: Config,
        database: Database,
        cache: Cache | None,
        catalog: Catalog,
        aggregator: Aggregator,
        health_signals: HealthSignals,
    ) -> None:
        self._health_signals = health_signals
        self._database = database
        self._cache = cache
        self._timeout_seconds = config.choose_timeout
        self._cache_writer = CacheWriter(cache, catalog, config.cache_ttl) if cache else None
        self.claims = ClaimTracker(database)
        self._exclusion_guard = ExclusionGuard(database, catalog)
        self._catalog = catalog
        self._links = LinkResolver(database, catalog, self.claims)
        self._enrolment = Enrolment(
            database, catalog, aggregator, self.claims, self._cache_writer, self._exclusion_guard, self._links
        )
        self.imports = ImportService(database, catalog, aggregator, self._exclusion_guard, self._links)
        self._holdouts = HoldoutResolver(
            catalog, self._resolve_in_stores, LOOKUP_TIMEOUT_SECONDS + config.choose_timeout
        )
        self._lookups = Batcher(
            self._look_up_decisions, timeout_seconds=LOOKUP_TIMEOUT_SECONDS, max_concurrency=1
        )
        self._inserts = Batcher(
            self._enrolment.enrol_units,
            timeout_seconds=config.choose_timeout,
            max_concurrency=database.max_concurrent_writes,
        )
        database.commit_callbacks += self._inserts.reset_timeouts, self._holdouts.reset_timeouts

    async def choose_variants(
        self,
        experiments: Sequence[LoadedExperiment],
        request: UnitRequest,
        forced_variants: Mapping[str, str] | None = None,
        user_agent_header: str | None = None,
        connection: CallerConnection | None = None,
    ) -> list[Choice]:
        """Return the unit's choice in each experiment, enrolling it where it has no decision yet.

        `forced_variants` maps experiment ids to variant ids. `user_agent_header` is the request's own
        User-Agent, if the request comes from the visitor's browser. A new decision is retracted if the caller
        has closed `connection` by the time that it is committed.
        """
        is_bot = _is_crawler_request(request.user_agent, user_agent_header)
        visit = Visit(request.unit_id, request.context or {}, is_bot, request.record)
        is_ordinary = not (forced_variants or is_bot or visit.has_placeholder_id)
        choices, pending, has_holdout = [], [], False
        for experiment in experiments:
            choices.append(choice := Choice(experiment, visit, connection))
            if is_ordinary and experiment.enrols_every_unit:
                choice.may_enrol = visit.may_record
                pending.append(choice)
                continue
            if experiment.unreadable_reason:
                _resolve_unreadable(choice)
                continue
            choice.update_eligibility(forced_variants.get(experiment.id) if forced_variants else None)
            if choice.exclusion:
                has_holdout |= choice.exclusion is UNKNOWN_HOLDOUT
                choice.resolve_if_excluded()
                if choice.exclusion.check == "unit_id" and visit.may_record:
                    self._health_signals.record_signal(experiment, "invalid_unit")
            if not choice.is_resolved:
                pending.append(choice)

        if has_holdout:
            await self._holdouts.resolve_in_order(pending)
        elif pending:
            await self._resolve_in_stores(pending)

        for choice in pending:
            if not choice.is_resolved:
                _resolve_degraded(choice)
        return choices

    async def preview_choice(self, experiment: LoadedExperiment, request: UnitRequest) -> Choice:
        """Look a unit up as `choose_variants` does, and record nothing.

        If the choice has neither a decision nor an `exclusion`, the unit would be enrolled.
        """
        [choice] = await self.choose_variants([experiment], request.model_copy(update={"record": False}))
        if choice.reason == "excluded" and not choice.exclusion and choice.exclusion_key is not None:
            await self._exclusion_guard.exclude_unkeyed_units([choice])
            await self._exclusion_guard.exclude_held_units([choice])
        return choice

    async def _resolve_in_stores(self, pending: list[Choice]) -> None:
        """Resolve the choices of one request, except those for which no store responds."""
        # 1. Look for existing decisions. While nearly all units are new, skip Redis, since it would miss.
        has_unit_id = not pending[0].visit.is_anonymous
        skips_lookup = self._enrolment.returning_share < MIN_RETURNING_SHARE and self._cache is not None
        # Without Redis, a lookup in a distant database would use up the time for step 2, which includes one.
        can_look_up = has_unit_id and (self._cache is not None or not self._database.latency.is_distant)
        if can_look_up and not skips_lookup:
            await self._lookups.submit(pending)
            pending = [choice for choice in pending if not choice.is_resolved]

        # 2. Draw a variant and insert it unless the unit has one. The row in the database is the result.
        if pending:
            await self._inserts.submit(pending)
            pending = [choice for choice in pending if not choice.is_resolved]

        # 3. The database did not respond. Redis may still have the decisions if it was skipped.
        if pending and has_unit_id and skips_lookup:
            await self._lookups.submit(pending)

    def adapt_to_latency(self) -> None:
        """Overlap the batches for a distant database, so that none waits for the round trip of another."""
        latency = self._database.latency
        round_trip_seconds = latency.extend_timeout(0, 1)
        self._inserts.configure(
            timeout_seconds=self._timeout_seconds,
            max_concurrency=BATCHES_PER_ROUND_TRIP + 1
            if latency.is_distant
            else self._database.max_concurrent_writes,
            start_interval_seconds=round_trip_seconds / BATCHES_PER_ROUND_TRIP,
        )

    async def flush_cache_writes(self) -> None:
        """Cache the buffered decisions. A periodic job calls this, so that no request waits for it."""
        if self._cache_writer:
            await self._cache_writer.flush()

    async def _look_up_decisions(self, choices: list[Choice]) -> None:
        """Resolve the choices that have a decision in Redis or, without Redis, in the database."""
        if self._cache:
            stored, linked_ids = await cached_decisions.get_decisions(
                self._cache, [choice.cache_key for choice in choices]
            )
            for index, decision_id in linked_ids.items():
                choices[index].row_id = decision_id
        elif self._catalog.link_key:
            stored = await self._links.find_settled_decisions(choices)
        else:
            stored, _ = await self._enrolment.find_in_database(choices)
        await self._enrolment.resolve_existing(choices, stored)


def _is_crawler_request(user_agent_field: str | None, user_agent_header: str | None) -> bool:
    """HTTP libraries count only in the field: in the header, they are a developer trying a browser key."""
    if user_agent_field and is_crawler(user_agent_field):
        return True
    return is_crawler(user_agent_header, include_tools=False) if user_agent_header else False


def _resolve_unreadable(choice: Choice) -> None:
    if not choice.experiment.variant_ids:
        choice.experiment.raise_if_unreadable()  # Not even the control is known.
    _resolve_degraded(choice)


def _resolve_degraded(choice: Choice) -> None:
    _degraded_counter.inc()
    choice.set_result(CONTROL_INDEX, "degraded")
