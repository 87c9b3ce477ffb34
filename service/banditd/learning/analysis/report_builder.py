"""Assemble the `Report` from the totals, the estimates, the verdict and the health checks."""

import numpy as np

from banditd.learning.analysis.estimates import POINT, compute_estimates, to_number
from banditd.learning.analysis.factor_effects import build_factor_reports
from banditd.learning.analysis.gain import estimate_gain
from banditd.learning.analysis.notes import list_notes, mark_provisional_lifts
from banditd.learning.analysis.report import (
    AttributeReport,
    ContextReport,
    Report,
    SegmentReport,
    VariantReport,
)
from banditd.learning.analysis.verdict import Conclusion, VerdictBuilder
from banditd.learning.goals.analysis import check_guardrail_clients
from banditd.learning.health.activity import Activity
from banditd.learning.health.checks import check_health
from banditd.learning.health.linking import apply_linking
from banditd.learning.knowledge import Knowledge
from banditd.learning.policies.base import Policy
from banditd.learning.totals import Floats

IMPORT_MARGIN_SECONDS = 60
"""How long after an import's latest batch a report may still lack it."""


def build_report(
    knowledge: Knowledge,
    policy: Policy,
    weights: Floats,
    activity: Activity,
    previous: Conclusion | None,
) -> tuple[Report, Conclusion | None]:
    """Return the report and the conclusion of its verdict.

    `weights` is by [segment, variant], and `previous` is the conclusion of the last report.
    """
    design, totals, q = knowledge.design, knowledge.totals, knowledge.q
    estimates = compute_estimates(knowledge)
    is_comparable = knowledge.is_served_with_control
    # If no challenger can be compared with the control, the control has no rank either.
    is_ranked = is_comparable & (is_comparable[1:].any() or is_comparable.all())
    traffic = knowledge.decisions_by_segment
    mean_weights = traffic @ weights / traffic.sum() if traffic.any() else weights.mean(axis=0)
    if previous and previous.given_at < activity.imported_at + IMPORT_MARGIN_SECONDS:
        previous = None  # It may rest on a part of the imported history.
    verdict_builder = VerdictBuilder(knowledge, estimates, policy, mean_weights, previous)
    if design.serving is not None:
        # A paused or finished experiment serves one variant, whatever the policy's weights are.
        mean_weights = np.eye(len(q))[design.serving]
        weights = np.broadcast_to(mean_weights, weights.shape)
    capped_counts = knowledge.periods.capped_order_count
    uncapped_lifts = _compute_uncapped_lifts(knowledge)
    counts, conversions = totals.count.tolist(), totals.conversions.tolist()
    notes, is_provisional = list_notes(knowledge, estimates.reward[POINT]), mark_provisional_lifts(knowledge)
    variants = [
        VariantReport(
            id=variant.id,
            retired=variant.retired_at is not None,
            suspended=variant.suspended_at is not None,
            count=counts[index],
            conversions=conversions[index],
            reward_sum=totals.reward_sum[index],
            q=q[index],
            weight=mean_weights[index],
            **estimates.format_variant(index),
            served_with_control=bool(is_comparable[index]),
            capped_orders=int(capped_counts[index]),
            uncapped_lift=to_number(uncapped_lifts[index]) if index > 0 else None,
            probability_best=min(estimates.probability_best[index], 1) if is_ranked[index] else None,
            expected_loss=to_number(estimates.expected_loss[index])
            if knowledge.active[index] and is_ranked[index]
            else None,
            lift_provisional=bool(
                index > 0 and is_provisional[index] and np.isfinite(estimates.lift[POINT, index])
            ),
            notes=notes[index],
        )
        for index, variant in enumerate(design.variants)
    ]
    pending_count = _estimate_pending_count(knowledge)
    gain, likelihood = estimate_gain(knowledge), estimates.lift_likelihood
    report = Report(
        variants=variants,
        epsilon=policy.compute_epsilon(knowledge),
        verdict=verdict_builder.build_verdict(),
        count=knowledge.decisions,
        pending=pending_count,
        gain=gain.value if gain else None,
        gain_interval=gain.interval if gain else None,
        order_cap=knowledge.periods.order_cap if capped_counts.any() else None,
        lift_likelihood=None if likelihood is None else likelihood.round(6).tolist(),
        health=[*check_health(knowledge, activity), *check_guardrail_clients(design, knowledge.guardrails)],
        context=_build_context_report(knowledge, weights) if design.segments.values else None,
        factors=build_factor_reports(knowledge, design.factorial, mean_weights, estimates.reward[POINT])
        if design.factorial
        else {},
    )
    conclusion = verdict_builder.conclusion
    is_new_advice = not (previous and conclusion and previous.variant == conclusion.variant)
    report = apply_linking(report, knowledge, activity.links, is_new_advice)
    return report, conclusion if report.verdict.safe_to_finish else None


def _compute_uncapped_lifts(knowledge: Knowledge) -> Floats:
    """Return the lifts without the cap on orders, or NaN where it affects neither variant."""
    is_capped, effect = knowledge.periods.capped_order_count > 0, knowledge.uncapped_effect
    has_trials = knowledge.trials > 0
    is_defined = (is_capped | is_capped[0]) & knowledge.is_served_with_control & has_trials & has_trials[0]
    return np.asarray(np.expm1(np.where(is_defined, effect - effect[0], np.nan)))


def _estimate_pending_count(knowledge: Knowledge) -> int:
    """Estimate the number of decisions whose reward window is still open.

    The decision times of each cell are assumed to be uniformly distributed around their mean.
    """
    periods = knowledge.periods
    cutoff = knowledge.now - knowledge.design.objective.window
    _, last_decision_at = knowledge.evidence.time_range
    if cutoff >= last_decision_at:
        return 0
    start, end = periods.start[:, None, None], periods.end[:, None, None]
    half_width = np.maximum(np.minimum(periods.mean_time - start, end - periods.mean_time), 1e-6)
    open_fraction = (0.5 + (periods.mean_time - cutoff) / (2 * half_width)).clip(0, 1) * (end > cutoff)
    return round(float((periods.decision_count * open_fraction).sum()))


def _build_context_report(knowledge: Knowledge, weights: Floats) -> ContextReport:
    segments = knowledge.design.segments
    variant_ids = [variant.id for variant in knowledge.design.variants]
    interactions = None if knowledge.uses_rankings else knowledge.fit.interactions
    attributes = [
        AttributeReport(
            name=name,
            matters=interactions is not None and bool(interactions.is_relevant[index]),
            probability=0 if interactions is None else min(interactions.inclusion_probability[index], 1),
        )
        for index, name in enumerate(segments.values)
    ]
    traffic, q = knowledge.decisions_by_segment, knowledge.segment_totals.q
    effect = np.where(knowledge.active, knowledge.posterior.mean, -np.inf)
    is_tied = np.ptp(effect[:, knowledge.active], axis=1) < 1e-9
    segments_by_traffic = np.argsort(-traffic, kind="stable")[: np.count_nonzero(traffic)].tolist()
    segment_reports = [
        SegmentReport(
            context=segments.get_context(segment),
            count=int(traffic[segment]),
            leader=None if is_tied[segment] else variant_ids[effect[segment].argmax()],
            q=dict(zip(variant_ids, q[segment].tolist(), strict=True)),
            weights=dict(zip(variant_ids, weights[segment].tolist(), strict=True)),
        )
        for segment in segments_by_traffic
    ]
    return ContextReport(attributes=attributes, segments=segment_reports)
