"""Detect two kinds of change over time.

Drift is a change in the baseline reward that affects all variants alike. It is handled by dividing time
into spans: runs of consecutive periods that share one baseline. A change point is a time at which the
variants' effects relative to each other changed.
"""

import numpy as np

from banditd.learning.distributions import compute_logistic
from banditd.learning.totals import Floats, Integers, Mask

SPLIT_THRESHOLD = 10.0
"""The squared z-score above which a change in the baseline starts a new span."""
SPLIT_THRESHOLD_UNDER_DRIFT = 3.0
"""The threshold that applies after two such changes have shown that the baseline drifts."""
EFFECT_CHANGE_SD = 0.3
"""The prior standard deviation of the change in a variant's effect at a change point."""
DELAY_RELATIVE_ERROR = 0.3
"""The assumed relative standard error of the estimated fraction of rewards that is still pending."""
MIN_DROP_AGE_SECONDS = 30.0
"""A drop in the baseline that is more recent than this is ignored, because its rewards may be in transit."""
OVERDUE_AGE_SECONDS = 86_400.0
"""A drop that is older than this, or than the reward window, counts fully even if no reward has arrived."""
CHANGE_PRIOR_ODDS = 0.01
"""The prior odds that there is a change point, summed over all periods."""
DROP_PRIOR_ODDS = 0.5
"""The additional prior odds of a change point where an otherwise constant baseline dropped."""
DROP_MIDPOINT_Z_SQUARED = 18.0
"""The squared z-score at which a drop gets half of `DROP_PRIOR_ODDS`. Noise rarely reaches it."""


def find_span_starts(
    exposure: Floats, response: Floats, is_forced_start: Mask, is_additive: bool
) -> Integers:
    """Return the index of the first period of each span, by binary segmentation. Arrays are by period.

    Each iteration splits every span at the maximum of its CUSUM statistic, if that exceeds the threshold.
    """
    is_start = is_forced_start.copy()
    span_count_under_drift = np.count_nonzero(is_forced_start) + 2
    prior_exposure, prior_response = exposure.cumsum() - exposure, response.cumsum() - response
    while True:
        starts, span = is_start.nonzero()[0], is_start.cumsum() - 1
        # For a split before each period, compare the response to its left with a constant baseline's.
        span_start = starts[span]
        span_exposure = np.add.reduceat(exposure, starts)[span]
        span_response = np.add.reduceat(response, starts)[span]
        left_fraction = (prior_exposure - prior_exposure[span_start]) / (span_exposure + 1e-12)
        span_variance = span_exposure if is_additive else span_response
        variance = np.abs(span_variance * left_fraction * (1 - left_fraction)) + 1
        cusum = prior_response - prior_response[span_start] - span_response * left_fraction
        z_squared = cusum**2 / variance
        threshold = SPLIT_THRESHOLD_UNDER_DRIFT if len(starts) >= span_count_under_drift else SPLIT_THRESHOLD
        if not z_squared.max() > threshold:
            return starts
        is_start |= (z_squared > threshold) & (z_squared == np.maximum.reduceat(z_squared, starts)[span])


def compute_drop_prior_odds(
    exposure: Floats,
    response: Floats,
    age: Floats,
    is_detected: Mask,
    is_additive: bool,
    window: float,
    sign: int,
) -> Floats:
    """Return the additional prior odds of a change point at the start of each span. Arrays are by span.

    `is_detected` marks the spans that binary segmentation started, as opposed to the forced ones.
    With a `sign` of −1, a lower response is better, and a rise counts as a drop.

    When one variant has nearly all the traffic, a decline of that variant is indistinguishable from a drop
    in the baseline. A significant drop therefore raises the odds of a change point. It raises them less if
    the baseline has moved often, which suggests drift, or if the missing rewards may only be delayed.
    """
    # Compare each span with the previous one.
    pair_exposure, pair_response = exposure + np.roll(exposure, 1), response + np.roll(response, 1)
    fraction = exposure / pair_exposure
    shortfall = np.maximum(sign * (pair_response * fraction - response), 0)
    pair_variance = pair_exposure if is_additive else pair_response
    z_squared = shortfall**2 / (pair_variance * fraction * (1 - fraction) + 1)
    reward_count = exposure if is_additive else response
    is_overdue = age > min(window, OVERDUE_AGE_SECONDS)
    credibility = np.where(is_overdue, 1, reward_count / (reward_count + 10)) * (age > MIN_DROP_AGE_SECONDS)
    significance = compute_logistic((z_squared - DROP_MIDPOINT_Z_SQUARED) / 2)
    odds: Floats = DROP_PRIOR_ODDS * is_detected * credibility * significance
    return odds / max(int(np.count_nonzero(is_detected)), 1) ** 2


def find_change_point(
    residual: Floats, information: Floats, pending_fraction: Floats | None, drop_odds: Floats
) -> tuple[int, float]:
    """Return the first period after the most probable change point, and the probability that there is one.

    `residual` and `information` (Fisher information) are by [period, variant], from a fit without a change
    point. `pending_fraction`, of the same shape, is the fraction of rewards that has not arrived yet.
    `drop_odds` is the result of `compute_drop_prior_odds`, by period.
    """
    if len(residual) < 2:
        return 0, 0.0
    # Remove the information that is spent on estimating each period's baseline.
    information = information * (1 - information / (information.sum(axis=1, keepdims=True) + 1e-12))
    cumulative_score, cumulative_information = residual.cumsum(axis=0), information.cumsum(axis=0)
    # By [candidate change point, variant]: the score statistic for a change in effect, and its variance.
    left_fraction = cumulative_information[:-1] / (cumulative_information[-1] + 1e-12)
    score_statistic = cumulative_score[:-1] - left_fraction * cumulative_score[-1]
    change_information = cumulative_information[:-1] * (1 - left_fraction)
    null_variance = change_information + 1
    if pending_fraction is not None:
        # While rewards are pending, an error in the delay distribution also resembles a change in effect.
        delay_error = (DELAY_RELATIVE_ERROR * information * pending_fraction).cumsum(axis=0)
        null_variance += (delay_error[:-1] - left_fraction * delay_error[-1]) ** 2
    alternative_variance = null_variance + (EFFECT_CHANGE_SD * change_information) ** 2
    # The log ratio of two zero-mean normal densities of the score statistic, summed over the variants.
    log_bayes_factor = (
        score_statistic**2 * (1 / null_variance - 1 / alternative_variance)
        - np.log(alternative_variance / null_variance)
    ).sum(axis=1) / 2
    # The residuals of K variants sum to zero, so they have only K − 1 degrees of freedom.
    log_bayes_factor *= 1 - 1 / max(int(np.count_nonzero(cumulative_information[-1])), 1)
    log_odds = log_bayes_factor + np.log(CHANGE_PRIOR_ODDS / len(log_bayes_factor) + drop_odds[1:])
    total_odds = float(np.exp(np.minimum(log_odds, 30)).sum())
    return int(log_odds.argmax()) + 1, total_odds / (1 + total_odds)
