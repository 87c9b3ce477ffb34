"""The main effect of each factor: how its levels differ, averaged over all levels of the other factors."""

import math

import numpy as np

from banditd.learning.analysis.estimates import LIMIT_SIGNS, LOWER, MAX_LOG_RATE, POINT, UPPER, to_number
from banditd.learning.analysis.notes import mark_provisional_lifts
from banditd.learning.analysis.report import FactorReport, LevelReport
from banditd.learning.analysis.sequential import compute_critical_value
from banditd.learning.factors import Factorial
from banditd.learning.knowledge import Knowledge
from banditd.learning.model.factorial import INTERVAL_PRIOR, FactorialFit, IndependentFit
from banditd.learning.model.posterior import Posterior, compute_independent_variances
from banditd.learning.totals import Floats

MIN_RELEVANCE_PROBABILITY = 0.95
"""By Ville's inequality, a factor without effect ever reaches these odds with a probability of 1/19."""
MIN_FEEDBACK_FOR_EFFECT = 30
"""The conversions, scores or ranked pairs below which the normal approximation cannot show an effect."""


def build_factor_reports(
    knowledge: Knowledge, factorial: Factorial, weights: Floats, estimates: Floats
) -> dict[str, FactorReport]:
    """Return each factor's report. `weights` and the point `estimates` of the reward are by variant."""
    effects = _MainEffects(knowledge, factorial, estimates)
    return {
        name: effects.build_report(index, level_names, weights)
        for index, (name, level_names) in enumerate(factorial.level_names.items())
    }


class _MainEffects:
    """Point estimates use the prior of the weights. That of the intervals hardly shrinks a level."""

    def __init__(self, knowledge: Knowledge, factorial: Factorial, estimates: Floats) -> None:
        self._knowledge, self._estimates = knowledge, estimates
        self._is_provisional = bool(mark_provisional_lifts(knowledge)[1:].all())
        self._delay_variance = np.zeros(len(estimates))
        if knowledge.uses_rankings:
            fit = knowledge.strengths.to_independent_fit()
        else:
            model, traffic = knowledge.fit, knowledge.decisions_by_segment + 1e-9
            effect = model.effect
            if model.interactions is not None:
                effect = effect + traffic @ model.interactions.effect / traffic.sum()
            fit = IndependentFit(effect, model.covariance, model.family.prior_precision)
            self._delay_variance = model.delay_variance
        self._factorial, self._fit = factorial, fit
        self._point_fit = FactorialFit(factorial, fit)
        self._interval_fit = FactorialFit(factorial, fit, INTERVAL_PRIOR)

    def build_report(self, factor_index: int, level_names: tuple[str, ...], weights: Floats) -> FactorReport:
        knowledge, indicator = self._knowledge, self._factorial.indicators[factor_index]
        averaging = indicator / np.maximum(indicator.sum(axis=1, keepdims=True), 1)
        has_data = (indicator @ knowledge.trials > 0) & (knowledge.feedback_count > 0)
        is_candidate = has_data & (indicator @ knowledge.active > 0)

        effect, differencing = averaging @ self._point_fit.effect, averaging - averaging[0]
        covariance = self._interval_fit.covariance + np.diag(self._delay_variance)
        variance = np.maximum(((differencing @ covariance) * differencing).sum(axis=1), 0)
        half_width = compute_critical_value(variance) * np.sqrt(variance)
        contrasts = differencing @ self._interval_fit.effect + LIMIT_SIGNS * half_width
        contrasts[POINT] = effect - effect[0]
        lifts = np.where(has_data & has_data[0], self._convert_to_lifts(contrasts, indicator[0]), np.nan)
        lifts[LOWER], lifts[UPPER] = lifts.min(axis=0), lifts.max(axis=0)

        merit = knowledge.effect_sign * effect
        is_ranked = is_candidate.sum() > 1 and np.ptp(merit[is_candidate]) > 1e-12
        probability_best = np.full(len(merit), np.nan)
        if is_ranked:
            point_covariance = averaging @ self._point_fit.covariance @ averaging.T
            sd = np.sqrt(compute_independent_variances(point_covariance, int(merit.argmax())))
            probability_best = Posterior(merit, sd, is_candidate).compute_probability_best().clip(max=1)
        counts, level_weights = indicator @ knowledge.totals.count, indicator @ weights
        probability = self._compute_relevance_probability(factor_index)
        return FactorReport(
            leader=level_names[np.where(is_candidate, merit, -np.inf).argmax()] if is_ranked else None,
            matters=probability >= MIN_RELEVANCE_PROBABILITY
            and knowledge.feedback_count >= MIN_FEEDBACK_FOR_EFFECT,
            probability=probability,
            lift_provisional=self._is_provisional and bool(is_ranked),
            levels={
                name: LevelReport(
                    count=round(counts[index]),
                    weight=min(level_weights[index], 1),
                    lift=to_number(lifts[POINT, index]) if index else None,
                    lift_interval=(lifts[LOWER, index], lifts[UPPER, index])
                    if index and np.isfinite(lifts[:, index]).all()
                    else None,
                    probability_best=to_number(probability_best[index]),
                )
                for index, name in enumerate(level_names)
            },
        )

    def _compute_relevance_probability(self, factor_index: int) -> float:
        """Return the posterior probability that the factor has any effect, from even prior odds."""
        inert_fit = FactorialFit(self._factorial, self._fit, inert_factor=factor_index)
        return 0.5 + math.tanh((self._point_fit.log_evidence - inert_fit.log_evidence) / 2) / 2

    def _convert_to_lifts(self, contrasts: Floats, has_first_level: Floats) -> Floats:
        """Convert differences from the first level's effect to relative differences in the reward."""
        if self._knowledge.uses_rankings:  # The probability of being preferred to the first level, over 1/2.
            return np.asarray(np.tanh(contrasts / 2))
        family = self._knowledge.fit.family
        if not family.is_additive:
            return np.asarray(np.expm1(np.minimum(contrasts, MAX_LOG_RATE)))
        scores = self._estimates[(has_first_level > 0) & np.isfinite(self._estimates)]
        baseline = abs(float(scores.sum())) / max(len(scores), 1)
        return np.asarray(family.scale * contrasts / (baseline or np.nan))
