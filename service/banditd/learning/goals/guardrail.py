"""An anytime-valid test of whether a variant harms a goal by more than its guardrail tolerates.

It compares each variant with the control in the periods whose window has closed. In an open period, events
that merely arrive sooner would look like harm. docs/method.md states the test.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from banditd.learning.analysis.sequential import MIXTURE_RHO, compute_boundary
from banditd.learning.design import Design, GoalDesign, Lifespan
from banditd.learning.evidence.periods import PeriodStatistics, sum_by_period
from banditd.learning.goals.clients import ClientCounts
from banditd.learning.totals import Floats

GuardrailStatus = Literal["ok", "undecided", "breached"]

FALSE_SUSPENSION_RATE = 0.05
"""The probability that any variant is ever suspended, if none exceeds any guardrail's tolerance."""
HARM_RATIOS = np.array([1.1, 1.25, 1.5, 2.0, 4.0, 8.0])
"""The alternatives λ over which the e-value is averaged, as multiples of the tolerated ratio."""
MIN_BLOCK_DECISIONS = 16
"""Short periods are pooled up to this many decisions per variant and segment. One alone compares nothing."""
MAX_BLOCK_SEGMENTS = 16
MIN_CLOSED_SHARE = 0.5
MIN_CLOSED_EVENTS = 30
"""A variant can be `ok` once the closed periods have that share of its decisions, or this many events."""


class Assessment(NamedTuple):
    """One variant's result for one guardrail."""

    status: GuardrailStatus
    closes_at: float | None = None
    """If it is undecided because too few windows have closed, the Unix time at which enough will have."""
    depends_on_one_client: bool = False
    """Whether it would be breached if one client's events were trusted."""


@dataclass(frozen=True)
class GuardrailResult:
    goal: GoalDesign
    variants: list[Assessment]
    next_close_at: float | None = None
    """The Unix time at which the window of the next period closes, or None if none is open."""


class _Sample(NamedTuple):
    """One variant's sums by stratum, which is one block of periods in one segment."""

    trials: Floats
    reward_count: Floats
    reward_sum: Floats
    sum_squares: Floats


class _Outcome(NamedTuple):
    is_within_tolerance: bool
    """Of the point estimate, without the excess events of a dominant client."""
    is_breached: bool
    depends_on_one_client: bool = False


def assess_guardrail(
    design: Design, goal: GoalDesign, periods: PeriodStatistics | None, clients: ClientCounts, now: float
) -> GuardrailResult:
    """Test every variant. `periods` is the goal's evidence, or None while that is being rebuilt."""
    assessments = [Assessment("ok")] + [Assessment("undecided")] * (len(design.variants) - 1)
    next_close_at = None
    if periods is not None:
        close_times = periods.end[periods.decision_count.any(axis=(1, 2))] + goal.window
        next_close_at = next(iter(close_times[close_times > now].tolist()), None)
        test = _GuardrailTest(design, goal, periods, clients, now)
        assessments[1:] = map(test.assess_variant, range(1, len(assessments)))
    for index, variant in enumerate(design.variants):
        if variant.suspended_at is not None and goal.id in variant.breached_goals:
            assessments[index] = Assessment("breached")
    return GuardrailResult(goal, assessments, next_close_at)


def suspend_variants(
    variants: Sequence[Lifespan], breaches: Mapping[int, Sequence[str]], at: float
) -> tuple[Lifespan, ...]:
    """Return `variants` with those in `breaches`, the result of `Learner.find_breaches`, suspended."""
    updated = list(variants)
    for index, goals in breaches.items():
        all_goals = tuple(dict.fromkeys((*variants[index].breached_goals, *goals)))
        updated[index] = replace(variants[index], suspended_at=at, breached_goals=all_goals)
    return tuple(updated)


