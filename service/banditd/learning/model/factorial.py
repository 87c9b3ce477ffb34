"""Share evidence between the combinations of a factorial design, by replacing the prior of their effects.

The new prior is that of a random-effects analysis of variance:

    a combination's effect = the sum of its levels' effects + its own interaction

The standard deviations of the two kinds of term are unknown, so the posterior is averaged over a few pairs,
weighted by their marginal likelihood. Combinations that turn out to be unrelated then share little.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from banditd.learning.factors import Factorial
from banditd.learning.totals import Floats

type PriorComponents = tuple[tuple[float, float, float], ...]
"""(prior probability, SD of a level's effect, SD of an interaction). An SD is in units of the prior SD of an
unrelated variant, which is 0.5 for a log rate."""

SERVING_PRIOR: PriorComponents = ((0.3, 0.2, 0.08), (0.3, 0.35, 0.18), (0.3, 0.1, 0.45), (0.1, 1.0, 0.6))
INTERVAL_PRIOR: PriorComponents = ((0.5, 4.0, 0.06), (0.3, 4.0, 0.2), (0.15, 4.0, 0.5), (0.05, 4.0, 1.2))
LEVEL_VARIANCE_SHARE = 0.8
"""The part of a combination's prior variance that its levels have in `build_prior_root`."""


@dataclass(frozen=True)
class IndependentFit:
    """A normal posterior of the effects under the prior N(0, 1/`prior_precision`) for each variant."""

    effect: Floats
    covariance: Floats
    prior_precision: float


class FactorialFit:
    """The posterior of the effects under the factorial prior. The constructor computes it."""

    def __init__(
        self,
        factorial: Factorial,
        fit: IndependentFit,
        prior: PriorComponents = SERVING_PRIOR,
        inert_factor: int | None = None,
    ) -> None:
        """With `inert_factor`, the factor with that index has no effect, nor any interaction."""
        self._fit = fit
        identity, precision = np.eye(len(fit.effect)), np.linalg.inv(fit.covariance)
        # The log likelihood of the effects β is gᵀβ − βᵀHβ/2, where g is `linear_term` and H is `hessian`.
        # The data identifies only differences, so both are projected to remove any common level.
        centering = identity - 1 / len(identity)
        self._hessian = centering @ (precision - fit.prior_precision * identity) @ centering
        linear_term = centering @ precision @ (fit.effect - fit.effect.mean())

        prior_probabilities, level_sds, interaction_sds = np.array(prior).T[..., None, None]
        shared_counts, factor_count = factorial.shared_level_counts, len(factorial.indicators)
        if inert_factor is not None:
            indicator = factorial.indicators[inert_factor]
            shared_counts, factor_count = shared_counts - indicator.T @ indicator, factor_count - 1
        # Combinations that differ only in an inert factor have the same interaction.
        is_combination = factorial.is_combination
        shares_interaction = (shared_counts == factor_count) & is_combination & is_combination[:, None]
        prior_covariances = (
            level_sds**2 * shared_counts + interaction_sds**2 * shares_interaction + np.diag(~is_combination)
        ) / fit.prior_precision
        # By [component, variant, variant]. (Σ⁻¹ + H)⁻¹ = (I + ΣH)⁻¹Σ, which needs no inverse of Σ.
        scaled_precisions = identity + prior_covariances @ self._hessian
        self._covariances: Floats = np.linalg.solve(scaled_precisions, prior_covariances)
        self._means: Floats = self._covariances @ linear_term
        log_likelihoods = (self._means @ linear_term - np.linalg.slogdet(scaled_precisions).logabsdet) / 2
        probabilities = prior_probabilities.ravel() * np.exp(log_likelihoods - log_likelihoods.max())
        self._probabilities: Floats = probabilities / probabilities.sum()
        self.log_evidence = float(log_likelihoods.max() + np.log(probabilities.sum()))
        """The log marginal likelihood, up to a constant that is the same for every prior."""

    @cached_property
    def effect(self) -> Floats:
        """By variant, the posterior mean of its effect, with the same average as in the independent fit."""
        mean: Floats = self._probabilities @ self._means
        return np.asarray(mean + (self._fit.effect - mean) @ self._information_share)

    @cached_property
    def covariance(self) -> Floats:
        """The covariance matrix of the mixture. Only its contrasts are meaningful."""
        deviations = self._means - self._probabilities @ self._means
        within = np.einsum("c,ckl->kl", self._probabilities, self._covariances)
        return np.asarray(within + (deviations.T * self._probabilities) @ deviations)

    @cached_property
    def variance(self) -> Floats:
        """By variant, the quasi-variance of its effect, for treating the effects as independent.

        For independent effects with the information shares w, Var(β_k − wᵀβ) = (1 − w_k)·Var(β_k). Unlike a
        contrast with one reference variant, this treats all combinations alike while there is no data.
        """
        share = self._information_share
        return np.maximum(_compute_deviation_variances(self.covariance, share) / (1 - share + 1e-12), 1e-24)

    @cached_property
    def _information_share(self) -> Floats:
        information = np.maximum(self._hessian.diagonal(), 0) + 1e-9
        return np.asarray(information / information.sum())

    def compute_exploration_bonus(self, pending_information: Floats, initial_information: float) -> Floats:
        """Return, by variant, the SD of its effect that will remain once the pending rewards have arrived.

        It is the SD of the difference from the information-weighted mean, plus the error of that mean.
        """
        identity = np.eye(len(pending_information))
        total_pending = pending_information.sum() + 1e-12
        pending = (
            np.diag(pending_information) - np.outer(pending_information, pending_information) / total_pending
        )
        covariance = np.linalg.solve(identity + self.covariance @ pending, self.covariance)
        information = np.maximum(self._hessian.diagonal(), 0) + pending_information + 1e-9
        variance = _compute_deviation_variances(covariance, information / information.sum())
        return np.asarray(np.sqrt(variance + 1 / (initial_information + information.sum())))


def _compute_deviation_variances(covariance: Floats, weights: Floats) -> Floats:
    """Return the variance of each effect's difference from the weighted mean of all."""
    contrasts = np.eye(len(weights)) - weights
    return np.asarray(np.maximum(((contrasts @ covariance) * contrasts).sum(axis=1), 0))


def build_prior_root(factorial: Factorial | None) -> Floats | None:
    """Return L, for which L·Lᵀ is the prior correlation of the effects in reports. None if they have none."""
    if factorial is None:
        return None
    correlation = LEVEL_VARIANCE_SHARE * factorial.shared_level_counts / len(factorial.indicators)
    np.fill_diagonal(correlation, 1)
    return np.asarray(np.linalg.cholesky(correlation))
