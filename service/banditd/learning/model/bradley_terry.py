"""Estimate the variants' strengths from rankings, with the model of Bradley and Terry (1952).

Variant a is preferred to variant b with probability logistic(strength_a − strength_b).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from banditd.learning.distributions import compute_logistic
from banditd.learning.factors import Factorial
from banditd.learning.model.factorial import FactorialFit, IndependentFit
from banditd.learning.model.posterior import Posterior
from banditd.learning.totals import Floats, Mask

PRIOR_SD = 1.0
"""The prior standard deviation of a strength. A lead of twice this is a win probability of 88%."""
MAX_NEWTON_ITERATIONS = 100


def add_pairwise_wins(wins: Floats, ranking: Sequence[int]) -> None:
    """Add every pair of `ranking` (variant indexes, best first) to `wins[winner, loser]`, in place.

    The pairs of one ranking are correlated, but the model treats them as independent. For m equal variants,
    a weight of 3/(m + 1) per pair makes the variance of a variant's wins equal to the model's.
    """
    for winner, loser in combinations(ranking, 2):
        wins[winner, loser] += 3 / (len(ranking) + 1)


@dataclass(frozen=True)
class Strengths:
    """The normal approximation to the posterior of the strengths, by variant."""

    mean: Floats
    sd: Floats
    """Quasi-standard errors: Var(strength_a − strength_b) ≈ sd_a² + sd_b²."""
    active: Mask
    precision: Floats
    """The inverse of the covariance matrix of `mean`."""

    def compute_win_probability(self, z: float = 0.0) -> Floats:
        """Return each variant's probability of being preferred to a random other active variant.

        `z` standard errors are added to each difference in strength, which gives confidence limits.
        """
        is_opponent = self.active & ~np.eye(len(self.mean), dtype=bool)
        difference = self.mean[:, None] - self.mean + z * np.hypot(self.sd[:, None], self.sd)
        excess = ((compute_logistic(difference) - 0.5) * is_opponent).sum(axis=1)
        probability: Floats = 0.5 + excess / is_opponent.sum(axis=1).clip(min=1)
        return probability

    def to_independent_fit(self) -> IndependentFit:
        return IndependentFit(self.mean, np.linalg.inv(self.precision), PRIOR_SD**-2)

    def build_posterior(self, segment_count: int, factorial: Factorial | None = None) -> Posterior:
        """Return the same posterior for every segment, because rankings have no context."""
        mean, sd, repetitions = self.mean, self.sd, (segment_count, 1)
        if factorial:
            shared = FactorialFit(factorial, self.to_independent_fit())
            mean, sd = shared.effect, np.sqrt(shared.variance)
        return Posterior(np.tile(mean, repetitions), np.tile(sd, repetitions), self.active)


def fit_strengths(wins: Floats, active: Mask) -> Strengths:
    """Find the posterior mode by Newton's method, and return the Laplace approximation at it."""
    comparison_count = wins + wins.T
    mean = np.zeros(len(wins))
    for _ in range(MAX_NEWTON_ITERATIONS):
        win_probability = compute_logistic(mean[:, None] - mean)
        information = comparison_count * win_probability * win_probability.T
        precision = np.diag(information.sum(axis=1) + PRIOR_SD**-2) - information
        gradient = (wins * win_probability.T - wins.T * win_probability).sum(axis=1) - mean / PRIOR_SD**2
        step = np.linalg.solve(precision, gradient)
        mean += step / max(1, np.abs(step).max())
        if np.abs(step).max() < 1e-6:
            break
    return Strengths(mean, np.sqrt(_compute_quasi_variances(precision)), active, precision)


def _compute_quasi_variances(precision: Floats) -> Floats:
    """Return the least-squares v for which Var(a − b) ≈ v_a + v_b (Firth's quasi-variances).

    Rankings identify only differences between strengths. The marginal variances would be too large,
    because they all include the prior variance of the common level.
    """
    variant_count = len(precision)
    min_variance: Floats = 0.5 / precision.diagonal()
    if variant_count <= 2:
        return min_variance
    covariance = np.linalg.inv(precision)
    contrast_variance = covariance.diagonal()[:, None] + covariance.diagonal() - 2 * covariance
    variance_sum = contrast_variance.sum() / (2 * (variant_count - 1))
    quasi_variance = (contrast_variance.sum(axis=1) - variance_sum) / (variant_count - 2)
    return np.asarray(np.maximum(quasi_variance, min_variance))
