"""The input of policies and reports."""

from collections.abc import Callable
from functools import cached_property
from itertools import compress
from typing import TYPE_CHECKING

import numpy as np

from banditd.learning.design import Design
from banditd.learning.evidence.evidence import Evidence
from banditd.learning.evidence.periods import PeriodStatistics
from banditd.learning.model.bradley_terry import Strengths, fit_strengths
from banditd.learning.model.fit import ModelFit, fit_models
from banditd.learning.model.model_input import build_model_input
from banditd.learning.model.posterior import Posterior
from banditd.learning.totals import COUNT, Floats, Mask, Totals

if TYPE_CHECKING:
    from banditd.learning.goals.guardrail import GuardrailResult


class Knowledge:
    """The statistics and fitted models of an experiment at the time `now`.

    Expensive properties are computed on first access, so a policy that reads only `q` never fits a model.
    """

    def __init__(
        self,
        design: Design,
        evidence: Evidence,
        active: Mask,
        now: float,
        half_life: float | None = None,
        assess_guardrails: Callable[[], list[GuardrailResult]] = list,
    ) -> None:
        self.design = design
        self.evidence = evidence
        self.active = active
        """By variant, whether it is neither retired nor suspended."""
        self.now = now
        self.half_life = half_life
        self._assess_guardrails = assess_guardrails
        self._cell_totals = evidence.totals
        self.totals = Totals(self._cell_totals.sum(axis=2), design.objective.type == "score")
        """The totals by variant, summed over all segments."""

    @property
    def segment_totals(self) -> Totals:
        """The totals by [segment, variant]."""
        return Totals(self._cell_totals.transpose(0, 2, 1), self.totals.per_reward)

    @property
    def decisions_by_segment(self) -> Floats:
        counts: Floats = self._cell_totals[COUNT].sum(axis=0)
        return counts

    @property
    def decisions(self) -> int:
        """The number of decisions over all variants and segments."""
        return int(sum(self.totals.sums[COUNT].tolist()))

    @property
    def uses_rankings(self) -> bool:
        """Whether the evidence consists of rankings instead of numeric rewards."""
        return self.design.objective.type == "preference"

    @property
    def reward_sign(self) -> int:
        """−1 if the objective is minimized, otherwise 1. A higher `reward_sign * reward` is always better."""
        return -1 if self.design.objective.direction == "minimize" else 1

    @property
    def effect_sign(self) -> int:
        """The factor that makes a higher fitted effect better. The fit of scores has applied it already."""
        return 1 if self.totals.per_reward else self.reward_sign

    @property
    def q(self) -> Floats:
        """By variant, the sample mean reward or, for rankings, the win probability. 0 before any data."""
        if self.uses_rankings:
            return self.strengths.compute_win_probability() * self.evidence.wins.any()
        return self.totals.q

    @property
    def merit(self) -> Floats:
        """`q`, negated if the objective is minimized. A variant that has no score yet ties with the best."""
        merit = self.q * self.reward_sign
        if not self.totals.per_reward:
            return merit
        has_score = (self.totals.trials > 0) & self.active
        return np.where(has_score, merit, merit[has_score].max()) if has_score.any() else merit

    @property
    def trials(self) -> Floats:
        """By variant, the sample size: decisions, scores received, or ranked pairs that include it."""
        wins = self.evidence.wins
        return np.asarray((wins + wins.T).sum(axis=1)) if self.uses_rankings else self.totals.trials

    @property
    def feedback_count(self) -> float:
        """The number of conversions, scores or ranked pairs over all variants."""
        return float((self.evidence.wins if self.uses_rankings else self.periods.reward_count).sum())

    @cached_property
    def mean_effect(self) -> Floats:
        """By variant, the posterior mean of its effect, averaged over the traffic's segments."""
        traffic = self.decisions_by_segment + 1e-9
        return np.asarray(traffic @ self.posterior.mean / traffic.sum())

    @property
    def uncapped_effect(self) -> Floats:
        """`mean_effect` with every order at its full value."""
        return np.asarray(self.mean_effect + np.log(self.periods.uncapped_ratio_by_variant))

    @cached_property
    def is_served_with_control(self) -> Mask:
        """By variant, false if all its decisions precede the control's or all follow them.

        Its difference from the control is then indistinguishable from drift. The two can share the one
        period in which the traffic moved.
        """
        is_served = self.periods.decision_count.any(axis=2)
        first, last = is_served.argmax(axis=0), len(is_served) - 1 - is_served[::-1].argmax(axis=0)
        is_after = (first >= last[0]) & (first > first[0]) & (last > last[0])
        is_before = (last <= first[0]) & (first < first[0]) & (last < last[0])
        has_decisions = is_served.any(axis=0) & is_served[:, 0].any() & (not self.uses_rankings)
        return np.asarray(~((is_after | is_before) & has_decisions))

    @cached_property
    def personalizing_attributes(self) -> list[str]:
        """The relevant context attributes if the segments with traffic have different leaders, or else []."""
        interactions = None if self.uses_rankings else self.fit.interactions
        if interactions is None:
            return []
        leaders = np.where(self.active, self.posterior.mean, -np.inf).argmax(axis=1)
        if len(set(leaders[self.decisions_by_segment > 0].tolist())) < 2:
            return []
        return list(compress(self.design.segments.values, interactions.is_relevant))

    @cached_property
    def guardrails(self) -> list[GuardrailResult]:
        return self._assess_guardrails()

    @cached_property
    def periods(self) -> PeriodStatistics:
        return self.evidence.compute_period_statistics()

    @cached_property
    def strengths(self) -> Strengths:
        """The Bradley–Terry fit of the rankings."""
        return fit_strengths(self.evidence.wins, self.active)

    @cached_property
    def fits(self) -> list[tuple[float, ModelFit]]:
        """(posterior probability, fit) without and with a change point, the most probable first."""
        model_input = build_model_input(self.design, self.periods, self.now, self.half_life)
        return fit_models(model_input, self.design.objective.window, self.effect_sign)

    @property
    def fit(self) -> ModelFit:
        """The most probable of `fits`."""
        return self.fits[0][1]

    @cached_property
    def posteriors(self) -> list[tuple[float, Posterior]]:
        """(posterior probability, posterior of the effects by [segment, variant]) for each model."""
        if self.uses_rankings:
            return [(1.0, self.strengths.build_posterior(self.design.segments.count, self.design.factorial))]
        return [
            (probability, fit.build_posterior(self.active, self.effect_sign, self.design.factorial))
            for probability, fit in self.fits
        ]

    @property
    def posterior(self) -> Posterior:
        """The posterior of the effects by [segment, variant] under the most probable model."""
        return self.posteriors[0][1]
