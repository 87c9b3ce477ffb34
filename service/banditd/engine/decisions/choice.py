"""The variant of one unit in one experiment, from the request until it is resolved."""

from typing import Protocol

from banditd.cache.decisions import build_key
from banditd.domain.assignment import CONTROL_INDEX, Reason, get_decision_id, sample_variant
from banditd.domain.eligibility import (
    OUTSIDE_GROUP_SHARE,
    UNKNOWN_HOLDOUT,
    Exclusion,
    Visit,
    check_eligibility,
)
from banditd.engine.catalog.loaded_experiment import LoadedExperiment


class CallerConnection(Protocol):
    def is_disconnected(self) -> bool:
        """Return whether the caller is known to have closed its connection."""


class Choice:
    """The result is in `variant_index`, `reason`, `decision_id` and `probability`, once `is_resolved`."""

    __slots__ = (
        "cache_key",
        "connection",
        "decision_id",
        "exclusion",
        "exclusion_key",
        "experiment",
        "holdout",
        "is_held_out",
        "is_resolved",
        "may_enrol",
        "probability",
        "reason",
        "row_id",
        "segment",
        "unit_hash",
        "variant_index",
        "visit",
    )

    def __init__(
        self, experiment: LoadedExperiment, visit: Visit, connection: CallerConnection | None = None
    ) -> None:
        self.connection = connection
        self.experiment = experiment
        self.visit = visit
        unit_id = visit.unit_id
        self.unit_hash = experiment.hasher.hash_spelling(visit.encoded_id)
        self.exclusion_key = experiment.compute_exclusion_key(unit_id) if experiment.group_seed else None
        self.set_row_id(
            experiment.compute_decision_id(unit_id)
            if experiment.has_case_sensitive_ids
            else get_decision_id(self.unit_hash)
        )
        self.segment = experiment.segments.get_index(visit.context) if visit.context else 0
        if experiment.id_formats.remaining_sample_count and not (
            visit.is_anonymous or visit.has_placeholder_id
        ):
            experiment.id_formats.add_sample(unit_id)
        self.holdout: Choice | None = None
        """The unit's choice in the experiment's holdout, if the result depends on it."""
        self.is_held_out: bool | None = None
        self.exclusion: Exclusion | None = None
        """Why the unit may not be enrolled."""
        self.may_enrol = False
        self.is_resolved = False
        self.variant_index = CONTROL_INDEX

    def set_row_id(self, row_id: str) -> None:
        self.row_id = row_id
        """The id that the unit's decision has, if it exists."""
        self.cache_key = "" if self.visit.is_anonymous else build_key(self.experiment.cache_prefix, row_id)
        """Empty without a unit id, since such a decision is never requested again."""

    def update_eligibility(self, forced_variant: str | None = None) -> None:
        """Set `exclusion` and `may_enrol` from the current hashes and holdout status."""
        experiment, visit = self.experiment, self.visit
        self.exclusion = check_eligibility(
            experiment.definition,
            experiment.audience,
            visit,
            forced_variant,
            self.is_held_out,
            self.unit_hash,
            self.exclusion_key,
        )
        self.may_enrol = self.exclusion is None and visit.may_record

    def exclude_from_group(self) -> None:
        """Prevent enrolment, because another member of the exclusion group has the unit."""
        self.exclusion, self.may_enrol = OUTSIDE_GROUP_SHARE, False

    def draw_variant(self) -> tuple[int, float]:
        """Return the variant index and the probability that a new decision would have."""
        return sample_variant(self.unit_hash, self.experiment.get_sampling_table(self.segment))

    def is_awaited(self) -> bool:
        """Return whether a result would reach the caller. If that has disconnected, resolve the choice."""
        if self.connection and self.connection.is_disconnected():
            self.set_result(CONTROL_INDEX, "degraded")
        return not self.is_resolved

    def set_excluded(self) -> None:
        """Resolve the choice of a unit that gets no decision."""
        if exclusion := self.exclusion:
            self.set_result(exclusion.variant_index, exclusion.reason)
        else:
            self.set_result(CONTROL_INDEX, "excluded")

    def set_result(self, variant_index: int, reason: Reason, probability: float | None = None) -> None:
        """Resolve the choice, unless that has been done. Only a recorded decision has a `probability`."""
        if not self.is_resolved:
            self.is_resolved = True
            self.variant_index = variant_index
            self.reason = reason
            self.probability = probability
            self.decision_id = None if probability is None else self.row_id

    def resolve_if_excluded(self) -> None:
        """Resolve the choice if no stored decision could change its result."""
        exclusion = self.exclusion
        is_final = exclusion and (not exclusion.yields_to_decision or self.visit.is_anonymous)
        if is_final and exclusion is not UNKNOWN_HOLDOUT:
            self.set_excluded()
