"""The rules for decisions that another system made."""

from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AwareDatetime, Field

from banditd import limits
from banditd.domain.deltas import ResultDelta
from banditd.domain.experiment import Experiment
from banditd.domain.requests import Id, Text
from banditd.domain.settings import Name
from banditd.domain.unit_ids import is_placeholder_id
from banditd.errors import InvalidInputError
from banditd.validation import InputModel

ImportStatus = Literal["recorded", "duplicate", "conflict", "rejected"]
_Probability = Annotated[float, Field(strict=True, gt=0, le=1)]


class ImportOutcome(NamedTuple):
    status: ImportStatus
    detail: str | None = None


RECORDED = ImportOutcome("recorded")
DUPLICATE = ImportOutcome("duplicate", "the unit already has this variant")
HELD_IN_GROUP = ImportOutcome("conflict", "the unit is in another experiment of the exclusion group")


class ImportedDecision(InputModel):
    experiment: Name
    unit_id: Id
    variant: Name
    probability: _Probability | None = None
    """The probability that the unit had of getting this variant. By default, an even split."""
    decided_at: AwareDatetime | None = None
    """When the unit first got the variant, which starts its reward window. By default, now."""
    control_probability: Annotated[float, Field(strict=True, ge=0, le=1)] | None = None
    """The probability that it had of getting the control. With more than two variants, `gain` needs it."""
    context: Annotated[dict[Text, Any], Field(max_length=100)] | None = None


class DecisionFacts(NamedTuple):
    """The columns of an imported decision that do not depend on its unit."""

    variant_index: int
    probability: float
    decided_at: float
    control_probability: float | None


def check_importable(experiment: Experiment) -> None:
    if experiment.state not in ("running", "paused"):
        raise InvalidInputError(
            f"the state of {experiment.id} is {experiment.state}; only a running or paused experiment takes"
            " imported decisions",
            field="experiment",
        )


def build_decision_facts(
    decision: ImportedDecision, variant_ids: list[str], active_count: int, now: float
) -> DecisionFacts:
    """Raise `InvalidInputError` if an experiment with these variants cannot take `decision`."""
    if is_placeholder_id(decision.unit_id):
        raise InvalidInputError('is a placeholder such as "undefined"; send a real id', field="unit_id")
    if decision.variant not in variant_ids:
        message = f"{decision.variant!r} is not one of the variants {', '.join(variant_ids)}"
        raise InvalidInputError(message, field="variant")
    decided_at = decision.decided_at.timestamp() if decision.decided_at else now
    if (
        decision.decided_at
        and not limits.EARLIEST_IMPORT_TIME <= decided_at <= now + limits.MAX_CLOCK_SKEW_SECONDS
    ):
        message = f"{decision.decided_at.isoformat()} is not between the year 2000 and now"
        raise InvalidInputError(message, field="decided_at")
    variant_index = variant_ids.index(decision.variant)
    probability = decision.probability or 1 / active_count
    control_probability = decision.control_probability
    # It is derived for the decisions of all variants or of none, since a partial sample would bias the gain.
    if control_probability is None and decision.probability is None:
        control_probability = probability
    elif control_probability is None and len(variant_ids) == 2:
        control_probability = 1 - probability if variant_index else probability
    return DecisionFacts(variant_index, probability, min(decided_at, now), control_probability)


def compare_with_stored(facts: DecisionFacts, stored_index: int, variant_ids: list[str]) -> ImportOutcome:
    if stored_index == facts.variant_index:
        return DUPLICATE
    # The index is unknown to this worker if another one has just added the variant.
    variant = repr(variant_ids[stored_index]) if stored_index < len(variant_ids) else "that was just added"
    return ImportOutcome("conflict", f"the unit already has the variant {variant}, and keeps it")


def build_import_delta(decisions: Iterable[tuple[DecisionFacts, int]], now: float) -> ResultDelta:
    """Return the delta of the (facts, segment) of one experiment's new decisions."""
    groups = [
        (decided_at, variant_index, segment, probability, count, control_probability)
        for ((variant_index, probability, decided_at, control_probability), segment), count in Counter(
            decisions
        ).items()
    ]
    return ResultDelta(decisions=groups, imported_at=now)


def backdate_imported_rewards(delta: ResultDelta, created_at: float) -> ResultDelta:
    """Return `delta` with each reward of a decision from before `created_at` received when it occurred.

    Otherwise the delay model would learn that conversions take as long to arrive as the import did.
    """
    result = delta
    for goal, changes in delta.get("rewards", {}).items():
        for index, change in enumerate(changes):
            decided_at, received_at = change[:2]
            if decided_at < created_at and change[8:] and (occurred_at := change[8]):
                if result is delta:  # The caller may log the original.
                    result = delta | {"rewards": {name: [*items] for name, items in delta["rewards"].items()}}
                backdated_at = max(decided_at, min(occurred_at, received_at))
                result["rewards"][goal][index] = (decided_at, backdated_at, *change[2:8], None)
                if occurred_at < created_at:
                    result["imported_at"] = max(result.get("imported_at", 0), received_at)
    return result
