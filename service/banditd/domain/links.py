"""The rules that join several unit ids into one person.

An id is known only by its digest, a keyed hash that is the same in every experiment. A person is named by the
digest of the first `unit_id` that was linked. Each id keeps the decisions that it had, and the person's
earliest decision in an experiment is the standing one, which all the ids are served.
"""

import hmac
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from banditd import limits
from banditd.domain.deltas import CrossDeviceConversion
from banditd.domain.reward_rules import (
    COUNTED,
    NO_DECISION,
    RewardBalance,
    RewardCandidate,
    RewardOutcome,
    evaluate_reward,
)
from banditd.domain.run_selection import spans_several_runs
from banditd.domain.runs import are_runs_of_one_experiment
from banditd.domain.unit_ids import normalize_unit_id

LinkStatus = Literal["linked", "duplicate", "conflict", "limit", "invalid"]


class Member(NamedTuple):
    """One id of a person."""

    person: str
    is_alias: bool


class LinkedAccount(NamedTuple):
    """One of a person's decisions in an experiment, with its balance for one goal."""

    decided_at: float
    decision_id: str
    variant_index: int
    balance: RewardBalance


def compute_unit_digest(key: str, unit_id: str | int) -> str:
    return hmac.digest(key.encode(), normalize_unit_id(unit_id).encode(), "sha256").hex()[:32]


def build_person_unit_id(person: str) -> str:
    """Return the id under which a person is enrolled. No caller can send it, since it contains a NUL."""
    return "\0" + person


class LinkBatch:
    """The stored members that a batch of links depends on, and the members that it adds or changes."""

    def __init__(self, members: Mapping[str, Member], id_counts: Mapping[str, int]) -> None:
        """`members` is by digest, and `id_counts` by person."""
        self._members = dict(members)
        self._id_counts = Counter(id_counts)
        self.changed_members: dict[str, Member] = {}

    def apply_link(self, unit_digest: str, alias_digest: str, *, is_trusted: bool) -> LinkStatus:
        """Link two ids. Two existing persons are never merged.

        A trusted caller may rename a person, by giving its unit id as the alias of an id that is not linked.
        """
        unit, alias = self._members.get(unit_digest), self._members.get(alias_digest)
        if unit_digest == alias_digest or (unit and alias and unit.person == alias.person):
            return "duplicate"
        if alias and (unit or alias.is_alias or not is_trusted):
            return "conflict"
        person = existing.person if (existing := unit or alias) else unit_digest
        if self._id_counts[person] > limits.MAX_ALIASES_PER_UNIT:
            return "limit"
        self._id_counts[person] += (unit is None) + (alias is None)
        additions = {unit_digest: unit or Member(person, False), alias_digest: Member(person, True)}
        self._members |= additions
        self.changed_members |= additions
        return "linked"

    def get_person(self, digest: str) -> str:
        return self._members[digest].person


def select_account(
    candidate: RewardCandidate, accounts: Sequence[LinkedAccount], now: float
) -> LinkedAccount:
    """Return the account that a person's reward belongs to: the earliest whose window is open.

    If a later open one would take the reward for a repeat, that one is returned, so that it counts once.
    """
    accounts = sorted(accounts)
    selected = None
    for account in accounts:
        outcome = evaluate_reward(candidate, account.decided_at, account.balance, False, now)
        if outcome.status == "duplicate":
            return account
        if outcome is COUNTED:
            selected = selected or account
    return selected or accounts[0]


def list_unmatched_candidates(
    candidates: Sequence[RewardCandidate], outcomes: Sequence[RewardOutcome]
) -> list[RewardCandidate]:
    """Return the candidates of one reward that could count once their unit is linked."""
    pairs = list(zip(candidates, outcomes, strict=True))
    unmatched = [
        candidate
        for candidate, outcome in pairs
        if outcome is NO_DECISION and candidate.unit_digest and not candidate.rejection_reason
    ]
    if unmatched and spans_several_runs(candidates):  # A reward counts in only one run of an experiment.
        matched_keys = [item.experiment_key for item, outcome in pairs if outcome.status != "unmatched"]
        return [
            candidate
            for candidate in unmatched
            if not any(are_runs_of_one_experiment(candidate.experiment_key, key) for key in matched_keys)
        ]
    return unmatched


def count_overlap(variant_indexes: Iterable[int]) -> tuple[int, int]:
    """Return whether a person's decisions have several variants, as 0 or 1, and the number of later ones."""
    indexes = list(variant_indexes)
    return int(len(set(indexes)) > 1), max(len(indexes) - 1, 0)


def find_cross_device_conversion(
    candidate: RewardCandidate, account: LinkedAccount, accounts: Sequence[LinkedAccount], id_count: int
) -> CrossDeviceConversion | None:
    """Describe a first conversion on `account` that may have come from another of its person's devices."""
    if candidate.is_secondary_goal or candidate.value <= 0 or account.balance.converted:
        return None
    later = [other for other in accounts if account.decided_at < other.decided_at <= candidate.occurred_at]
    if later:
        return account.variant_index, max(later).variant_index
    # Two ids are one visitor who has signed in.
    return (account.variant_index, None) if id_count > 2 and len(accounts) == 1 else None
