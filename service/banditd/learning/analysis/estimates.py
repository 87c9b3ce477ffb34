"""Convert the fitted effects to mean rewards and lifts with intervals. An undefined value is NaN.

Point estimates, probabilities and losses use the prior of `model.lift_prior`. Intervals use the wide prior of
the model, because those of the mixture cover large lifts too seldom.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from banditd.learning.analysis.report import Interval
from banditd.learning.analysis.sequential import compute_critical_value
from banditd.learning.evidence.periods import sum_by_variant
from banditd.learning.knowledge import Knowledge
from banditd.learning.model import bradley_terry
from banditd.learning.model.factorial import build_prior_root
from banditd.learning.model.family import TINY
from banditd.learning.model.fit import ModelFit
from banditd.learning.model.lift_prior import apply_lift_prior
from banditd.learning.model.model_input import ModelInput
from banditd.learning.model.posterior import Posterior
from banditd.learning.totals import Floats

POINT, LOWER, UPPER = range(3)
"""The rows of `Estimates.reward` and `Estimates.lift`: the point estimate and the two interval limits."""
LIMIT_SIGNS = np.array([[0.0], [-1.0], [1.0]])
"""The direction in which each of those rows deviates from the point estimate."""
MAX_LOG_RATE = 100
"""The upper bound on a log rate or a log rate ratio, which keeps its exponential finite."""


@dataclass(frozen=True)
class Estimates:
    """Estimates by variant. `reward` and `lift` are by [POINT / LOWER / UPPER, variant]."""

    reward: Floats
    lift: Floats
    """The relative difference from the control."""
    probability_best: Floats
    expected_loss: Floats
    leader: int | None
    """The index of the active variant with the best point estimate, or None if all are tied."""
    lift_likelihood: Floats | None = None
    """`MixturePosterior.likelihood`, if the rewards are conversions or amounts and there has been one."""

    def format_variant(self, index: int) -> dict[str, Any]:
        """Return a variant's estimate, lift and intervals as the fields of a report."""
        return {
            "estimate": to_number(self.reward[POINT, index]),
            "interval": _to_interval(self.reward[LOWER:, index]),
            "lift": to_number(self.lift[POINT, index]) if index > 0 else None,
            "lift_interval": _to_interval(self.lift[LOWER:, index]) if index > 0 else None,
        }


def compute_estimates(knowledge: Knowledge) -> Estimates:
    """Return the estimates. A variant that was never served together with the control has no lift."""
    estimates = (_estimate_from_rankings if knowledge.uses_rankings else _estimate_from_rewards)(knowledge)
    return replace(estimates, lift=np.where(knowledge.is_served_with_control, estimates.lift, np.nan))


def to_number(value: float) -> float | None:
    """Return `value`, or None if it is NaN or infinite."""
    return float(value) if math.isfinite(value) else None


def _to_interval(limits: Floats) -> Interval | None:
    """Return (lower, upper), or None if either limit is NaN or infinite."""
    lower, upper = limits.tolist()
    return (lower, upper) if math.isfinite(lower) and math.isfinite(upper) else None


def _estimate_from_rankings(knowledge: Knowledge) -> Estimates:
    strengths, wins = knowledge.strengths, knowledge.evidence.wins
    critical_value = float(compute_critical_value(2 * strengths.sd[knowledge.active] ** 2).max())
    reward = np.array([strengths.compute_win_probability(z) for z in (0.0, -critical_value, critical_value)])
    mixture = apply_lift_prior(
        knowledge.design.lift_prior,
        strengths.mean,
        np.linalg.inv(strengths.precision),
        prior_precision=bradley_terry.PRIOR_SD**-2,
        information=(wins + wins.T).sum(axis=1),
        extra_variance=np.zeros(len(wins)),
        prior_root=build_prior_root(knowledge.design.factorial),
    )
    reward[POINT] = replace(strengths, mean=mixture.mean).compute_win_probability()
    reward = _extend_to_point(reward)
    # A variant's lower limit is divided by the control's upper limit, and vice versa.
    lift = reward / np.maximum(reward[[POINT, UPPER, LOWER], :1], TINY) - 1
    posterior = Posterior(mixture.means, mixture.sds, knowledge.active)
    probability_best = mixture.average(posterior.compute_probability_best())
    # Convert the loss from strength to win probability. The slope of the logistic function at 0 is 1/4.
    expected_loss = np.minimum(mixture.average(posterior.compute_expected_loss()) / 4, 1 - reward[POINT])
    is_unranked = (wins + wins.T).sum(axis=1) == 0
    reward[:, is_unranked] = lift[:, is_unranked | is_unranked[0]] = np.nan
    leader = _find_leader(knowledge, reward[POINT])
    return Estimates(reward, lift, probability_best, expected_loss, leader)


