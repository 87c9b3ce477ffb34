"""Decide whether to ship a variant, keep the control or wait. docs/method.md states the rules."""

import math
from itertools import compress

import numpy as np

from banditd.learning.analysis.control_test import ControlTest
from banditd.learning.analysis.estimates import POINT, Estimates
from banditd.learning.analysis.planning import (
    estimate_days_remaining,
    estimate_days_to_collect,
    finalize_days,
)
from banditd.learning.analysis.report import Verdict
from banditd.learning.analysis.sequential import StratifiedTest
from banditd.learning.analysis.summary import SummaryWriter
from banditd.learning.goals.guardrail import Assessment
from banditd.learning.knowledge import Knowledge
from banditd.learning.policies.base import Policy
from banditd.learning.totals import Floats, Mask
from banditd.time_units import DAY_SECONDS
from banditd.validation import OutputModel

REFUTED_PROBABILITY = 0.02
"""The probability of being best below which a variant that trails by the margin is no longer advised."""
NEW_VARIANT_PROBABILITY = 0.05
"""The probability of being best above which a variant that was added late is waited for."""
NEW_VARIANT_TRIAL_RATIO = 0.5
"""Such a variant is waited for until it has this fraction of the leader's trials."""


class Conclusion(OutputModel):
    """Advice that has been given. It is stored, so that noise in later evidence does not withdraw it.

    Variants are indexes.
    """

    variant: int
    """The variant to ship, or 0 to keep the control."""
    is_winner: bool
    """Whether it is also proven better than every other candidate."""
    candidates: set[int]
    margin: float
    given_at: float


