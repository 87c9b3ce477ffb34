"""Decide whether a unit takes part in an experiment."""

import os
from typing import Literal, NamedTuple

from banditd.domain.assignment import CONTROL_INDEX, Reason, is_in_traffic_share
from banditd.domain.audience import AudienceFilter, Context
from banditd.domain.experiment import Experiment
from banditd.domain.unit_ids import is_placeholder_id, normalize_unit_id

Check = Literal[
    "force", "state", "crawler", "unit_id", "holdout", "decision", "audience", "exclusion_group", "traffic"
]
"""The checks, in the order in which they apply."""


class Visit:
    """The facts about a request that are the same in every experiment."""

    __slots__ = (
        "context",
        "encoded_id",
        "has_placeholder_id",
        "is_anonymous",
        "is_crawler",
        "may_record",
        "unit_id",
    )

    def __init__(
        self, unit_id: str | int | None, context: Context, is_crawler: bool = False, may_record: bool = True
    ) -> None:
        self.unit_id = os.urandom(16).hex() if unit_id is None else unit_id
        """A random id if the request has none."""
        self.encoded_id = normalize_unit_id(self.unit_id).encode()
        self.context = context
        self.is_anonymous = unit_id is None
        self.is_crawler = is_crawler
        self.has_placeholder_id = is_placeholder_id(unit_id)
        self.may_record = may_record


class Exclusion(NamedTuple):
    """What a unit gets in place of a new decision, and the check that determined it."""

    check: Check
    variant_index: int
    reason: Reason
    yields_to_decision: bool = False
    """Whether a unit that already has a decision keeps it."""


UNKNOWN_HOLDOUT = Exclusion("holdout", CONTROL_INDEX, "degraded")
OUTSIDE_GROUP_SHARE = Exclusion("exclusion_group", CONTROL_INDEX, "excluded", yields_to_decision=True)
_OUTSIDE_AUDIENCE = Exclusion("audience", CONTROL_INDEX, "ineligible", yields_to_decision=True)
_OUTSIDE_TRAFFIC_SHARE = Exclusion("traffic", CONTROL_INDEX, "excluded", yields_to_decision=True)


def enrols_every_unit(experiment: Experiment) -> bool:
    """Return whether only `force`, a crawler or a placeholder id can make `check_eligibility` exclude."""
    has_conditions = experiment.holdout or experiment.audience or experiment.membership
    return experiment.state == "running" and experiment.traffic == 1 and not has_conditions


def check_eligibility(
    experiment: Experiment,
    audience: AudienceFilter | None,
    visit: Visit,
    forced_variant: str | None,
    is_held_out: bool | None,
    unit_hash: bytes,
    exclusion_key: int | None,
) -> Exclusion | None:
    """Return the first check that keeps the unit from being enrolled, or None if it may be.

    `is_held_out` is None while the unit's variant in the holdout is not known. If the result depends on it,
    that result is `UNKNOWN_HOLDOUT`.
    """
    if forced_variant is not None:
        return Exclusion("force", experiment.get_active_variant_index(forced_variant), "forced")
    state = experiment.state
    if state == "running":
        if visit.is_crawler:
            return Exclusion("crawler", CONTROL_INDEX, "bot")
        if visit.has_placeholder_id:
            return Exclusion("unit_id", CONTROL_INDEX, "invalid_unit")
    elif state != "finished":
        return Exclusion("state", CONTROL_INDEX, state)
    if experiment.holdout and not (visit.is_crawler or visit.has_placeholder_id):
        if is_held_out is None:
            return UNKNOWN_HOLDOUT
        if is_held_out:
            return Exclusion("holdout", CONTROL_INDEX, "holdout")
    if audience and audience.find_failed_condition(visit.context) is not None:
        return _OUTSIDE_AUDIENCE if state == "running" else Exclusion("audience", CONTROL_INDEX, "ineligible")
    if state == "finished":
        return Exclusion("state", experiment.stopped_variant_index or CONTROL_INDEX, "finished")
    if exclusion_key is not None and (membership := experiment.membership):
        return None if membership.holds_bucket_of(exclusion_key) else OUTSIDE_GROUP_SHARE
    return None if is_in_traffic_share(unit_hash, experiment.traffic) else _OUTSIDE_TRAFFIC_SHARE
