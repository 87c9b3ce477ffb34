"""Report the secondary goals, with the model and the estimates of the primary one."""

from collections.abc import Iterator, Sequence

import numpy as np

from banditd.learning.analysis.estimates import POINT, compute_estimates
from banditd.learning.analysis.notes import mark_provisional_lifts
from banditd.learning.analysis.report import GoalStats, HealthCheck
from banditd.learning.design import Design
from banditd.learning.goals.goal_evidence import GoalEvidence
from banditd.learning.goals.goal_set import GoalSet
from banditd.learning.goals.guardrail import GuardrailResult
from banditd.learning.knowledge import Knowledge

_EMPTY_STATS = GoalStats(conversions=0, reward_sum=0, q=0)


def analyse_goals(goals: GoalSet, primary: Knowledge) -> dict[str, dict[str, GoalStats]]:
    """Return the results by goal and variant. A goal whose evidence is missing has no estimates."""
    variant_ids = [variant.id for variant in primary.design.variants]
    guardrails = {result.goal.id: result for result in primary.guardrails}
    results = {}
    for goal_id in goals.list_ids():
        evidence = goals.find_evidence(goal_id)
        rows = list(_analyse_goal(evidence, primary)) if evidence else [_EMPTY_STATS] * len(variant_ids)
        if guardrail := guardrails.get(goal_id):
            pairs = zip(rows, guardrail.variants, strict=True)
            rows = [row.model_copy(update={"guardrail": assessment.status}) for row, assessment in pairs]
        results[goal_id] = dict(zip(variant_ids, rows, strict=True))
    return results


def check_guardrail_clients(design: Design, guardrails: Sequence[GuardrailResult]) -> Iterator[HealthCheck]:
    """Yield a warning for each guardrail that only the events of one client would breach."""
    for result in guardrails:
        for variant, assessment in zip(design.variants, result.variants, strict=True):
            if assessment.depends_on_one_client and variant.is_active:
                message = (
                    f"{variant.id} would breach the guardrail {result.goal.id}, but the proof depends on the "
                    "reports of one client address, so it is not suspended. If the address "
                    "is your proxy, set BANDITD_TRUSTED_PROXIES."
                )
                yield HealthCheck(code="guardrail_single_client", message=message, affects_result=False)
                break


def _analyse_goal(goal: GoalEvidence, primary: Knowledge) -> Iterator[GoalStats]:
    knowledge = Knowledge(
        goal.build_design(), goal.load_evidence(), primary.active, primary.now, primary.half_life
    )
    estimates, totals = compute_estimates(knowledge), knowledge.totals
    is_provisional = mark_provisional_lifts(knowledge) & np.isfinite(estimates.lift[POINT])
    # A refund that is reversed leaves no refunded unit.
    conversions = totals.reward_sum.round() if goal.goal.type == "refund" else totals.conversions
    for index, q in enumerate(totals.q):
        yield GoalStats(
            conversions=conversions[index],
            reward_sum=totals.reward_sum[index],
            q=q,
            lift_provisional=bool(index and is_provisional[index]),
            **estimates.format_variant(index),
        )
