"""The results of one simulated run, and their summary over all runs of a policy."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

from banditd.learning.analysis.report import FactorReport
from banditd.learning.totals import Floats, Integers


class Look(NamedTuple):
    """One interim analysis: the verdict at a point in a run, compared with the true values."""

    visitors: int
    day: float
    state: str
    winner: str | None
    wrong: bool
    """The variant to ship is harmful or not better than the control, a harmless variant beats the kept
    control by more than the margin, the winner is not the unique best, or "equivalent" variants differ by
    more than the margin."""
    estimates_covered: float
    """The share of the variants' intervals that contain the true mean, or NaN if there are none."""
    lifts_covered: float
    """The same share for the intervals of the lift over the control."""
    lifts: tuple[float | None, ...]
    """The reported lift of each variant."""
    lift_likelihood: list[float] | None
    gain: float | None
    gain_interval: tuple[float, float] | None
    true_gain: float
    """The expected reward gained over the control by the decisions whose reward window has closed."""
    action: str = "wait"
    variant: str | None = None
    """The variant that the verdict advises finishing with."""
    days_remaining: float | None = None
    goals_covered: float = math.nan
    """The share of the secondary goals' intervals, of means and of lifts, that contain the true value."""
    factors: Mapping[str, FactorReport] = {}
    """The reported effect of each factor."""


class Suspension(NamedTuple):
    variant: str
    day: float
    exposures: int
    """The decisions that the variant had had."""
    visitors: int
    """The decisions that all variants had had."""
    wrong: bool
    """Its true harm is within the tolerance of every guardrail."""


@dataclass(frozen=True)
class Run:
    """The results of one run. Every array has one row per step."""

    decisions: Integers
    """[step, variant]: the number of decisions."""
    rewards: Floats
    """The sum of the rewards of the step's decisions, regardless of when they arrive."""
    regrets: Floats
    """The expected reward lost against always serving the best variant."""
    on_best: Integers
    """The number of decisions for the best variant."""
    q: Floats
    """[step, variant]: the estimated mean reward, from the rewards received by the end of the step."""
    epsilon: Floats
    """The exploration rate, or NaN for a policy that has none."""
    settled_wrong: bool
    """In the last tenth of the run, a suboptimal variant had over two thirds of the traffic."""
    looks: tuple[Look, ...]
    suspensions: tuple[Suspension, ...] = ()

    @property
    def reward(self) -> float:
        return float(self.rewards.sum())

    @property
    def regret(self) -> float:
        return float(self.regrets.sum())

    @property
    def verdict(self) -> Look | None:
        """The first look whose action is not "wait", or None."""
        return next((look for look in self.looks if look.action != "wait"), None)

    @property
    def is_verdict_withdrawn(self) -> bool:
        """Whether a later look advises anything else than the first verdict did."""
        first = self.verdict
        return first is not None and any(
            look.day > first.day and look.variant != first.variant for look in self.looks
        )


@dataclass(frozen=True)
class Summary:
    """Means over a policy's runs. Intervals are 95% confidence intervals, or None for a single run."""

    policy: str
    reward: float
    reward_interval: tuple[float, float] | None
    regret: float
    regret_interval: tuple[float, float] | None
    share_on_best: float
    settled_wrong: float
    verdicts: float | None
    """The share of runs that reached a verdict. None if the runs have no looks."""
    wrong_verdicts: float | None
    """The share of runs with a wrong verdict at any look."""
    visitors_to_verdict: int | None
    """The median number of visitors until a verdict. None if under half of the runs reached one."""
    gain: float | None
    """The mean gain over the control that the last look reported. None if no run reported one."""
    days_to_verdict: float | None = None
    """The same median in days."""
    withdrawn_verdicts: float | None = None
    """The share of runs whose first verdict was later withdrawn or changed."""
    suspensions: float = 0.0
    """The share of runs in which a guardrail suspended a variant."""
    wrong_suspensions: float = 0.0
    exposures_to_suspension: float | None = None
    """The mean number of decisions that a rightly suspended variant had had."""


@dataclass(frozen=True)
class Outcome:
    """All runs of one policy. Runs with the same index use the same random streams under every policy."""

    policy: str
    runs: Sequence[Run]

    def stack_field(self, field: str) -> Floats:
        """Return the attribute `field` of every run, as an array whose first axis is the run."""
        return np.array([getattr(run, field) for run in self.runs], dtype=float)

    def summary(self) -> Summary:
        rewards, regrets = self.stack_field("reward"), self.stack_field("regret")
        has_looks = bool(self.runs[0].looks)
        verdicts = sorted((run.verdict for run in self.runs if run.verdict), key=lambda look: look.visitors)
        median_index = (len(self.runs) - 1) // 2
        median = verdicts[median_index] if median_index < len(verdicts) else None
        withdrawn_count = sum(run.is_verdict_withdrawn for run in self.runs)
        wrong_run_count = sum(any(look.wrong for look in run.looks) for run in self.runs)
        gains = [run.looks[-1].gain for run in self.runs if run.looks and run.looks[-1].gain is not None]
        exposures = [item.exposures for run in self.runs for item in run.suspensions if not item.wrong]
        wrong_suspension_count = sum(any(item.wrong for item in run.suspensions) for run in self.runs)
        return Summary(
            suspensions=sum(bool(run.suspensions) for run in self.runs) / len(self.runs),
            wrong_suspensions=wrong_suspension_count / len(self.runs),
            exposures_to_suspension=sum(exposures) / len(exposures) if exposures else None,
            gain=sum(gains) / len(gains) if gains else None,
            policy=self.policy,
            reward=float(rewards.mean()),
            reward_interval=compute_mean_interval(rewards),
            regret=float(regrets.mean()),
            regret_interval=compute_mean_interval(regrets),
            share_on_best=float(self.stack_field("on_best").sum() / self.stack_field("decisions").sum()),
            settled_wrong=float(self.stack_field("settled_wrong").mean()),
            verdicts=len(verdicts) / len(self.runs) if has_looks else None,
            wrong_verdicts=wrong_run_count / len(self.runs) if has_looks else None,
            visitors_to_verdict=median.visitors if median else None,
            days_to_verdict=median.day if median else None,
            withdrawn_verdicts=withdrawn_count / len(self.runs) if has_looks else None,
        )


def compute_mean_interval(sample: ArrayLike) -> tuple[float, float] | None:
    """Return the 95% Student's t interval of the mean of `sample`, or None for under two values."""
    values = np.asarray(sample, dtype=float)
    if len(values) < 2:
        return None
    half_width = stdtrit(len(values) - 1, 0.975) * values.std(ddof=1) / math.sqrt(len(values))
    return float(values.mean() - half_width), float(values.mean() + half_width)