def _estimate_from_rewards(knowledge: Knowledge) -> Estimates:
    """Average the probabilities and losses over the models. The intervals use the most probable model."""
    probability_best, expected_loss = np.zeros((2, len(knowledge.active)))
    marginal_means = [_MarginalMeans(knowledge, fit) for _, fit in knowledge.fits]
    for (model_probability, _), means in zip(knowledge.fits, marginal_means, strict=True):
        probability_best += model_probability * means.compute_probability_best()
        expected_loss += model_probability * means.compute_expected_loss()
    means = marginal_means[0]
    reward, lift = _extend_to_point(means.estimate_reward()), _extend_to_point(means.estimate_lift())
    has_no_trials = knowledge.totals.trials == 0
    reward[:, has_no_trials] = lift[:, has_no_trials | has_no_trials[0]] = np.nan
    leader = _find_leader(knowledge, reward[POINT])
    full_input = min((fit.input for _, fit in knowledge.fits), key=lambda item: item.period_range.start)
    if not knowledge.is_served_with_control.all():
        reward = np.where(has_no_trials, np.nan, _estimate_within_own_periods(knowledge, full_input))
    if not knowledge.totals.per_reward:
        reward = _replace_censored_estimates(knowledge, full_input, reward)
    if not (knowledge.periods.reward_count if knowledge.totals.per_reward else full_input.response).any():
        return Estimates(reward, lift * np.nan, probability_best, expected_loss * np.nan, None)
    likelihood = None if knowledge.totals.per_reward else means.mixture.likelihood
    return Estimates(reward, lift, probability_best, expected_loss, leader, likelihood)


def _estimate_within_own_periods(knowledge: Knowledge, full_input: ModelInput) -> Floats:
    """Return the rewards by [POINT / LOWER / UPPER, variant], if not all were served with the control.

    The data does not identify a variant's mean in periods that it shares with no comparable variant. Each
    such variant, and the control's group, is therefore estimated from the periods in which it was served.
    """
    is_served, is_comparable = knowledge.periods.decision_count.any(axis=2), knowledge.is_served_with_control
    variants_by_range = defaultdict(list)
    for index in range(len(is_comparable)):
        served = np.flatnonzero(is_served[:, is_comparable if is_comparable[index] else [index]].any(axis=1))
        variants_by_range[int(served[0]), int(served[-1]) + 1].append(index)
    reward = np.empty((3, len(is_comparable)))
    for (start, stop), indexes in variants_by_range.items():
        own_input = full_input.select_periods(start, stop)
        # A half-life applies from the last of these periods, or it could discount all of them to 0.
        discounted = ("exposure", "response", "pending_exposure", "discount")
        rescaled = {name: getattr(own_input, name) / own_input.discount[-1] for name in discounted}
        means = _MarginalMeans(knowledge, ModelFit(replace(own_input, **rescaled)))
        reward[:, indexes] = _extend_to_point(means.estimate_reward())[:, indexes]
    return reward


def _replace_censored_estimates(knowledge: Knowledge, full_input: ModelInput, reward: Floats) -> Floats:
    """Return `reward`, with the plain mean and no interval where censoring has put the estimate below it.

    The delay model censors a spike of conversions until it has observed all of that lag bucket. If the spike
    holds most of a variant's rewards, the fit can have too few left to estimate their mean.
    """
    family, reward_sum = full_input.family, sum_by_variant(knowledge.periods.reward_sum)
    response = sum_by_variant(full_input.response / full_input.discount[:, None, None])
    plain_mean = reward_sum / np.maximum(knowledge.totals.trials, 1)
    is_censored = response * family.scale / family.inverse_dispersion < reward_sum / 2
    unbounded = np.array([plain_mean, plain_mean * np.nan, plain_mean * np.nan])
    return np.where(is_censored & (reward[POINT] < plain_mean / 2), unbounded, reward)


def _extend_to_point(values: Floats) -> Floats:
    """Return `values`, by [POINT / LOWER / UPPER, variant], with each interval extended to its point."""
    point, lower, upper = values
    return np.array([point, np.minimum(lower, point), np.maximum(upper, point)])


def _find_leader(knowledge: Knowledge, reward: Floats) -> int | None:
    candidates = np.flatnonzero(knowledge.active & ~np.isnan(reward))
    signed_reward = knowledge.reward_sign * reward[candidates]
    if len(candidates) < 2 or np.ptp(signed_reward) <= 1e-12 * np.abs(signed_reward).max():
        return None
    return int(candidates[signed_reward.argmax()])


