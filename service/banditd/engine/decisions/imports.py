"""Record decisions that another system made, so that their units keep their variants."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import batched

from banditd.database import tables
from banditd.database.backends.base import Database, WriteConflictError
from banditd.database.decisions import find_decisions
from banditd.database.deltas import build_delta_rows
from banditd.domain.eligibility import Visit
from banditd.domain.imports import (
    HELD_IN_GROUP,
    RECORDED,
    DecisionFacts,
    ImportedDecision,
    ImportOutcome,
    build_decision_facts,
    build_import_delta,
    check_importable,
    compare_with_stored,
)
from banditd.engine.catalog.catalog import Catalog
from banditd.engine.decisions.choice import Choice
from banditd.engine.decisions.exclusion import ExclusionGuard
from banditd.engine.decisions.links import LinkResolver
from banditd.engine.decisions.spellings import select_stored_spellings
from banditd.engine.results.aggregator import Aggregator
from banditd.errors import InvalidInputError, UnavailableError
from banditd.runtime.clock import get_time

MAX_DECISIONS_PER_COMMIT = 1_000
"""Preparing more would hold up the worker's other requests for too long."""
MAX_UNAGGREGATED_DECISIONS = 10_000
MAX_ATTEMPTS = 20


@dataclass(slots=True)
class _Item:
    choice: Choice
    facts: DecisionFacts
    outcome: ImportOutcome | None = None


class ImportService:
    def __init__(
        self,
        database: Database,
        catalog: Catalog,
        aggregator: Aggregator,
        exclusion_guard: ExclusionGuard,
        link_resolver: LinkResolver,
    ) -> None:
        self._database = database
        self._catalog = catalog
        self._aggregator = aggregator
        self._exclusion_guard = exclusion_guard
        self._link_resolver = link_resolver
        self._unaggregated_count = 0

    async def import_decisions(
        self, decisions: Iterable[ImportedDecision | InvalidInputError]
    ) -> list[ImportOutcome]:
        """Record the decisions in order, and return their outcomes. An error is `rejected` at its index."""
        await self._catalog.refresh()
        outcomes: list[ImportOutcome] = []
        experiment_keys = set()
        for chunk in batched(decisions, MAX_DECISIONS_PER_COMMIT, strict=False):
            now = get_time()
            prepared = [self._prepare_item(decision, now) for decision in chunk]
            items = [item for item in prepared if isinstance(item, _Item)]
            if items:
                await self._commit_items(items)
            outcomes += [(item.outcome or RECORDED) if isinstance(item, _Item) else item for item in prepared]
            recorded = [item for item in items if item.outcome is None]
            experiment_keys |= {item.choice.experiment.key for item in recorded}
            self._unaggregated_count += len(recorded)
        # An import is faster than the background aggregation, whose backlog would grow without this wait.
        if self._unaggregated_count >= MAX_UNAGGREGATED_DECISIONS:
            self._unaggregated_count = 0
            for experiment_key in experiment_keys:
                await self._aggregator.aggregate_experiments([experiment_key], wait=True)
        return outcomes

    def _prepare_item(
        self, decision: ImportedDecision | InvalidInputError, now: float
    ) -> _Item | ImportOutcome:
        try:
            if isinstance(decision, InvalidInputError):
                raise decision
            if not (experiment := self._catalog.find_servable_experiment(decision.experiment)):
                raise InvalidInputError(f"there is no experiment {decision.experiment!r}", field="experiment")
            experiment.raise_if_unreadable()
            check_importable(experiment.definition)
            facts = build_decision_facts(decision, experiment.variant_ids, sum(experiment.active_flags), now)
        except InvalidInputError as error:
            return ImportOutcome("rejected", str(error))
        visit = Visit(decision.unit_id, decision.context or {})
        return _Item(Choice(experiment, visit), facts)

    async def _commit_items(self, items: list[_Item]) -> None:
        """Insert the new decisions, and set the outcome of each other item."""
        choices = [item.choice for item in items]
        await select_stored_spellings(self._database, choices)
        if self._catalog.link_key:
            linked = await self._link_resolver.filter_linked(choices)
            await self._link_resolver.redirect_choices(linked, is_import=True)
        for item in items:
            if item.choice.is_resolved and item.choice.reason == "degraded":
                raise UnavailableError("the database refused a write; retry the request")
            if item.choice.is_resolved:
                item.outcome = HELD_IN_GROUP
        for _ in range(MAX_ATTEMPTS):
            items = await self._drop_stored_items([item for item in items if item.outcome is None])
            await self._reject_held_items(items)
            try:
                return await self._insert_items([item for item in items if item.outcome is None])
            except WriteConflictError:  # A `choose` has enrolled one of the units.
                continue
        raise UnavailableError(f"the import failed after {MAX_ATTEMPTS} write conflicts; retry the request")

    async def _drop_stored_items(self, items: list[_Item]) -> list[_Item]:
        keys = [(item.choice.experiment.key, item.choice.row_id) for item in items]
        stored = await find_decisions(self._database, keys) if keys else []
        for item, decision in zip(items, stored, strict=True):
            if decision:
                item.outcome = compare_with_stored(
                    item.facts, decision[0], item.choice.experiment.variant_ids
                )
        return [item for item in items if item.outcome is None]

    async def _reject_held_items(self, items: list[_Item]) -> None:
        """Reject the units that another member of an exclusion group holds. Its shares do not apply."""
        grouped = [item for item in items if item.choice.exclusion_key is not None]
        if not grouped:
            return
        choices = [item.choice for item in grouped]
        for choice in choices:
            choice.exclusion, choice.may_enrol = None, True
        await self._exclusion_guard.exclude_unkeyed_units(choices)
        await self._exclusion_guard.resolve_conflicts(choices)
        for item in grouped:
            if not item.choice.may_enrol:
                item.outcome = HELD_IN_GROUP

    async def _insert_items(self, items: list[_Item]) -> None:
        """Insert the first item of each unit. Its repeats get their outcomes once that has committed."""
        first_items: dict[str, _Item] = {}
        taken_keys: set[int | None] = set()
        repeats = []
        for item in items:
            choice = item.choice
            if first := first_items.get(choice.row_id):
                variant_ids = choice.experiment.variant_ids
                repeats.append(
                    (item, compare_with_stored(item.facts, first.facts.variant_index, variant_ids))
                )
            elif choice.exclusion_key is not None and choice.exclusion_key in taken_keys:
                repeats.append((item, HELD_IN_GROUP))
            else:
                first_items[choice.row_id] = item
                taken_keys.add(choice.exclusion_key)
        rows, facts_by_experiment = [], defaultdict(list)
        for item in first_items.values():
            choice, (variant_index, *columns) = item.choice, item.facts
            key = choice.experiment.key
            unit_id = str(choice.visit.unit_id) if choice.experiment.definition.store_unit_ids else None
            # Without a claim, the decision is settled.
            rows.append(
                (
                    key,
                    choice.row_id,
                    variant_index,
                    choice.segment,
                    *columns,
                    None,
                    choice.exclusion_key,
                    unit_id,
                )
            )
            facts_by_experiment[key].append((item.facts, choice.segment))
        now = get_time()
        deltas = {key: build_import_delta(facts, now) for key, facts in facts_by_experiment.items()}
        if rows:
            await self._database.insert_rows(
                {tables.decisions: rows, tables.deltas: build_delta_rows(deltas)}
            )
        for item, outcome in repeats:
            item.outcome = outcome
