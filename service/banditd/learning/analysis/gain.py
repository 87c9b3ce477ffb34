"""Estimate the reward gained over serving only the control, in the periods whose reward window has closed."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from banditd.learning.evidence.weighted_sums import WeightedSums
from banditd.learning.knowledge import Knowledge
from banditd.learning.model.fit import ModelFit
from banditd.learning.totals import COUNT, INVERSE_PROBABILITY_SUM, PROBABILITY_SUM, Floats

INTERVAL_STANDARD_ERRORS = 3.0
"""The half-width of the interval. It exceeds 1.96 to allow for repeated looks and for skewed rewards."""


class Gain(NamedTuple):
    """An amount in the reward's unit. It is positive for an improvement, also of a minimized objective."""

    value: float
    standard_error: float

    @property
    def interval(self) -> tuple[float, float]:
        half_width = INTERVAL_STANDARD_ERRORS * self.standard_error
        return self.value - half_width, self.value + half_width


def estimate_gain(knowledge: Knowledge) -> Gain | None:
    """Return the gain, or None if there is no closed period with a reward or no unbiased estimate."""
    if knowledge.uses_rankings:
        return None
    periods = knowledge.periods
    closed_count = int(np.count_nonzero(periods.end + knowledge.design.objective.window <= knowledge.now))
    if not periods.reward_count[:closed_count].any() or not periods.decision_count[:closed_count, 0].any():
        return None
    weighted, predicted = (
        _estimate_by_weighting(knowledge, closed_count),
        _estimate_by_prediction(knowledge, closed_count),
    )
    if weighted is None:
        return None
    gain = Gain(weighted.value + predicted.value, weighted.standard_error + predicted.standard_error)
    # An adaptive policy withdraws traffic from a control that was unlucky, so the model underestimates it.
    is_biased = predicted.standard_error > weighted.standard_error and not _has_constant_weights(knowledge)
    lower, upper = gain.interval
    return None if is_biased and lower <= 0 <= upper else gain


def _estimate_by_weighting(knowledge: Knowledge, closed_count: int) -> Gain | None:
    """Return the gain of the weightable decisions, or None if the control served none of them.

    The control's mean is Hájek's estimator: the mean of its rewards, weighted by their inverse probability.
    """
    sums = WeightedSums(*np.array(knowledge.periods.weighted_sums)[:, :closed_count].sum(axis=1))
    if not sums.trial_count:
        return Gain(0.0, 0.0)
    if not sums.control_weight:
        return None
    value = sums.reward_sum - sums.trial_count * sums.weighted_control_reward / sums.control_weight
    reward_variance = max(
        float(sums.sum_squares / sums.trial_count - (sums.reward_sum / sums.trial_count) ** 2), 0
    )
    return Gain(knowledge.reward_sign * float(value), math.sqrt(reward_variance * sums.variance_factor))


def _estimate_by_prediction(knowledge: Knowledge, closed_count: int) -> Gain:
    """Return the gain of the other decisions from the model, without the shrinkage of its prior."""
    periods = knowledge.periods
    trials = periods.decision_count - periods.weightable_count
    trials[closed_count:] = trials[:, 0] = 0
    if not trials.any():
        return Gain(0.0, 0.0)
    if knowledge.totals.per_reward:
        trials *= periods.reward_count / np.maximum(periods.decision_count, 1)
    value = variance = 0.0
    for fit in _list_consecutive_fits(knowledge):
        fit_trials, predicted = trials[fit.input.period_range], fit.predicted_mean
        # By variant: the response to its decisions, and the response had the control served them.
        actual = np.einsum("tks,tks->k", fit_trials, predicted)
        counterfactual = np.einsum("tks,ts->k", fit_trials, predicted[:, 0])
        correction = fit.shrinkage - fit.shrinkage[0]
        if fit.family.is_additive:
            slope = np.einsum("tks->k", fit_trials)
            counterfactual -= slope * correction
        else:
            slope = counterfactual = counterfactual * np.exp(-correction)
        value += float((actual - counterfactual).sum()) * abs(fit.family.scale)
        variance += _compute_prediction_variance(fit, slope, fit_trials) * fit.family.scale**2
    return Gain(knowledge.effect_sign * value, math.sqrt(variance))


def _compute_prediction_variance(fit: ModelFit, slope: Floats, trials: Floats) -> float:
    """Return the delta-method variance. `slope` is the gain's derivative by each challenger's effect."""
    gradient = np.concatenate(([-slope.sum()], slope[1:]))
    independent_variance = fit.delay_variance
    if fit.interactions is not None and trials.any():
        segment_share = np.einsum("tks->s", trials) / trials.sum()
        independent_variance = independent_variance + fit.interactions.compute_average_variance(segment_share)
    return max(float(gradient @ fit.covariance @ gradient + gradient**2 @ independent_variance), 0.0)


def _list_consecutive_fits(knowledge: Knowledge) -> Iterator[ModelFit]:
    """Yield fits that cover each period once. A fit that starts at a change point needs an earlier one."""
    if change_period := knowledge.fit.input.period_range.start:
        _, constant_fit = knowledge.fits[1]
        yield ModelFit(constant_fit.input.select_periods(0, change_period))
    yield knowledge.fit


def _has_constant_weights(knowledge: Knowledge) -> bool:
    """Return whether the control's probability never changed, which is when Σp·Σ(1/p) equals n²."""
    sums = knowledge.totals.sums[:, 0]
    return bool(sums[PROBABILITY_SUM] * sums[INVERSE_PROBABILITY_SUM] < 1.0001 * sums[COUNT] ** 2)
