"""Explain a unit's variant, by running the look-up of `choose` without recording anything."""

from banditd.domain.eligibility import Check
from banditd.domain.explanation import Explanation, Preview, build_explanation
from banditd.domain.requests import UnitRequest
from banditd.engine.catalog.loaded_experiment import LoadedExperiment
from banditd.engine.decisions.choice import Choice
from banditd.engine.decisions.service import DecisionService
from banditd.errors import UnavailableError


async def explain_choice(
    decisions: DecisionService, experiment: LoadedExperiment, request: UnitRequest
) -> Explanation:
    """Raise `UnavailableError` if the unit's decisions cannot be read."""
    choice = await decisions.preview_choice(experiment, request)
    if choice.reason == "degraded":
        raise UnavailableError("the unit's decisions cannot be read now, so choose serves the control")
    return build_explanation(choice.experiment.definition, choice.visit.context, _build_preview(choice))


def _build_preview(choice: Choice) -> Preview:
    exclusion, membership = choice.exclusion, choice.experiment.definition.membership
    if choice.reason == "excluded" and not exclusion:
        variant_index, probability = choice.draw_variant()
        return Preview(variant_index, "assigned", "traffic", None, probability, False)
    check: Check = exclusion.check if exclusion and exclusion.reason == choice.reason else "decision"
    is_held_by_group = bool(
        check == "exclusion_group" and membership and membership.holds_bucket_of(choice.exclusion_key or 0)
    )
    return Preview(
        choice.variant_index, choice.reason, check, choice.decision_id, choice.probability, is_held_by_group
    )
