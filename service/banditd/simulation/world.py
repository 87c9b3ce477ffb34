"""`World`: the ground truth of a simulation, with the expected reward by step, segment and variant."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from banditd.learning.design import MAX_DURATION_SECONDS, MAX_VARIANTS, GoalDesign, Objective, Segments
from banditd.learning.factors import FactorLevels, check_combination_count, list_combinations
from banditd.learning.model.lift_prior import DEFAULT_LIFT_PRIOR, check_lift_prior
from banditd.learning.totals import Floats, Integers, Mask
from banditd.simulation.goals import WorldGoal
from banditd.time_units import DAY_SECONDS

START_TIMESTAMP = 1_767_571_200.0
"""Every world starts at midnight UTC on the same Monday."""
MAX_STEPS = 100_000
MAX_DAYS = 3_660
MAX_VISITORS = 1_000_000_000
MAX_VISITORS_PER_STEP = 10_000_000
MAX_SCORE = 1e12
MAX_ORDER_SIZE = 1e6
# The default lognormal order value has the median (26) and the mean (36) of a real music shop's orders.
MEDIAN_ORDER_VALUE = 26.0
ORDER_VALUE_SIGMA = 0.8
MEAN_ORDER_VALUE = MEDIAN_ORDER_VALUE * math.exp(ORDER_VALUE_SIGMA**2 / 2)


@dataclass(frozen=True)
class Drift:
    """Time-dependent factors that multiply the rates of all variants equally."""

    weekly: float = 0.0
    """The amplitude of a sine wave with a period of one week."""
    daily: float = 0.0
    """The amplitude of a sine wave with a period of one day."""
    sale: float = 1.0
    """The factor that applies during `sale_days`."""
    sale_days: tuple[float, float] = (7, 10)
    """The start (inclusive) and end (exclusive) of the sale, in days since the start of the run."""
    trend: tuple[float, float] = (1.0, 1.0)
    """The factors at the start and at the end of the run, interpolated linearly."""

    def compute_factors(self, elapsed_days: Floats, total_days: float) -> Floats:
        """Return the combined factor at each time in `elapsed_days`."""
        weekly_factors = 1 + self.weekly * np.sin(math.tau * elapsed_days / 7)
        daily_factors = 1 + self.daily * np.sin(math.tau * elapsed_days)
        is_on_sale = (self.sale_days[0] <= elapsed_days) & (elapsed_days < self.sale_days[1])
        trend_factors = np.interp(elapsed_days, (0, total_days), self.trend)
        factors: Floats = weekly_factors * daily_factors * np.where(is_on_sale, self.sale, 1) * trend_factors
        return factors


@dataclass(frozen=True, eq=False)
class World:
    """A simulated environment. Sequences have one entry per variant, and the first variant is the control."""

    rates: Sequence[float]
    """The probability of a conversion within the window or, if `noise` is set, the mean score."""
    visitors: int = 140_000
    steps: int = 168
    """The number of weight updates. All visitors of one step are assigned with the same weights."""
    days: float = 28.0
    names: Sequence[str] | None = None
    noise: float | None = None
    """The standard deviation of a Gaussian score. Setting it makes the reward type `score`."""
    direction: Literal["maximize", "minimize"] = "maximize"
    order_sizes: Sequence[float] | None = None
    """The factor by which each variant multiplies order values. Setting it makes the reward type `amount`."""
    orders: Floats | None = None
    """Observed order values to sample from, instead of the default lognormal distribution."""
    delays: Sequence[float] | None = None
    """The median reward delay in seconds. Delays are lognormal, truncated at `window`."""
    delay_spread: float = 1.5
    """The standard deviation of the logarithm of a delay."""
    window: float = 7 * DAY_SECONDS
    """The reward window in seconds."""
    drift: Drift = Drift()
    joins: Sequence[float] | None = None
    """The day on which each variant is added, in ascending order."""
    later_rates: Sequence[float] | None = None
    """The rates in the second half of the run."""
    context: Mapping[str, Sequence[str]] = field(default_factory=dict)
    segment_factors: Floats | None = None
    """[segment, variant]: factors on the rates. Segments are indexed as in `Segments`."""
    segment_shares: Floats | None = None
    """Each segment's share of visitors. The default is uniform over the segments with no "other" value."""
    lift_prior: Sequence[float] = DEFAULT_LIFT_PRIOR
    """The prior from which the simulated experiment reports lifts, as in `Bandit`."""
    goals: Sequence[WorldGoal] = ()
    """The secondary goals. Regret is measured on the primary goal alone."""
    factors: FactorLevels = field(default_factory=dict)
    """The levels of each factor. The variants are their combinations, the last factor varying fastest."""

    def __post_init__(self) -> None:
        self._validate_factors()
        self._validate_variants()
        self._validate_size()
        self._validate_rewards()
        self._validate_joins()
        check_lift_prior(self.lift_prior)
        self._validate_goals()

    def _validate_goals(self) -> None:
        for goal in self.goals:
            if len(goal.rates) != len(self.rates):
                raise ValueError(
                    f"goal {goal.id!r} must have a rate for each of {len(self.rates)} variants,"
                    f" not {len(goal.rates)}"
                )
        if len(self.goal_worlds) < len(self.goals):
            raise ValueError(f"goals must have unique ids, not {[goal.id for goal in self.goals]}")

    def _validate_factors(self) -> None:
        if not self.factors:
            return
        check_combination_count(self.factors, MAX_VARIANTS)
        if self.names is not None:
            raise ValueError("names and factors cannot both be set: a combination is named after its levels")
        if len(self.rates) != len(self.ids):
            raise ValueError(
                f"rates must have one entry for each of {len(self.ids)} combinations, not {len(self.rates)}"
            )

    def _validate_variants(self) -> None:
        variant_count = len(self.rates)
        if not 2 <= variant_count <= MAX_VARIANTS:
            raise ValueError(f"rates must list 2 to {MAX_VARIANTS} variants, not {variant_count}")
        for name in ("names", "order_sizes", "delays", "joins", "later_rates"):
            entries = getattr(self, name)
            if entries is not None and len(entries) != variant_count:
                raise ValueError(
                    f"{name} must have one entry for each of {variant_count} variants, not {len(entries)}"
                )
        if len(set(self.ids)) != variant_count:
            raise ValueError(f"names must be unique, not {list(self.ids)}")
        for rate in (*self.rates, *(self.later_rates or ())):
            if self.noise is None and not 0 <= rate <= 1:
                raise ValueError(f"a rate must be between 0 and 1 (3% is 0.03), not {rate:g}")
            _check_range("a mean score", rate, -MAX_SCORE, MAX_SCORE)

    def _validate_size(self) -> None:
        _check_range("visitors", self.visitors, 1, MAX_VISITORS)
        _check_range("steps", self.steps, 1, MAX_STEPS)
        if self.steps > self.visitors:
            raise ValueError(f"steps must be at most visitors ({self.visitors:,}), not {self.steps:,}")
        if self.visitors > MAX_VISITORS_PER_STEP * self.steps:
            raise ValueError(
                f"visitors / steps must be at most {MAX_VISITORS_PER_STEP:,}, "
                f"not {self.visitors:,} / {self.steps:,}"
            )
        if not 0 < self.days <= MAX_DAYS:
            raise ValueError(f"days must be above 0 and at most {MAX_DAYS:,}, not {self.days:g}")

    def _validate_rewards(self) -> None:
        if not 1 <= self.window <= MAX_DURATION_SECONDS:
            raise ValueError(f"window must be from one second to ten years, not {self.window:g} seconds")
        if self.noise is not None:
            _check_range("noise", self.noise, 0, MAX_SCORE)
            if self.order_sizes is not None:
                raise ValueError("noise and order_sizes cannot both be set: a reward is a score or an amount")
        elif self.direction != "maximize" and self.order_sizes is not None:
            raise ValueError(f"direction {self.direction!r} and order_sizes cannot both be set")
        for size in self.order_sizes or ():
            if not 0 < size <= MAX_ORDER_SIZE:
                raise ValueError(
                    f"order_sizes must be above 0 and at most {MAX_ORDER_SIZE:,.0f}, not {size:g}"
                )
        for delay in self.delays or ():
            if not 0 <= delay < math.inf:
                raise ValueError(f"delays must be finite and non-negative, not {delay:g} seconds")

    def _validate_joins(self) -> None:
        if self.joins is None:
            return
        if self.joins[0] != 0:
            raise ValueError(f"joins must start with 0, the day of the control, not {self.joins[0]:g}")
        if list(self.joins) != sorted(self.joins):
            raise ValueError(f"joins must be in ascending order, not {list(self.joins)}")
        for day in self.joins:
            if not day < self.days:
                raise ValueError(f"joins: a variant must join before day {self.days:g}, not on day {day:g}")

    @cached_property
    def ids(self) -> tuple[str, ...]:
        """The variant ids: the combinations, `names`, or else A to Z followed by V27, V28 and so on."""
        if self.factors:
            return tuple(list_combinations(self.factors))
        if self.names is not None:
            return tuple(self.names)
        return tuple(
            chr(ord("A") + index) if index < 26 else f"V{index + 1}" for index in range(len(self.rates))
        )

    @cached_property
    def objective(self) -> Objective:
        if self.order_sizes is not None:
            return Objective(type="amount", window=self.window)
        return Objective(
            type="binary" if self.noise is None else "score", window=self.window, direction=self.direction
        )

    @cached_property
    def goal_designs(self) -> tuple[GoalDesign, ...]:
        return tuple(goal.build_design(self.window) for goal in self.goals)

    @cached_property
    def goal_worlds(self) -> dict[str, World]:
        """By id, the world in which each secondary goal is the primary one."""
        unrelated: dict[str, Any] = {"goals": (), "later_rates": None, "segment_factors": None}
        return {
            goal.id: replace(
                self,
                **unrelated,
                rates=goal.rates,
                direction="maximize",
                window=design.window,
                delays=goal.delays,
                noise=goal.noise,
                order_sizes=goal.order_sizes,
            )
            for goal, design in zip(self.goals, self.goal_designs, strict=True)
        }

    @cached_property
    def is_harmful(self) -> Mask:
        """[variant]: whether its true harm exceeds the tolerance of a guardrail."""
        is_harmful = np.zeros(len(self.rates), bool)
        for goal in self.goals:
            if goal.guardrail is not None:
                means = self.goal_worlds[goal.id].pooled_values.mean(axis=0)
                harm = (means - means[0]) * (1 if goal.direction == "minimize" else -1)
                is_harmful |= harm > (goal.guardrail + 1e-9) * abs(means[0])
        return is_harmful

    @cached_property
    def segments(self) -> Segments:
        return Segments(self.context)

    @cached_property
    def traffic_shares(self) -> Floats:
        """[segment]: the share of visitors, normalized to a sum of 1."""
        shares = self.segment_shares
        if shares is None:
            # Index 0 of each attribute is the value "other".
            is_declared = np.zeros(self.segments.shape)
            is_declared[(slice(1, None),) * is_declared.ndim] = 1
            shares = is_declared.ravel()
        normalized_shares: Floats = shares / shares.sum()
        return normalized_shares

    def get_step_time(self, step: float) -> float:
        """Return the start of `step` in Unix seconds. A fractional `step` is a time within the step."""
        return START_TIMESTAMP + step * self.days * DAY_SECONDS / self.steps

    @cached_property
    def arrivals(self) -> Integers:
        """[step]: the number of visitors."""
        return np.diff(np.arange(self.steps + 1) * self.visitors // self.steps)

    @cached_property
    def active_variant_counts(self) -> Integers:
        """[step]: the number of variants that have joined."""
        join_days = np.zeros(len(self.rates)) if self.joins is None else np.asarray(self.joins)
        step_start_days = np.arange(self.steps) * self.days / self.steps
        # The tolerance keeps a rounding error from delaying a variant that joins exactly at a step's start.
        return np.searchsorted(join_days, step_start_days + 1e-9, side="right")

    @cached_property
    def effective_rates(self) -> Floats:
        """[step, segment, variant]: the conversion probability or mean score, with all factors applied."""
        progress = (np.arange(self.steps) + 0.5) / self.steps
        step_rates = np.where(progress[:, None] < 0.5, self.rates, self.later_rates or self.rates)
        step_rates = step_rates * self.drift.compute_factors(progress * self.days, self.days)[:, None]
        factors = np.ones((self.segments.count, 1)) if self.segment_factors is None else self.segment_factors
        rates: Floats = step_rates[:, None, :] * factors
        return rates if self.noise is not None else rates.clip(0, 1)

    @cached_property
    def expected_rewards(self) -> Floats:
        """[step, segment, variant]: the expected reward of one decision."""
        if self.order_sizes is None:
            return self.effective_rates
        mean_order_value = MEAN_ORDER_VALUE if self.orders is None else self.orders.mean()
        return np.asarray(self.effective_rates * self.order_sizes * mean_order_value)

    @cached_property
    def expected_regrets(self) -> Floats:
        """[step, segment, variant]: the expected loss of one decision against the best active variant."""
        utilities = self.expected_rewards if self.direction == "maximize" else -self.expected_rewards
        is_active = np.arange(len(self.rates)) < self.active_variant_counts[:, None, None]
        regrets: Floats = np.where(is_active, utilities, -np.inf).max(axis=2, keepdims=True) - utilities
        return regrets.clip(min=0)

    @cached_property
    def pooled_values(self) -> Floats:
        """[step, variant]: the expected reward of one decision, averaged over the segments."""
        pooled_values: Floats = self.traffic_shares @ self.expected_rewards
        return pooled_values

    @cached_property
    def best_values(self) -> Floats:
        """[step]: the expected reward of one decision if every segment receives its best active variant."""
        sign = 1 if self.direction == "maximize" else -1
        # The control is always active, so its reward and regret give the best reward.
        segment_values = self.expected_rewards[..., 0] + sign * self.expected_regrets[..., 0]
        best_values: Floats = segment_values @ self.traffic_shares
        return best_values


def _check_range(name: str, value: float, minimum: float, maximum: float) -> None:
    if not minimum <= value <= maximum:
        raise ValueError(f"{name} must be from {minimum:,.0f} to {maximum:,.0f}, not {value}")
