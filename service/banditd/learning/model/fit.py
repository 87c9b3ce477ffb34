"""Fit the generalized linear model of the rewards, which docs/method.md derives:

    link(mean reward) = span baseline + segment baseline + variant effect + variant × attribute interactions

Variants are compared only within a span of time and a segment. Drift and differences in the traffic mix
therefore do not confound the variant effects.
"""

from functools import cached_property

import numpy as np

from banditd.learning.evidence.periods import sum_by_period, sum_by_variant
from banditd.learning.factors import Factorial
from banditd.learning.model import drift
from banditd.learning.model.factorial import FactorialFit, IndependentFit
from banditd.learning.model.family import TINY
from banditd.learning.model.interactions import Interactions
from banditd.learning.model.model_input import ModelInput
from banditd.learning.model.posterior import Posterior, compute_independent_variances
from banditd.learning.totals import Floats, Integers, Mask

EXTRAPOLATION_RELATIVE_SD = 0.5
"""The standard deviation of `ModelInput.extrapolated_effect`, as a fraction of its value."""
INITIAL_INFORMATION_MULTIPLE = 3
"""The information that the exploration bonus credits to every variant, in units of the prior precision."""
MIN_CHANGE_PROBABILITY = 0.02
"""The probability of a change point below which the second model is not fitted."""
MAX_NEWTON_ITERATIONS = 50


