"""Resolve a batch of choices in the database: insert new decisions, and find or claim the others."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress

from banditd.database.backends.base import NO_CANDIDATE, Database, DecisionRow, WriteConflictError
from banditd.database.decisions import find_settled_decisions
from banditd.domain.assignment import CONTROL_INDEX, sample_variant
from banditd.engine.catalog.catalog import Catalog
from banditd.engine.decisions.cache_writer import CacheWriter
from banditd.engine.decisions.choice import Choice
from banditd.engine.decisions.claims import Claim, ClaimTracker
from banditd.engine.decisions.exclusion import ExclusionGuard
from banditd.engine.decisions.links import LinkResolver
from banditd.engine.decisions.spellings import select_stored_spellings
from banditd.engine.results.aggregator import Aggregator
from banditd.errors import UnavailableError
from banditd.runtime.clock import get_time

MAX_ATTEMPTS = 3
RETRY_DELAY_SECONDS = 0.02
"""The wait for another worker that has locked a decision to claim or retract it."""
RETURNING_SHARE_WINDOW = 1_000
"""The number of recent units over which the share of returning ones is averaged, exponentially."""

type _StoredDecision = tuple[int, float]
"""(variant index, probability)"""
type _Candidates = dict[str, DecisionRow]
"""By decision id."""


class Enrolment:
    def __init__(
        self,
        database: Database,
        catalog: Catalog,
        aggregator: Aggregator,
        claims: ClaimTracker,
        cache_writer: CacheWriter | None,
        exclusion_guard: ExclusionGuard,
        links: LinkResolver,
    ) -> None:
        self._links = links
        self._exclusion_guard = exclusion_guard
        self._database = database
        self._catalog = catalog
        self._aggregator = aggregator
        self._claims = claims
        self._cache_writer = cache_writer
        self.returning_share = 1.0
        """The share of recent units that already had a decision."""

    async def enrol_units(self, choices: list[Choice]) -> None:
        """Enrol the new units, and resolve the other choices from the database."""
        if self._catalog.has_failed_read:
            choices = await self._reload_experiments(choices)
        await select_stored_spellings(self._database, choices)
        if self._catalog.link_key:
            choices = await self._apply_links(choices)
        if not choices:
            return
        if grouped := _filter_group_candidates(choices):
            await self._exclusion_guard.exclude_unkeyed_units(grouped)
        candidates = _draw_candidates(choices)
        claim = self._claims.open_claim()
        try:
            pending = choices
            for _ in range(MAX_ATTEMPTS):
                if self._database.latency.is_distant and not self._database.is_read_only:
                    may_retry = await self._resolve_in_one_statement(pending, candidates, claim)
                else:
                    may_retry = await self._resolve_in_steps(pending, candidates, claim)
                if not (may_retry and (pending := _filter_unresolved(pending))):
                    break
                refused = _filter_group_candidates(pending)
                has_released_keys = bool(refused) and await self._exclusion_guard.resolve_conflicts(refused)
                if not (pending := _filter_unresolved(pending)):
                    break
                if not has_released_keys:
                    await asyncio.sleep(RETRY_DELAY_SECONDS)
                candidates = _draw_candidates(pending)
        finally:
            self._claims.close_claim(claim, (choice.decision_id for choice in choices if choice.is_resolved))

    async def _apply_links(self, choices: list[Choice]) -> list[Choice]:
        """Resolve the choices whose person has a settled decision, and return the others."""
        if self._database.latency.is_distant and not self._database.is_read_only:
            await self._enrol_unlinked_units(choices)
            linked = _filter_unresolved(choices)
        else:
            linked = await self._links.filter_linked(
                [choice for choice in choices if not choice.visit.is_anonymous]
            )
        if linked:
            stored = await self._links.redirect_choices(linked)
            for choice, decision in zip(linked, stored, strict=True):
                if decision:
                    self._buffer_cache_write(choice, decision)
            await self.resolve_existing(linked, stored)
        return _filter_unresolved(choices)

    async def _enrol_unlinked_units(self, choices: list[Choice]) -> None:
        """Enrol with a statement that skips linked units, so that the others need no lookup first."""
        if grouped := _filter_group_candidates(choices):
            await self._exclusion_guard.exclude_unkeyed_units(grouped)
        claim = self._claims.open_claim()
        try:
            with suppress(UnavailableError):
                unit_digests = {choice.row_id: self._links.compute_digest(choice) for choice in choices}
                await self._claim_decisions(choices, _draw_candidates(choices), claim, unit_digests)
        finally:
            self._claims.close_claim(claim, (choice.decision_id for choice in choices if choice.is_resolved))

    async def _resolve_in_steps(self, choices: list[Choice], candidates: _Candidates, claim: Claim) -> bool:
        """Insert, find and claim, each only if needed. Return False if the database could not insert."""
        rows = list(candidates.values())
        inserted_ids: set[str] | None = set()
        if rows:
            inserted_ids = None
            # A database that cannot write, as on a full disk, may still find returning units below.
            with suppress(UnavailableError, WriteConflictError), claim.track_write(rows):
                inserted_ids = await self._database.insert_decisions(rows, get_time(), claim.text)
        if inserted_ids:
            self._resolve_inserted(choices, candidates, inserted_ids, claim)
        # This must be a second statement: the first cannot see a row that was committed while it ran.
        if unsettled := await self._resolve_settled(_filter_unresolved(choices), candidates):
            await self._claim_decisions(unsettled, candidates, claim)
        return inserted_ids is not None

    async def _resolve_in_one_statement(
        self, choices: list[Choice], candidates: _Candidates, claim: Claim
    ) -> bool:
        """Return False if the database could not write, after resolving the returning units."""
        with suppress(UnavailableError):
            await self._claim_decisions(choices, candidates, claim)
            return True
        await self._resolve_settled(_filter_unresolved(choices), candidates)
        return False

    def _resolve_inserted(
        self, choices: list[Choice], candidates: _Candidates, inserted_ids: set[str], claim: Claim
    ) -> None:
        claim.is_written = True
        unassigned_ids = inserted_ids.copy()
        for choice in choices:
            if choice.row_id in inserted_ids and choice.is_awaited():
                row = candidates[choice.row_id]
                # A unit that is in the batch several times is `sticky` after the first.
                is_first = choice.may_enrol and row.id in unassigned_ids
                choice.set_result(row.variant_index, "assigned" if is_first else "sticky", row.probability)
                self._buffer_cache_write(choice, (row.variant_index, row.probability))
                if is_first:
                    unassigned_ids.remove(row.id)
        claim.add_uncertain_rows(candidates[row_id] for row_id in unassigned_ids)
        self._aggregator.count_decision_batch(
            {choice.experiment for choice in choices if choice.row_id in inserted_ids}
        )
        self.returning_share *= (1 - 1 / RETURNING_SHARE_WINDOW) ** len(inserted_ids)

    async def _resolve_settled(self, choices: list[Choice], candidates: _Candidates) -> list[Choice]:
        """Resolve the choices that need no write, and return those whose decision is unsettled."""
        if not choices:
            return []
        stored, unsettled_indexes = await self.find_in_database(choices)
        unsettled = [choices[index] for index in unsettled_indexes]
        for choice, decision in zip(choices, stored, strict=True):
            if decision:
                self._buffer_cache_write(choice, decision)
            elif not (choice.may_enrol and choice.row_id in candidates) and choice not in unsettled:
                choice.set_excluded()
        await self.resolve_existing(choices, stored)
        return _filter_unresolved(unsettled)

    async def _reload_experiments(self, choices: list[Choice]) -> list[Choice]:
        """Return the choices whose experiments still exist. After an outage, variants may have been lost."""
        with suppress(UnavailableError):
            await self._catalog.refresh()
        remaining = []
        for choice in choices:
            latest = self._catalog.experiments_by_key.get(choice.experiment.key)
            if latest and not latest.unreadable_reason and not choice.is_resolved:
                choice.experiment = latest
                remaining.append(choice)
        return remaining

    async def _claim_decisions(
        self,
        choices: list[Choice],
        candidates: _Candidates,
        claim: Claim,
        unit_digests: Mapping[str, str] = frozendict(),
    ) -> None:
        rows = {
            choice.row_id: candidates.get(choice.row_id)
            or DecisionRow(choice.experiment.key, choice.row_id, NO_CANDIDATE, 0, 0)
            for choice in choices
        }
        results = {}
        with suppress(WriteConflictError), claim.track_write(rows.values()):
            arguments = list(rows.values()), get_time(), claim.text, self._claims.watermark, unit_digests
            results = {result.id: result for result in await self._database.claim_decisions(*arguments)}
        assigned_rows = {}
        for row_id, status, variant_index, probability in results.values():
            if status == "claimed":
                claim.add_shared_row(rows[row_id])
            elif status == "assigned":
                assigned_rows[row_id] = rows[row_id]._replace(
                    variant_index=variant_index, probability=probability
                )
        # A decision that had lost its last claim keeps its variant, which may no longer be one to assign.
        new_ids = {
            choice.row_id
            for choice in choices
            if (row := assigned_rows.get(choice.row_id)) and _is_active(choice, row.variant_index)
        }
        claim.add_uncertain_rows(assigned_rows[row_id] for row_id in assigned_rows.keys() - new_ids)
        if new_ids:
            self._resolve_inserted(choices, assigned_rows, new_ids, claim)

        existing, stored = [], []
        for choice in choices:
            if (result := results.get(choice.row_id)) and choice.is_awaited():
                if result.status == "absent":
                    choice.set_excluded()
                else:
                    existing.append(choice)
                    stored.append(result[2:])
        await self.resolve_existing(existing, stored)
        for choice, decision in zip(existing, stored, strict=True):
            if choice.decision_id:  # Only a decision that was returned is certain to stand.
                self._buffer_cache_write(choice, decision)

    async def find_in_database(self, choices: list[Choice]) -> tuple[list[_StoredDecision | None], list[int]]:
        keys = [(choice.experiment.key, choice.row_id) for choice in choices]
        return await find_settled_decisions(self._database, keys, self._claims.watermark)

    async def resolve_existing(self, choices: list[Choice], stored: Sequence[_StoredDecision | None]) -> None:
        """Resolve each choice whose entry in `stored` is a decision."""
        hit_share = (len(stored) - stored.count(None)) / RETURNING_SHARE_WINDOW
        self.returning_share = min(1.0, self.returning_share + (1 - self.returning_share) * hit_share)
        for choice, decision in zip(choices, stored, strict=True):
            if decision is None:
                continue
            variant_index, probability = decision
            if variant_index >= len(choice.experiment.active_flags):
                # Another worker has just added this variant.
                await self._catalog.refresh()
                latest = self._catalog.experiments_by_key.get(choice.experiment.key, choice.experiment)
                if latest.unreadable_reason or variant_index >= len(latest.active_flags):
                    continue
                choice.experiment = latest
            if choice.experiment.active_flags[variant_index]:
                choice.set_result(variant_index, "sticky", probability)
            else:
                is_retired = choice.experiment.definition.variants[variant_index].retired_at is not None
                choice.set_result(CONTROL_INDEX, "retired" if is_retired else "suspended")

    def _buffer_cache_write(self, choice: Choice, decision: _StoredDecision) -> None:
        if self._cache_writer and choice.cache_key:
            self._cache_writer.add_decision(choice.cache_key, choice.row_id, *decision)


def _filter_unresolved(choices: list[Choice]) -> list[Choice]:
    return [choice for choice in choices if not choice.is_resolved]


def _filter_group_candidates(choices: list[Choice]) -> list[Choice]:
    return [choice for choice in choices if choice.exclusion_key is not None and choice.may_enrol]


def _is_active(choice: Choice, variant_index: int) -> bool:
    active_flags = choice.experiment.active_flags
    return variant_index < len(active_flags) and active_flags[variant_index]


def _draw_candidates(choices: list[Choice]) -> dict[str, DecisionRow]:
    """Draw a variant for each distinct unit that may be enrolled, and return the rows by decision id."""
    candidates: dict[str, DecisionRow] = {}
    for choice in choices:
        if choice.may_enrol and choice.row_id not in candidates:
            experiment, visit = choice.experiment, choice.visit
            table = experiment.get_sampling_table(choice.segment)
            variant_index, probability = sample_variant(choice.unit_hash, table)
            control_probability = table.probabilities[CONTROL_INDEX]
            candidates[choice.row_id] = DecisionRow(
                experiment.key,
                choice.row_id,
                variant_index,
                choice.segment,
                probability,
                control_probability,
                choice.exclusion_key,
                str(visit.unit_id) if experiment.stores_unit_ids and not visit.is_anonymous else None,
            )
    return candidates