class _GuardrailTest:
    def __init__(
        self, design: Design, goal: GoalDesign, periods: PeriodStatistics, clients: ClientCounts, now: float
    ) -> None:
        assert goal.tolerance is not None
        self._goal, self._tolerance, self._periods, self._clients = goal, goal.tolerance, periods, clients
        self._is_minimized = goal.direction == "minimize"
        # The Bonferroni correction for every pair of a guardrail and a challenger.
        self._alpha = FALSE_SUSPENSION_RATE / (len(design.guardrails) * max(len(design.variants) - 1, 1))
        self._closed_count = int(np.count_nonzero(periods.end + goal.window <= now))
        self._sums = self._pool_closed_periods()
        """By [field of `_Sample`, variant, stratum]."""

    def assess_variant(self, index: int) -> Assessment:
        is_shared = (self._sums[0, index] > 0) & (self._sums[0, 0] > 0)
        variant, control = (_Sample(*self._sums[:, side, is_shared]) for side in (index, 0))
        is_within_tolerance = depends_on_one_client = False
        if is_shared.any():
            if self._goal.type == "score":
                outcome = self._test_scores(variant, control)
            else:
                outcome = self._test_rates(variant, control, index)
            if outcome.is_breached:
                return Assessment("breached")
            is_within_tolerance, _, depends_on_one_client = outcome
            if depends_on_one_client and not is_within_tolerance:
                return Assessment("undecided", depends_on_one_client=True)
        cumulative_counts = self._periods.decision_count[:, index].sum(axis=1).cumsum()
        required_index = int(cumulative_counts.searchsorted(MIN_CLOSED_SHARE * cumulative_counts[-1]))
        event_count = variant.reward_count.sum() + control.reward_count.sum()
        if required_index >= self._closed_count and event_count < MIN_CLOSED_EVENTS:
            return Assessment("undecided", float(self._periods.end[required_index]) + self._goal.window)
        return Assessment("ok" if is_within_tolerance else "undecided", None, depends_on_one_client)

    def _pool_closed_periods(self) -> Floats:
        periods, closed = self._periods, slice(self._closed_count)
        decision_count = periods.decision_count[closed]
        _, variant_count, _ = decision_count.shape
        if not decision_count.any():
            return np.zeros((len(_Sample._fields), variant_count, 0))
        segment_share = decision_count.sum(axis=(0, 1)) / decision_count.sum()
        effective_segment_count = min(1 / float(segment_share @ segment_share), MAX_BLOCK_SEGMENTS)
        counts = sum_by_period(decision_count)
        block = (counts.cumsum() - counts) // (MIN_BLOCK_DECISIONS * variant_count * effective_segment_count)
        block_starts = np.flatnonzero(np.diff(block, prepend=-1))
        trials = periods.reward_count if self._goal.type == "score" else periods.decision_count
        fields = trials, periods.reward_count, periods.reward_sum, periods.sum_squares
        pooled = np.array([np.add.reduceat(field[closed], block_starts) for field in fields])
        return pooled.transpose(0, 2, 1, 3).reshape(len(fields), variant_count, -1)

    def _test_rates(self, variant: _Sample, control: _Sample, index: int) -> _Outcome:
        """Test whether the side whose events indicate harm has over θ times the rate of the other side."""
        suspect, reference = (variant, control) if self._is_minimized else (control, variant)
        theta = 1 + self._tolerance if self._is_minimized else 1 / (1 - self._tolerance)
        # Amounts are compound Poisson: in units of Σy²/Σy, their variance is at most that of a count.
        unit = max(
            side.sum_squares.sum() / side.reward_sum.sum() if side.reward_sum.sum() > 1e-9 else 1e-9
            for side in (suspect, reference)
        )
        events, reference_events = (np.maximum(side.reward_sum, 0) / unit for side in (suspect, reference))
        # At the tolerance, each event of a stratum is the suspect side's with this probability.
        share = theta * suspect.trials / (theta * suspect.trials + reference.trials)
        log_normalizers = np.log1p(share * (HARM_RATIOS[:, None] - 1))

        def is_proven(suspect_events: Floats) -> bool:
            log_values = suspect_events.sum() * np.log(HARM_RATIOS)
            log_values -= log_normalizers @ (suspect_events + reference_events)
            return bool(np.logaddexp.reduce(log_values) > math.log(len(HARM_RATIOS) / self._alpha))

        suspect_index, reference_index = (index, 0) if self._is_minimized else (0, index)
        trusted_events = self._discount_dominant_client(events, suspect_index)
        trusted_total = trusted_events + self._discount_dominant_client(reference_events, reference_index)
        is_within_tolerance = bool(trusted_events.sum() <= share @ trusted_total + 1e-9)
        if not is_proven(events):
            return _Outcome(is_within_tolerance, is_breached=False)
        # The proof must hold without one client's events, wherever they would have counted most.
        client_count = self._clients.get_largest_count(self._goal.id, suspect_index)
        order = share.argsort()
        events[order] = np.minimum(events[order], np.maximum(events[order].cumsum() - client_count / unit, 0))
        is_breached = is_proven(events)
        return _Outcome(is_within_tolerance, is_breached, depends_on_one_client=not is_breached)

    def _discount_dominant_client(self, events: Floats, index: int) -> Floats:
        """Return a variant's closed `events` by stratum, scaled down by the excess of a dominant client."""
        # Client counts have no times, so any event of an open period may be part of the excess.
        open_count = float(self._periods.reward_count[self._closed_count :, index].sum())
        excess_count = max(self._clients.count_excess_events(self._goal.id, index) - open_count, 0)
        closed_count = float(self._sums[_Sample._fields.index("reward_count"), index].sum())
        return events * max(1 - excess_count / max(closed_count, 1), 0)

    def _test_scores(self, variant: _Sample, control: _Sample) -> _Outcome:
        """Test the stratified difference from θ times the control against the normal mixture boundary."""
        harm_sign = 1 if self._is_minimized else -1
        theta = 1 + harm_sign * math.copysign(self._tolerance, control.reward_sum.sum())
        weight = variant.trials * control.trials / (variant.trials + control.trials)
        difference = variant.reward_sum / variant.trials - theta * control.reward_sum / control.trials
        statistic = harm_sign * float(weight @ difference)
        # A small sample of skewed scores understates its variance, so the pooled variance is a floor.
        pooled_variance = _compute_variance(_Sample(*np.add(variant, control)))
        variance = weight**2 @ (
            max(_compute_variance(variant), pooled_variance) / variant.trials
            + theta**2 * max(_compute_variance(control), pooled_variance) / control.trials
        )
        boundary = compute_boundary(variance, MIXTURE_RHO * pooled_variance, 2 * self._alpha)
        return _Outcome(statistic <= 0, bool(statistic > boundary))


def _compute_variance(sample: _Sample) -> float:
    count = sample.trials.sum()
    mean_square = sample.sum_squares.sum() / count
    # Below 1e-13 of the mean square, the difference is floating-point cancellation error.
    return float(max(mean_square - (sample.reward_sum.sum() / count) ** 2, 1e-13 * mean_square, 1e-60))
