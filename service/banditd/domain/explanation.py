"""Explain which variant a unit gets, as the checks of `domain.eligibility` that lead to it."""

import json
from typing import Literal, NamedTuple, get_args

from pydantic import JsonValue

from banditd.domain.assignment import Reason
from banditd.domain.audience import AudienceFilter, Context
from banditd.domain.eligibility import Check
from banditd.domain.experiment import Experiment
from banditd.presentation.conditions import format_condition, list_conditions
from banditd.validation import OutputModel


class Step(OutputModel):
    check: Check
    result: Literal["passed", "decisive"]
    """The last step is `decisive`: it determines the variant."""
    detail: str


class Explanation(OutputModel):
    experiment: str
    variant: str
    payload: JsonValue
    reason: Reason
    """What `choose` would return now. With `assigned`, the variant depends on the current weights."""
    decision_id: str | None
    """Null unless the unit is served from a stored decision."""
    probability: float | None
    summary: str
    steps: list[Step]
    """The checks that apply to this experiment, in order, up to the decisive one."""


class Preview(NamedTuple):
    """The result of a look-up that recorded nothing."""

    variant_index: int
    reason: Reason
    check: Check
    """The check that determined the result."""
    decision_id: str | None
    probability: float | None
    is_held_by_group: bool
    """Whether another member of the exclusion group has the unit."""


def build_explanation(experiment: Experiment, context: Context, preview: Preview) -> Explanation:
    variant = experiment.variants[preview.variant_index]
    passed_details = _describe_passed_checks(experiment)
    checks = get_args(Check)
    if preview.reason == "finished":  # The state determines the variant only after the other checks.
        checks = ("holdout", "audience", "state")
    steps = [
        Step(check=check, result="passed", detail=passed_details[check])
        for check in checks[: checks.index(preview.check)]
        if check in passed_details
    ]
    cause = _describe_cause(experiment, context, preview)
    return Explanation(
        experiment=experiment.id,
        variant=variant.id,
        payload=variant.payload,
        reason=preview.reason,
        decision_id=preview.decision_id,
        probability=preview.probability,
        summary=f"The unit {'would get' if preview.reason == 'assigned' else 'gets'} {variant.id}. {cause}",
        steps=[*steps, Step(check=preview.check, result="decisive", detail=cause)],
    )


def _describe_passed_checks(experiment: Experiment) -> dict[Check, str]:
    details: dict[Check, str] = {"state": f"The experiment is {experiment.state}."}
    if experiment.state == "running":
        details["crawler"] = "The user agent is not a crawler's."
        details["unit_id"] = "The id is not a placeholder."
        details["decision"] = "The unit has no decision yet."
    if experiment.holdout:
        details["holdout"] = f"The unit is not held out by {experiment.holdout}."
    if experiment.audience:
        details["audience"] = "The context meets every condition of the audience."
    if experiment.exclusion_group:
        details["exclusion_group"] = (
            f"The unit is in this experiment's {_format_percent(experiment.traffic)} of the exclusion group"
            f" {experiment.exclusion_group}."
        )
    return details


def _describe_cause(experiment: Experiment, context: Context, preview: Preview) -> str:
    traffic, probability = _format_percent(experiment.traffic), _format_percent(preview.probability or 0)
    if preview.reason == "ineligible":
        condition_index = AudienceFilter(experiment.audience).find_failed_condition(context)
        condition = list_conditions(experiment.audience)[condition_index or 0]
        value = context.get(condition[0])
        actual = "no such attribute" if value is None else json.dumps(value, ensure_ascii=False)[:100]
        return f"The audience requires that {format_condition(*condition)}, and the context has {actual}."
    if preview.is_held_by_group:
        return f"Another experiment of the exclusion group {experiment.exclusion_group} has enrolled it."
    group = f" of the exclusion group {experiment.exclusion_group}" if experiment.exclusion_group else ""
    causes: dict[str, str] = {
        "forced": "That variant is forced.",
        "finished": "The experiment has finished with that variant.",
        "paused": "The experiment is paused, and serves the control.",
        "draft": "The experiment is a draft, and serves the control.",
        "bot": "The user agent is a crawler's or a tool's, which gets the control.",
        "invalid_unit": "The id is a placeholder for a missing id, which gets the control.",
        "holdout": f"It is in the control of the holdout {experiment.holdout}.",
        "sticky": f"It was enrolled with that variant, which had a probability of {probability}.",
        "retired": "It was enrolled with a variant that has been retired, so it gets the control.",
        "suspended": "It was enrolled with a variant that a guardrail has suspended, so it gets the control.",
        "excluded": f"It is outside this experiment's traffic share of {traffic}{group}.",
        "assigned": f"It would be enrolled, and that variant now has a probability of {probability}.",
    }
    return causes[preview.reason]


def _format_percent(fraction: float) -> str:
    return f"{100 * fraction:.3g}%"
