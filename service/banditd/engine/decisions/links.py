"""Redirect the choices of a linked id to its person's standing decision. See `domain.links`."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from banditd.database.backends.base import Database
from banditd.database.linked_decisions import (
    PersonRow,
    find_members,
    find_person_rows,
    find_standing_decisions,
    register_decision_ids,
)
from banditd.domain.assignment import CONTROL_INDEX, get_decision_id
from banditd.domain.claims import WITHDRAWN, is_settled
from banditd.domain.dependencies import holds_units
from banditd.domain.links import build_person_unit_id, compute_unit_digest
from banditd.engine.catalog.catalog import Catalog
from banditd.engine.decisions.choice import Choice
from banditd.engine.decisions.claims import ClaimTracker
from banditd.errors import UnavailableError
from banditd.runtime.clock import get_time

type _StoredDecision = tuple[int, float]
"""(variant index, probability)"""


class _Lookup(NamedTuple):
    rows: list[PersonRow]
    standing: PersonRow | None
    group_rows: Sequence[PersonRow] = ()
    """The person's rows in the other members of the experiment's exclusion group."""

    @property
    def is_held_elsewhere(self) -> bool:
        """Whether the person's earliest decision in the exclusion group is in another member."""
        rival = _find_earliest(self.group_rows) if self.group_rows else None
        return rival is not None and (self.standing is None or _get_rank(rival) < _get_rank(self.standing))


class LinkResolver:
    """Use it only while `catalog.link_key` is set."""

    def __init__(self, database: Database, catalog: Catalog, claims: ClaimTracker) -> None:
        self._database = database
        self._catalog = catalog
        self._claims = claims

    async def find_settled_decisions(self, choices: Sequence[Choice]) -> list[_StoredDecision | None]:
        """Return the settled standing decisions of the ids that have a row, and point the choices at them."""
        keys = [(choice.experiment.key, choice.row_id) for choice in choices]
        stored: list[_StoredDecision | None] = [None] * len(choices)
        decisions = await find_standing_decisions(self._database, keys, self._claims.watermark)
        grouped = [choices[index] for index in decisions if choices[index].exclusion_key is not None]
        lookups = await self._look_up(await self.filter_linked(grouped)) if grouped else {}
        for index, (decision_id, variant_index, probability) in decisions.items():
            choice = choices[index]
            if not (choice in lookups and lookups[choice].is_held_elsewhere):
                choice.row_id, stored[index] = decision_id, (variant_index, probability)
        return stored

    async def filter_linked(self, choices: Sequence[Choice]) -> list[Choice]:
        digests = [self.compute_digest(choice) for choice in choices]
        members = await find_members(self._database, digests) if choices else {}
        return [choice for choice, digest in zip(choices, digests, strict=True) if digest in members]

    async def redirect_choices(
        self, choices: Sequence[Choice], *, is_import: bool = False
    ) -> list[_StoredDecision | None]:
        """Point each linked choice at the decision that its person has or would get.

        Returns the settled decisions. A choice that another member of its exclusion group holds is resolved.
        """
        watermark = self._claims.watermark
        lookups = await self._look_up(choices)
        # A worker that was frozen for long may have enrolled an id without seeing its link.
        if unlisted := [
            (choice.experiment.key, choice.row_id, lookup.rows[0].person or "")
            for choice, lookup in lookups.items()
            if _has_unlisted_decision(choice, lookup)
        ]:
            await register_decision_ids(self._database, unlisted)
            lookups = await self._look_up(choices)
        new_links: list[tuple[int, str, str]] = []
        registering: list[Choice] = []
        enrolling: list[Choice] = []
        stored = []
        for choice, lookup in lookups.items():
            if person := lookup.rows[0].person:
                # Other ids find a decision only through its row. The requested id's row lets a later link
                # find its cache key, and spares its next lookup the digest.
                decision_ids = set() if is_import else {choice.row_id}
                _redirect_choice(choice, lookup, person)
                if is_new := not lookup.standing and (choice.may_enrol or is_import):
                    decision_ids.add(choice.row_id)
                decision_ids -= {row.decision_id for row in lookup.rows if not row.is_provisional}
                if decision_ids and not choice.is_resolved and (is_new or lookup.standing):
                    new_links += ((choice.experiment.key, item, person) for item in decision_ids)
                    (enrolling if is_new else registering).append(choice)
            stored.append(_adopt_if_settled(choice, lookup, watermark))
        if new_links and not await self._try_register(new_links):
            for choice in registering:
                choice.cache_key = ""
            for choice in enrolling:
                choice.set_result(CONTROL_INDEX, "degraded")
        return stored

    def compute_digest(self, choice: Choice) -> str:
        return compute_unit_digest(self._catalog.link_key or "", choice.visit.unit_id)

    async def _try_register(self, links: list[tuple[int, str, str]]) -> bool:
        with suppress(UnavailableError):  # A database that cannot write still serves returning units.
            await register_decision_ids(self._database, links)
            return True
        return False

    async def _look_up(self, choices: Sequence[Choice]) -> dict[Choice, _Lookup]:
        if not choices:
            return {}
        keys = [(choice.experiment.key, choice.row_id, self.compute_digest(choice)) for choice in choices]
        lookups = [
            _Lookup(rows, _find_earliest(rows)) for rows in await find_person_rows(self._database, keys)
        ]
        grouped_indexes = [
            index
            for index, choice in enumerate(choices)
            if choice.exclusion_key is not None and lookups[index].rows[0].person
        ]
        if grouped_indexes:
            await self._add_group_rows(choices, keys, lookups, grouped_indexes)
        return dict(zip(choices, lookups, strict=True))

    async def _add_group_rows(
        self,
        choices: Sequence[Choice],
        keys: Sequence[tuple[int, str, str]],
        lookups: list[_Lookup],
        indexes: list[int],
    ) -> None:
        now = get_time()
        member_keys = {
            seed: [
                key
                for key, member in self._catalog.experiments_by_key.items()
                if member.group_seed == seed and holds_units(member.definition, seed, now)
            ]
            for seed in {choices[index].experiment.group_seed for index in indexes}
        }
        requests = [
            (index, (member_key, "", keys[index][2]))
            for index in indexes
            for member_key in member_keys[choices[index].experiment.group_seed]
            if self._catalog.experiments_by_key[member_key].id != choices[index].experiment.id
        ]
        results = await find_person_rows(self._database, [key for _, key in requests]) if requests else []
        for (index, _), rows in zip(requests, results, strict=True):
            lookups[index] = lookups[index]._replace(group_rows=[*lookups[index].group_rows, *rows])


