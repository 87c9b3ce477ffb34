"""The prior from which lifts are reported: a scale mixture of normal distributions.

Most changes have a small effect, so a lift that looks large in little data is mostly noise (the winner's
curse). The weights of the policies use the wider prior of the model instead, which explores better.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import AfterValidator

from banditd.learning.model.posterior import compute_independent_variances
from banditd.learning.totals import Floats

LIFT_SCALES = np.array([0.01, 0.03, 0.1, 0.3, 1.0])
"""By component, the standard deviation τ of the difference between two variants' effects."""
DEFAULT_LIFT_PRIOR = (0.2, 0.6, 0.16, 0.035, 0.005)
DEFAULT_PRIOR_EXPERIMENT_COUNT = 3
"""The number of experiments that the default weights count as when weights are learned."""
EM_ITERATIONS = 200
GARROTE_THRESHOLD = 3.0
"""The c for which an effect z standard errors from the mean is shifted by at most c²/z of them, as in
Breiman's non-negative garrote. One outstanding variant among many equal ones then stays visible."""
MIN_COMPONENT_PROBABILITY = 1e-4
"""A component with a lower posterior probability is dropped, to save its integration."""


def check_lift_prior(weights: Sequence[float]) -> tuple[float, ...]:
    """Return `weights` as a tuple. Raise ValueError unless it has one probability per scale."""
    if len(weights) != len(LIFT_SCALES) or not (min(weights) >= 0 and abs(sum(weights) - 1) <= 0.01):
        raise ValueError(
            f"lift_prior must be {len(LIFT_SCALES)} probabilities that add up to 1, not {list(weights)}"
        )
    return tuple(weights)


LiftPrior = Annotated[tuple[float, ...], AfterValidator(check_lift_prior)]
"""The prior probability of each of `LIFT_SCALES`."""


@dataclass(frozen=True)
class MixturePosterior:
    """The posterior of the effects. `means` and `sds` are by [component, variant]."""

    probabilities: Floats
    means: Floats
    sds: Floats
    """Quasi-standard errors, for treating the effects as independent."""
    likelihood: Floats
    """The marginal likelihood of each of `LIFT_SCALES`, divided by the highest."""

    @property
    def mean(self) -> Floats:
        return self.average(self.means)

    def average(self, values: Floats) -> Floats:
        """Return the posterior mean of `values`, which is by [component, variant]."""
        mean: Floats = self.probabilities @ values
        return mean


def apply_lift_prior(
    lift_prior: Sequence[float],
    effect: Floats,
    covariance: Floats,
    prior_precision: float,
    information: Floats,
    extra_variance: Floats,
    unit: float = 1.0,
    prior_root: Floats | None = None,
) -> MixturePosterior:
    """Replace the prior N(0, 1/`prior_precision`) of the posterior N(`effect`, `covariance`) by the mixture.

    `extra_variance`, by variant, is added to the likelihood. `unit` multiplies `LIFT_SCALES`. The data
    identifies only differences, so the mean of `effect`, weighted by `information`, is preserved.
    With `prior_root` L, the effects have the prior correlation L·Lᵀ instead of being independent.
    """
    # The log likelihood of the effects β is gᵀβ − βᵀHβ/2, where g is `linear_term` and H is `hessian`.
    identity, precision = np.eye(len(effect)), np.linalg.inv(covariance)
    hessian = precision - prior_precision * identity
    centered_effect = effect - effect.mean()
    attenuation = np.linalg.inv(identity + hessian * extra_variance)
    hessian, linear_term = attenuation @ hessian, attenuation @ precision @ centered_effect
    if prior_root is None:
        eigenvalues, eigenvectors = np.linalg.eigh(hessian)
    else:
        eigenvalues, eigenvectors = np.linalg.eigh(prior_root.T @ hessian @ prior_root)
        eigenvectors = prior_root @ eigenvectors
    rotated_term = linear_term @ eigenvectors

    # By [component, eigenvector]. Each effect has half the prior variance of a difference.
    component_precision = 2 / (unit * LIFT_SCALES[:, None]) ** 2
    variance = 1 / (np.maximum(eigenvalues, 0) + component_precision)
    log_likelihood = (rotated_term**2 * variance + np.log(variance * component_precision)).sum(axis=1) / 2
    log_likelihood -= log_likelihood.max()
    probabilities = np.maximum(lift_prior, 1e-12) * np.exp(log_likelihood)
    is_kept = probabilities > MIN_COMPONENT_PROBABILITY * probabilities.sum()
    probabilities, variance = probabilities[is_kept], variance[is_kept]

    share = (information + 1e-12) / (information + 1e-12).sum()
    shift = (rotated_term * variance) @ eigenvectors.T - centered_effect
    shift -= shift @ share[:, None]
    # 1/H is the variance of an effect's difference from the others, and this is of that from the mean.
    deviation_variance = (1 - share) ** 2 / np.maximum(hessian.diagonal(), 1e-12)
    max_shift = GARROTE_THRESHOLD**2 * deviation_variance / (np.abs(effect - effect @ share) + 1e-12)
    reference = int(share.argmax())
    variances = [
        compute_independent_variances((eigenvectors * row) @ eigenvectors.T, reference) for row in variance
    ]
    return MixturePosterior(
        probabilities=probabilities / probabilities.sum(),
        means=effect + shift.clip(-max_shift, max_shift),
        sds=np.sqrt(variances),
        likelihood=np.exp(log_likelihood),
    )


def learn_lift_prior(likelihoods: Sequence[Sequence[float]]) -> tuple[float, ...]:
    """Return the weights that fit past experiments, given the `lift_likelihood` of each one's report.

    This is the expectation–maximization algorithm, with a Dirichlet prior around the default weights.
    """
    likelihood = np.reshape(likelihoods, (-1, len(LIFT_SCALES)))
    weights = np.array(DEFAULT_LIFT_PRIOR)
    prior_counts = DEFAULT_PRIOR_EXPERIMENT_COUNT * weights
    for _ in range(EM_ITERATIONS):
        counts = weights * (likelihood.T @ (1 / (likelihood @ weights))) + prior_counts
        weights = counts / counts.sum()
    return tuple(weights.round(5).tolist())