class _MarginalMeans:
    """Each variant's mean had it served all the traffic that a fit covers (regression standardization)."""

    def __init__(self, knowledge: Knowledge, fit: ModelFit) -> None:
        self._knowledge, self._fit, self._family = knowledge, fit, fit.family
        self._sign = knowledge.effect_sign
        self._has_rewards = sum_by_variant(knowledge.periods.reward_count) > 0
        decision_count = knowledge.periods.decision_count[fit.input.period_range]
        traffic_share = np.einsum("tks->ts", decision_count) * fit.input.discount[:, None] + TINY
        traffic_share /= traffic_share.sum()
        mean = np.einsum("ts,tks->k", traffic_share, fit.predicted_mean)
        self.effect = fit.family.estimate_intercept(np.ones(len(mean)), mean)
        """By variant, the marginal mean on the scale of the linear predictor."""
        self._extra_variance = fit.delay_variance
        if fit.interactions is not None:
            interaction_variance = fit.interactions.compute_average_variance(traffic_share.sum(axis=0))
            self._extra_variance = self._extra_variance + interaction_variance
        prior_precision = fit.family.prior_precision
        self.mixture = apply_lift_prior(
            knowledge.design.lift_prior,
            self.effect,
            fit.covariance,
            prior_precision,
            fit.information,
            self._extra_variance,
            # A score has no natural zero, so its differences are relative to the spread of all scores.
            unit=(2 * prior_precision) ** -0.5 if fit.family.is_additive else 1.0,
            prior_root=build_prior_root(knowledge.design.factorial),
        )

    def compute_probability_best(self) -> Floats:
        posterior = Posterior(self._sign * self.mixture.means, self.mixture.sds, self._knowledge.active)
        return self.mixture.average(posterior.compute_probability_best())

    def compute_expected_loss(self) -> Floats:
        """Return the expected loss in the reward's unit, using the delta method under the log link."""
        means = self._family.apply_inverse_link(self.mixture.means)
        sds = self.mixture.sds if self._family.is_additive else self.mixture.sds * means
        losses = Posterior(self._sign * means, sds, self._knowledge.active).compute_expected_loss()
        return self.mixture.average(losses) * abs(self._family.scale)

    def estimate_reward(self) -> Floats:
        """Return the mean reward by [POINT / LOWER / UPPER, variant]."""
        totals, family = self._knowledge.totals, self._family
        baseline_weights, baseline_variance = self._fit.compute_baseline_uncertainty()
        offsets = self._compute_limit_offsets(
            np.eye(len(baseline_weights)) - baseline_weights,
            baseline_variance + self._extra_variance,
            self.mixture.mean - self.effect,
        )
        if family.is_additive:
            reward = family.to_reward(self.effect + offsets)
            # The limits are sorted because the scale is negative for a minimized score.
            reward[LOWER:] = np.sort(reward[LOWER:], axis=0) if totals.rewarded.sum() > 2 else np.nan
            return reward
        log_rate = self.effect + offsets + LIMIT_SIGNS * self._fit.input.extrapolated_effect
        reward = family.to_reward(np.minimum(log_rate, MAX_LOG_RATE))
        reward[LOWER] *= self._has_rewards
        reward[UPPER] *= self._knowledge.periods.uncapped_ratio
        is_binary = self._knowledge.design.objective.type == "binary"
        if not self._fit.input.response.any():
            decision_count = sum_by_variant(
                self._knowledge.periods.decision_count[self._fit.input.period_range]
            )
            # At a rate of 7/n, the probability of no conversion in n trials is about exp(−7), or 0.1%.
            reward[POINT] = 0
            reward[UPPER] = 7 / np.maximum(decision_count, 1) if is_binary else np.nan
        return np.minimum(reward, 1) if is_binary else reward

    def estimate_lift(self) -> Floats:
        """Return the relative difference from the control by [POINT / LOWER / UPPER, variant]."""
        identity, shift = np.eye(len(self.effect)), self.mixture.mean - self.effect
        offsets = self._compute_limit_offsets(
            identity - identity[0], self._extra_variance + self._extra_variance[0], shift - shift[0]
        )
        contrast = self.effect - self.effect[0] + offsets
        if not self._family.is_additive:
            # Without a conversion, the data does not bound a log rate from below. Only the prior would.
            contrast[LOWER, ~self._has_rewards] = -np.inf
            if not self._has_rewards[0]:
                contrast[LOWER:] = np.nan
            return np.asarray(np.expm1(np.minimum(contrast, MAX_LOG_RATE)))
        control, control_lower, control_upper = self.estimate_reward()[:, 0]
        if not (control_lower > 0 or control_upper < 0):
            # The interval of a ratio is unbounded when the interval of its denominator contains 0.
            lift = np.full((3, len(identity)), np.nan)
            lift[POINT] = (self._family.to_reward(self.mixture.mean) - control) / (abs(control) or np.nan)
            return lift
        # Interval arithmetic: divide both limits of the difference by both limits of the control's mean.
        difference = self._family.scale * contrast
        limits = difference[LOWER:]
        ratios = np.concatenate((limits / abs(control_lower), limits / abs(control_upper)))
        return np.array([difference[POINT] / abs(control), ratios.min(axis=0), ratios.max(axis=0)])

    def _compute_limit_offsets(
        self, contrasts: Floats, extra_variance: Floats, point_offset: Floats
    ) -> Floats:
        """Return the offsets from `effect` by [POINT / LOWER / UPPER, row of `contrasts`].

        The interval is widened on one side by the shrinkage, so that the prior does not reduce its coverage.
        """
        model_variance = np.maximum(((contrasts @ self._fit.covariance) * contrasts).sum(axis=1), 0)
        variance = model_variance + extra_variance
        half_width = compute_critical_value(variance) * np.sqrt(variance)
        widening = np.maximum(LIMIT_SIGNS * (contrasts @ self._fit.shrinkage), 0)
        offsets: Floats = LIMIT_SIGNS * (half_width + widening)
        offsets[POINT] = point_offset
        return offsets