def _get_rank(row: PersonRow) -> tuple[float, str]:
    return row.decided_at, row.decision_id or ""


def _find_earliest(rows: Sequence[PersonRow]) -> PersonRow | None:
    earliest = None
    for row in rows:
        is_decided = row.variant_index is not None and row.claims != WITHDRAWN
        if is_decided and (earliest is None or _get_rank(row) < _get_rank(earliest)):
            earliest = row
    return earliest


def _has_unlisted_decision(choice: Choice, lookup: _Lookup) -> bool:
    first = lookup.rows[0]
    if not (first.person and first.has_own_decision):
        return False
    return choice.row_id not in [row.decision_id for row in lookup.rows]


def _adopt_if_settled(choice: Choice, lookup: _Lookup, watermark: str) -> _StoredDecision | None:
    row = lookup.standing
    if row is None or row.variant_index is None or lookup.is_held_elsewhere:
        return None
    if not is_settled(row.claims, row.published_watermark, watermark):
        return None
    choice.row_id = row.decision_id or choice.row_id
    return row.variant_index, row.probability


def _redirect_choice(choice: Choice, lookup: _Lookup, person: str) -> None:
    """Give the choice the decision id and the draws that all ids of `person` share."""
    experiment, unit_id = choice.experiment, build_person_unit_id(person)
    anchor_hash = next((row.unit_hash for row in lookup.rows if row.unit_hash), None)
    choice.unit_hash = bytes.fromhex(anchor_hash) if anchor_hash else experiment.hasher.hash_unit(unit_id)
    if choice.exclusion_key is not None:
        anchor_keys = (row.exclusion_key for row in (*lookup.rows, *lookup.group_rows) if row.exclusion_key)
        choice.exclusion_key = next(anchor_keys, experiment.compute_exclusion_key(unit_id))
    choice.row_id = (lookup.standing and lookup.standing.decision_id) or get_decision_id(choice.unit_hash)
    choice.update_eligibility()
    if lookup.is_held_elsewhere:
        choice.exclude_from_group()
        choice.set_excluded()
