"""Estimate the time until a verdict, for a planned experiment or for a running one."""

import math
from typing import NamedTuple

import numpy as np

from banditd.learning.analysis.control_test import RULE_OUT_ALPHA, ControlTest, compute_ship_alpha
from banditd.learning.analysis.sequential import MIXTURE_RHO, compute_boundary
from banditd.learning.knowledge import Knowledge
from banditd.learning.policies.base import Policy
from banditd.learning.totals import Floats
from banditd.time_units import DAY_SECONDS

MAX_DAYS = 365
"""A verdict that would take more days of traffic than this is not in sight."""
TRAFFIC_SECONDS = 7 * DAY_SECONDS
"""The recent time over which a running experiment's traffic is averaged. It covers every weekday."""

_DAYS = np.concatenate(([0.0], np.geomspace(1 / DAY_SECONDS, MAX_DAYS, 600)))
"""The times at which a projection is evaluated. Each is 3% later than the previous one."""


class _Projection(NamedTuple):
    """A test statistic and its variance, which both grow linearly with the weight h of new traffic."""

    statistic: float
    variance: float
    statistic_per_weight: float
    variance_per_weight: float
    rho: float

    def estimate_days(self, daily_weight: float, alpha: float) -> float:
        """Return the days until the expected statistic crosses the boundary, or ∞ beyond `MAX_DAYS`."""
        weight = _DAYS * daily_weight
        boundary = compute_boundary(self.variance + weight * self.variance_per_weight, self.rho, alpha)
        is_crossed = self.statistic + weight * self.statistic_per_weight > boundary
        return float(_DAYS[is_crossed.argmax()]) if is_crossed.any() else math.inf


def estimate_days_to_verdict(
    *,
    daily_visitors: float,
    base_rate: float,
    lift: float,
    variant_count: int,
    window: float,
    policy: Policy,
    margin: float = 0.05,
) -> float | None:
    """Return the typical days until a planned experiment on conversions has a verdict.

    `base_rate` is the control's conversion rate, `lift` is the best challenger's relative difference from it
    (0.1 means 10% higher, and it can be 0 or negative), and `window` is the reward window in seconds.
    Returns None if the verdict would take over `MAX_DAYS`, or if `policy` reserves no traffic for proof.
    """
    if not (daily_visitors > 0 and 0 < base_rate < 1 and lift >= -1 and variant_count >= 2):
        raise ValueError(
            "daily_visitors must be above 0, base_rate between 0 and 1, lift at least -1 and variant_count "
            f"at least 2, got {daily_visitors:g}, {base_rate:g}, {lift:g} and {variant_count}"
        )
    difference = min(base_rate * lift, 1 - base_rate)
    mean = base_rate + difference / 2
    ship = _Projection(0, 0, difference, mean * (1 - mean), MIXTURE_RHO)
    keep = ship._replace(statistic_per_weight=margin * mean - difference)
    challenger_count = variant_count - 1
    days = min(
        ship.estimate_days(
            daily_visitors * policy.plan_comparison_weight(variant_count, 1),
            compute_ship_alpha(challenger_count),
        ),
        keep.estimate_days(
            daily_visitors * policy.plan_comparison_weight(variant_count, challenger_count), RULE_OUT_ALPHA
        ),
    )
    return finalize_days(days, window)


def estimate_days_remaining(
    knowledge: Knowledge, policy: Policy, weights: Floats, test: ControlTest, best: int
) -> float | None:
    """Return the days until a running experiment has a verdict, or None if none is in sight.

    `weights` are the current traffic shares by variant, and `best` is the index of the best challenger. The
    differences of the model are assumed to persist. They are not shrunk as the reported lifts are, because
    the test is not.
    """
    comparison, margin = test.comparison, knowledge.design.objective.margin
    total_weight = np.maximum(comparison.weight[-1], 1e-30)
    variance, mean = comparison.variance[-1], np.abs(comparison.weighted_mean_sum[-1]) / total_weight
    effects = knowledge.mean_effect - knowledge.mean_effect[0]
    # Under a log or logit link, the difference of two means is 2·tanh(effect / 2) times their average.
    differences = 2 * np.tanh(effects / 2) * mean[best]
    if knowledge.totals.per_reward:
        differences = effects * abs(knowledge.fit.family.scale)
    variant_count = int(np.count_nonzero(test.challengers)) + 1
    daily_trials = _estimate_daily_trials(knowledge)

    def estimate_days(variant: int, statistic: Floats, slope: Floats, alpha: float, open_count: int) -> float:
        current_weight = weights[0] * weights[variant] / max(weights[0] + weights[variant], 1e-30)
        planned_weight = policy.plan_comparison_weight(variant_count, open_count)
        weight = planned_weight if planned_weight and not policy.has_constant_weights else current_weight
        # A challenger without trials is assumed to have the best one's variance.
        measured = variant if comparison.weight[-1, variant] else best
        projection = _Projection(
            statistic[-1, variant],
            variance[variant],
            slope[variant],
            variance[measured] / total_weight[measured],
            comparison.rho,
        )
        return projection.estimate_days(daily_trials * weight, alpha)

    ship_days = estimate_days(best, comparison.score_statistic, differences, test.ship_alpha, 1)
    undecided = np.flatnonzero(test.challengers & ~test.is_ruled_out).tolist()
    shortfall_slope = margin * mean[best] - differences
    keep_days = (
        estimate_days(variant, test.shortfall, shortfall_slope, RULE_OUT_ALPHA, len(undecided))
        for variant in undecided
    )
    days = min(ship_days, max(keep_days, default=math.inf))
    if knowledge.uses_rankings:
        return finalize_days(days, 0)
    # Decisions count once most of their rewards have arrived, and not before the first window has closed.
    periods, window = knowledge.periods, knowledge.design.objective.window
    first_close_seconds = float(periods.end[0]) + window - knowledge.now
    if first_close_seconds <= 0:
        days += comparison.settling_seconds[best] / DAY_SECONDS
    return finalize_days(days, first_close_seconds)


def estimate_days_to_collect(knowledge: Knowledge, trial_count: float, share: float) -> float | None:
    """Return the days in which `share` of the traffic yields `trial_count` trials, if within `MAX_DAYS`."""
    days = trial_count / max(_estimate_daily_trials(knowledge) * share, 1e-30)
    return finalize_days(days, 0) if days <= MAX_DAYS else None


def finalize_days(days: float, min_seconds: float) -> float | None:
    """Return `days`, raised to `min_seconds` (and to one second), to three digits. Return None for ∞."""
    return float(f"{max(days, max(min_seconds, 1) / DAY_SECONDS):.3g}") if math.isfinite(days) else None


def _estimate_daily_trials(knowledge: Knowledge) -> float:
    """Return the recent number of decisions per day or, for scores and rankings, of those received."""
    design, now = knowledge.design, knowledge.now
    if design.serving is not None:
        return 0.0
    if knowledge.uses_rankings:
        # Rankings are stored without their times. Each is a trial of two variants.
        start, trial_count = design.started_at, 2 * knowledge.evidence.wins.sum()
    else:
        periods = knowledge.periods
        is_recent = periods.end > now - TRAFFIC_SECONDS
        start = max(float(periods.start[is_recent.argmax()]), knowledge.evidence.time_range[0])
        counts = periods.reward_count if knowledge.totals.per_reward else periods.decision_count
        trial_count = counts[is_recent].sum()
    return float(trial_count) * DAY_SECONDS / max(now - start - design.compute_paused_seconds(start, now), 1)