class VerdictBuilder:
    """The constructor decides. `conclusion` is None if the action is to wait."""

    def __init__(
        self,
        knowledge: Knowledge,
        estimates: Estimates,
        policy: Policy,
        weights: Floats,
        previous: Conclusion | None,
    ) -> None:
        """`weights` are the policy's traffic shares by variant, and `previous` is the last `conclusion`."""
        self._knowledge, self._estimates, self._policy, self._weights = knowledge, estimates, policy, weights
        self._margin = knowledge.design.objective.margin
        self._summary = SummaryWriter(knowledge, estimates.lift[POINT])
        self._merit = np.nan_to_num(knowledge.reward_sign * estimates.reward[POINT], nan=-np.inf)
        self._candidates = self._select_candidates()
        self._test = StratifiedTest(knowledge)
        self._control_test = ControlTest(self._test, knowledge, self._candidates)
        is_comparable = self._control_test.challengers & knowledge.is_served_with_control
        is_comparable &= np.isfinite(self._merit)
        self._best = int(np.where(is_comparable, self._merit, -np.inf).argmax())
        """The best challenger that can be compared with the control, or 0 if there is none."""
        self._leader = None
        if estimates.leader is not None and (self._best or knowledge.is_served_with_control.all()):
            is_known = knowledge.is_served_with_control[estimates.leader]
            self._leader = estimates.leader if is_known else max(0, self._best, key=self._merit.__getitem__)
        self._wait_summary: str | None = None
        self._days_remaining: float | None = None
        self._objecting_guardrails: list[str] = []
        self.conclusion = self._find_conclusion(previous)

    def build_verdict(self) -> Verdict:
        ids = [variant.id for variant in self._knowledge.design.variants]
        conclusion, beats_control = self.conclusion, self._control_test.beats_control.copy()
        leader = None if self._leader is None else ids[self._leader]
        challenger = ids[self._best] if self._best else None
        if conclusion is None:
            return Verdict(
                challenger=challenger,
                state="collecting",
                leader=leader,
                beats_control=list(compress(ids, beats_control)),
                margin=self._margin,
                summary=self._wait_summary or self._explain_wait(),
                days_remaining=self._days_remaining,
                waiting_for_guardrails=self._objecting_guardrails,
            )
        variant = conclusion.variant
        beats_control[variant] = variant > 0
        return Verdict(
            action="ship" if variant else "keep_control",
            variant=ids[variant],
            challenger=ids[variant] if variant else challenger,
            beats_control=list(compress(ids, beats_control)),
            state="winner"
            if conclusion.is_winner
            else "equivalent"
            if self._are_equivalent()
            else "collecting",
            winner=ids[variant] if conclusion.is_winner else None,
            leader=leader,
            margin=self._margin,
            safe_to_finish=True,
            summary=self._summary.advise_ship(variant) if variant else self._summary.advise_keep(self._best),
        )

    def _select_candidates(self) -> Mask:
        """Return the control and the active variants, except those that are not meant to get traffic."""
        is_idle = self._weights == 0
        if not (self._policy.has_constant_weights and self._weights[1:].any()):
            # An adaptive policy can starve a variant by mistake, so one that it has tried must be tested.
            is_idle &= np.isinf(self._merit)
        if self._estimates.leader is not None:
            is_idle[self._estimates.leader] = False
        is_idle[0] = False
        return self._knowledge.active & ~is_idle

    def _find_conclusion(self, previous: Conclusion | None) -> Conclusion | None:
        has_suspended = any(variant.is_suspended for variant in self._knowledge.design.variants)
        if not self._control_test.challengers.any():
            if has_suspended:
                return previous if previous and previous.candidates == {0} else self._conclude(0, False)
            self._wait_summary = self._summary.explain_single_variant()
            return None
        if attribute_names := self._knowledge.personalizing_attributes:
            self._wait_summary = self._summary.explain_personalization(attribute_names, self._policy.type)
            return None
        variant = self._find_proven_variant()
        is_winner = variant is not None and self._is_winner(variant)
        if previous is not None and self._still_holds(previous):
            if variant == previous.variant:
                return previous.model_copy(update={"is_winner": is_winner or previous.is_winner})
            # Only proof that another variant is better replaces the advice.
            if not (is_winner or (variant and not previous.variant)):
                return previous
        return None if variant is None else self._conclude(variant, is_winner)

    def _conclude(self, variant: int, is_winner: bool) -> Conclusion:
        return Conclusion(
            variant=variant,
            is_winner=is_winner,
            candidates=set(np.flatnonzero(self._candidates).tolist()),
            margin=self._margin,
            given_at=self._knowledge.now,
        )

    def _find_proven_variant(self) -> int | None:
        """Return the variant to ship, 0 to keep the control, or None, from the evidence alone."""
        test, leader = self._control_test, self._leader
        if leader is not None and test.beats_control[leader]:
            variant = leader
        elif (test.is_ruled_out == test.challengers).all():
            variant = 0
        else:
            return None
        if objections := self._list_objections(variant):
            self._wait_summary = self._wait_for_guardrails(variant, objections)
            return None
        if (rival := self._find_uncapped_leader(variant)) is not None:
            self._wait_summary = self._summary.explain_large_orders(variant, rival)
            return None
        if variant and (rival := self._find_untested_variant(variant)) is not None:
            trials = self._knowledge.trials
            missing_trials = NEW_VARIANT_TRIAL_RATIO * trials[variant] - trials[rival]
            self._days_remaining = estimate_days_to_collect(
                self._knowledge, missing_trials, self._weights[rival]
            )
            self._wait_summary = self._summary.explain_new_variant(variant, rival, self._days_remaining)
            return None
        return variant

    def _list_objections(self, variant: int) -> dict[str, Assessment]:
        """Return the variant's assessment by each guardrail that does not let it be shipped."""
        assessments = {result.goal.id: result.variants[variant] for result in self._knowledge.guardrails}
        return {goal: assessment for goal, assessment in assessments.items() if assessment.status != "ok"}

    def _list_later_objections(self, variant: int, days: float | None) -> dict[str, Assessment]:
        """Return the objections that will still stand after `days`. None means that the wait has no end."""
        proven_at = math.inf if days is None else self._knowledge.now + days * DAY_SECONDS
        return {
            goal: assessment
            for goal, assessment in self._list_objections(variant).items()
            if assessment.status == "breached" or (assessment.closes_at or 0) > proven_at
        }

    def _wait_for_guardrails(self, variant: int, objections: dict[str, Assessment]) -> str:
        """Return the summary, and set `_days_remaining` and `_objecting_guardrails`."""
        self._objecting_guardrails, self._days_remaining = list(objections), None
        close_times = [assessment.closes_at for assessment in objections.values() if assessment.closes_at]
        if len(close_times) == len(objections):
            self._days_remaining = finalize_days(0, max(close_times) - self._knowledge.now)
        is_proven = bool(self._control_test.beats_control[variant])
        return self._summary.explain_guardrails(variant, objections, self._days_remaining, is_proven)

    def _still_holds(self, previous: Conclusion) -> bool:
        """Return whether `previous` covers the candidates and margin, and the model does not refute it."""
        variant, merit = previous.variant, self._merit
        candidates = set(np.flatnonzero(self._candidates).tolist())
        if not (
            variant in candidates
            and candidates <= previous.candidates
            and self._margin >= previous.margin
            and self._knowledge.now >= previous.given_at
            and np.isfinite(merit[variant])
            and not self._list_objections(variant)
        ):
            return False
        is_refuted = (
            self._estimates.probability_best[variant] < REFUTED_PROBABILITY
            and merit[self._candidates].max() > merit[variant] + self._margin * abs(merit[variant])
        ) or (variant > 0 and merit[variant] <= merit[0])
        return not is_refuted and self._find_uncapped_leader(variant) is None

    def _is_winner(self, variant: int) -> bool:
        if variant != self._leader:
            return False
        comparison = self._test.compare_with(variant) if variant else self._control_test.comparison
        is_beaten = comparison.is_inferior()
        is_beaten[variant] = True
        return bool(is_beaten[self._candidates].all())

    def _are_equivalent(self) -> bool:
        """Return whether every pair of candidates is proven to be within the margin."""
        if self._knowledge.periods.uncapped_ratio_by_variant[self._candidates].max() > 1 + self._margin:
            return False
        candidates = np.flatnonzero(self._candidates).tolist()
        return len(candidates) > 1 and all(
            self._test.compare_with(variant).is_equivalent(self._margin)[candidates[index + 1 :]].all()
            for index, variant in enumerate(candidates[:-1])
        )

    def _find_uncapped_leader(self, variant: int) -> int | None:
        """Return a candidate that would beat `variant` by the margin without the cap on several orders."""
        has_several = self._candidates & (self._knowledge.periods.capped_order_count > 1)
        if not has_several.any():
            return None
        uncapped = np.exp(self._knowledge.uncapped_effect)
        rival = int(np.where(has_several, uncapped, -np.inf).argmax())
        return rival if uncapped[rival] > uncapped[variant] * (1 + self._margin) else None

    def _find_untested_variant(self, leader: int) -> int | None:
        """Return a candidate that was added after `leader`, has few trials and could be the best."""
        added_at = np.array([variant.added_at for variant in self._knowledge.design.variants])
        trials = self._knowledge.trials
        is_untested = (
            self._candidates
            & (added_at > added_at[leader])
            & (trials < NEW_VARIANT_TRIAL_RATIO * trials[leader])
            & (self._estimates.probability_best > NEW_VARIANT_PROBABILITY)
        )
        return int(is_untested.argmax()) if is_untested.any() else None

    def _explain_wait(self) -> str:
        """Return the summary of an inconclusive test, and set `_days_remaining`."""
        knowledge, best = self._knowledge, self._best
        is_separate = self._control_test.challengers & ~knowledge.is_served_with_control
        if is_separate.any() and not (best and self._weights[0] and self._weights[is_separate].all()):
            return self._summary.explain_separate_service(int(is_separate.argmax()))
        if not (best and np.isfinite(self._merit[0]) and knowledge.feedback_count):
            return self._summary.explain_missing_data()
        self._days_remaining = estimate_days_remaining(
            knowledge, self._policy, self._weights, self._control_test, best
        )
        if best == self._leader and (objections := self._list_later_objections(best, self._days_remaining)):
            return self._wait_for_guardrails(best, objections)
        is_starved = not self._policy.plan_comparison_weight(int(self._candidates.sum()), 1)
        return self._summary.advise_wait(best, self._leader, self._days_remaining, is_starved)