class ModelFit:
    """The Laplace approximation to the posterior of the effects. The constructor runs the fit."""

    effect: Floats
    """By variant, the posterior mode of its main effect."""
    covariance: Floats
    """The posterior covariance matrix of `effect`."""
    information: Floats
    """By variant, the Fisher information. For conversions it is about their expected number."""

    def __init__(self, model_input: ModelInput) -> None:
        self.input = model_input
        self.family = family = model_input.family
        exposure, response = model_input.exposure, model_input.response
        _, variant_count, segment_count = exposure.shape
        self.effect = np.zeros(variant_count)
        self.interactions: Interactions | None = None
        if segment_count == 1:
            self._fit_main_effects(exposure[..., 0], response[..., 0])
            return
        self.interactions = Interactions(model_input.segment_shape, variant_count, family)
        self._fit_main_effects(exposure.sum(axis=2), response.sum(axis=2))
        # Backfitting: fit the segment terms and the time terms in turn, each with the other as an offset.
        for sweep_count in (2, 1):
            net_exposure, net_response = family.apply_offset(exposure, response, self.baseline[:, None, None])
            self.interactions.update_effects(
                net_exposure.sum(axis=0).T, net_response.sum(axis=0).T, self.effect, sweep_count
            )
            segment_offset = self.interactions.baseline + self.interactions.effect
            net_exposure, net_response = family.apply_offset(exposure, response, segment_offset.T)
            self._fit_main_effects(net_exposure.sum(axis=2), net_response.sum(axis=2))

    def _fit_main_effects(self, exposure: Floats, response: Floats) -> None:
        """Find the spans and fit the variant effects within them. Arguments are by [period, variant]."""
        is_forced_start, is_additive = self.input.is_forced_start, self.family.is_additive
        self._period_data = (exposure, response)
        if is_additive:
            # A single score of a poor variant can be extreme enough to be detected as drift. Remove a
            # preliminary estimate of the variant effects before searching for spans.
            self._fit_within_spans(is_forced_start.nonzero()[0])
            exposure, response = self.family.apply_offset(exposure, response, self.effect)
        starts = drift.find_span_starts(
            exposure.sum(axis=1), response.sum(axis=1), is_forced_start, is_additive
        )
        if not is_additive or len(starts) > len(self._span_starts):
            self._fit_within_spans(starts)

    def _fit_within_spans(self, span_starts: Integers) -> None:
        """Maximize the posterior by Newton's method, conditioning on each span's total response."""
        family, prior_precision = self.family, self.family.prior_precision
        self._span_starts: Integers = span_starts
        exposure, response = (np.add.reduceat(array, span_starts) for array in self._period_data)
        self._span_data = (exposure, response)
        for _ in range(MAX_NEWTON_ITERATIONS):
            residual, information = family.compute_residuals(exposure, response, self.effect)
            information_share = information / (information.sum(axis=1, keepdims=True) + TINY)
            self.information = information.sum(axis=0)
            # The ridge of 1e-10 keeps the matrix invertible when the prior is lost in rounding error.
            diagonal = self.information * (1 + 1e-10) + prior_precision
            self.covariance = np.linalg.inv(np.diag(diagonal) - information_share.T @ information)
            gradient = residual.sum(axis=0) - prior_precision * self.effect
            step = self.covariance @ gradient
            self.effect = self.effect + family.clip_step(step)
            # One step solves the Gaussian model exactly. Otherwise stop on the squared Newton decrement:
            # convergence is quadratic, so the remaining error is far below one standard deviation.
            if family.is_additive or step @ gradient < 0.05:
                return

    @property
    def baseline(self) -> Floats:
        """By period, the baseline of the span that contains it."""
        period_indexes = np.arange(len(self.input.is_forced_start))
        span_of_period = self._span_starts.searchsorted(period_indexes, "right") - 1
        return self.family.estimate_intercept(*self._compute_span_totals())[span_of_period]

    @cached_property
    def predicted_mean(self) -> Floats:
        """The predicted response per unit of exposure, by [period, variant, segment].

        The pending exposure of a period is predicted with the average over all periods, because the
        period's own baseline would depend on the delay model alone.
        """
        effect = self.effect[:, None]
        if self.interactions is not None:
            effect = effect + (self.interactions.baseline + self.interactions.effect).T
        fitted = self.family.apply_inverse_link(self.baseline[:, None, None] + effect)
        observed = sum_by_period(self.input.exposure) + TINY
        pending = sum_by_period(self.input.pending_exposure)
        average = np.einsum("t,tks->ks", observed / observed.sum(), fitted)
        predicted: Floats = fitted + (pending / (observed + pending))[:, None, None] * (average - fitted)
        return predicted

    def compute_baseline_uncertainty(self) -> tuple[Floats, float]:
        """Return each variant's weight in the average baseline, and its variance given the effects."""
        information = self.information + TINY
        pending = self.input.pending_exposure.sum()
        pending_fraction = pending / (pending + self.input.exposure.sum() + TINY)
        variance = 1 / max(information.sum(), 0.5) + (drift.DELAY_RELATIVE_ERROR * pending_fraction) ** 2
        return information / information.sum(), float(variance)

    def find_change_point(self, window: float, sign: int) -> tuple[int, float]:
        """Return the first period after the most probable change point, and the probability of a change."""
        model_input, starts = self.input, self._span_starts
        drop_odds = np.zeros(len(model_input.is_forced_start))
        is_detected = ~model_input.is_forced_start[starts]
        if is_detected.any():
            exposure, response = self._compute_span_totals()
            drop_odds[starts] = drift.compute_drop_prior_odds(
                exposure,
                response,
                model_input.age[starts],
                is_detected,
                self.family.is_additive,
                window,
                sign,
            )
        exposure, response = self._period_data
        residual, information = self.family.compute_residuals(exposure, response, self.effect)
        pending_fraction = None
        if model_input.pending_exposure.any():
            pending = model_input.pending_exposure.sum(axis=2)
            pending_fraction = pending / (pending + exposure + TINY)
        return drift.find_change_point(residual, information, pending_fraction, drop_odds)

    @cached_property
    def variance(self) -> Floats:
        """By variant, the quasi-variance of its effect, for treating the effects as independent."""
        return compute_independent_variances(self.covariance, int(self.information.argmax()))

    @property
    def shrinkage(self) -> Floats:
        """By variant, the maximum-likelihood effect minus `effect`, to first order."""
        shrinkage: Floats = self.covariance @ self.effect * self.family.prior_precision
        return shrinkage

    @property
    def delay_variance(self) -> Floats:
        """By variant, the variance due to the delay model. Extrapolation common to all variants cancels."""
        extrapolated = self.input.extrapolated_effect
        extrapolation_sd = EXTRAPOLATION_RELATIVE_SD * (extrapolated - float(extrapolated.min()))
        return self.input.hazard_variance + extrapolation_sd**2

    def build_posterior(self, active: Mask, sign: int = 1, factorial: Factorial | None = None) -> Posterior:
        """Return the posterior of `sign` times the effects by [segment, variant], with exploration bonus."""
        prior_precision = self.family.prior_precision
        exposure, response = self.family.apply_offset(*self._span_data, self.effect)
        information_per_exposure = np.ones(len(active))
        if not self.family.is_additive:
            information_per_exposure = np.exp(self.effect) * response.sum() / (exposure.sum() + TINY)
        # Count the information that pending decisions will provide, so that it is not explored for twice.
        pending = sum_by_variant(self.input.pending_exposure)
        pending_information = pending * information_per_exposure
        initial_information = INITIAL_INFORMATION_MULTIPLE * prior_precision
        bonus_variance = 1 / (self.information + pending_information + initial_information)
        # The prior centers a new variant on the average effect, which can be too far below the leader for
        # the regular bonus to reach. Add half of that gap, and let it decay with the information that the
        # variant's traffic would have provided at the leader's rate.
        total_exposure = self._span_data[0].sum(axis=0) + pending
        information_at_best_rate = total_exposure * sign * (sign * information_per_exposure[active]).max()
        gap_to_leader = np.maximum((sign * self.effect[active]).max() - sign * self.effect, 0)
        cold_start_bonus = gap_to_leader / 2 * np.exp(-information_at_best_rate / prior_precision)

        effect, variance = self.effect, self.variance
        if factorial:
            # A combination is known from the others, so one that has had no traffic needs no bonus for that.
            shared = FactorialFit(factorial, IndependentFit(effect, self.covariance, prior_precision))
            effect, variance = shared.effect, shared.variance
            shared_bonus = shared.compute_exploration_bonus(pending_information, initial_information)
            bonus_variance = np.minimum(bonus_variance, shared_bonus**2)
            cold_start_bonus *= ~factorial.is_combination

        mean, interaction_variance = effect[None], np.zeros((1, 1))
        if self.interactions is not None:
            mean = mean + self.interactions.effect
            interaction_variance = self.interactions.compute_segment_variance()
        return Posterior(
            mean=sign * mean,
            sd=np.sqrt(variance + self.delay_variance + interaction_variance),
            active=active,
            exploration_bonus=np.sqrt(bonus_variance + interaction_variance) + cold_start_bonus,
            prior_sd=prior_precision**-0.5,
        )

    def _compute_span_totals(self) -> tuple[Floats, Floats]:
        """Return the exposure and the response by span, adjusted for the variant effects.

        Half a pseudo-observation at the overall mean is added, which shrinks spans that have little data.
        """
        exposure, response = (
            array.sum(axis=1) for array in self.family.apply_offset(*self._span_data, self.effect)
        )
        overall_mean = response.sum() / (exposure.sum() + TINY)
        prior_exposure = 0.5 if self.family.is_additive or overall_mean < TINY else 0.5 / overall_mean
        return exposure + prior_exposure, response + prior_exposure * overall_mean


def fit_models(model_input: ModelInput, window: float, sign: int) -> list[tuple[float, ModelFit]]:
    """Return (posterior probability, fit) for each plausible model, the most probable first.

    One model assumes constant effects. The other is fitted only to the periods after a change point.
    `sign` is −1 if a lower effect is better, and otherwise 1.
    """
    constant_fit = ModelFit(model_input)
    change_period, change_probability = constant_fit.find_change_point(window, sign)
    # Rescale the probability to be 0 at the threshold, so that the weights are continuous in the evidence.
    change_probability = (change_probability - MIN_CHANGE_PROBABILITY) / (1 - MIN_CHANGE_PROBABILITY)
    if change_probability <= 0:
        return [(1.0, constant_fit)]
    recent_fit = ModelFit(model_input.select_periods(change_period, None))
    fits = [(1 - change_probability, constant_fit), (change_probability, recent_fit)]
    return fits if change_probability <= 0.5 else fits[::-1]
