"""Write the verdict's summary: one piece of advice and its reason. A lift is always over the control."""

import math
from collections.abc import Mapping, Sequence
from itertools import islice

import numpy as np

from banditd.learning.goals.guardrail import Assessment
from banditd.learning.knowledge import Knowledge
from banditd.learning.totals import Floats
from banditd.presentation.numbers import format_days, format_lift, format_percent

_NOT_IN_SIGHT = "Wait, but no verdict is in sight"
_MAX_NAMES = 3


class SummaryWriter:
    """Each public method returns one summary. Variants are indexes."""

    def __init__(self, knowledge: Knowledge, lifts: Floats) -> None:
        self._knowledge, self._lifts = knowledge, lifts
        self._ids = [variant.id for variant in knowledge.design.variants]
        self._control = f"the control ({self._ids[0]})"

    def advise_ship(self, variant: int) -> str:
        reason = f"it is proven better than {self._control}"
        if lift := self._describe_lift(variant):
            reason += f", with {lift}"
        return self._build_sentence(f"Ship {self._ids[variant]}", reason)

    def advise_keep(self, best: int) -> str:
        margin = format_percent(self._knowledge.design.objective.margin)
        reason = f"every other variant is proven not to beat it by {margin}"
        if suspensions := self._describe_suspensions():
            if np.count_nonzero(self._knowledge.active) == 1:
                return self._build_sentence(f"Keep {self._control}", suspensions)
            reason = f"{suspensions}, {reason}"
        if lift := self._describe_lift(best):
            reason += f", and {self._ids[best]} has {lift}"
        return self._build_sentence(f"Keep {self._control}", reason)

    def advise_wait(self, best: int, leader: int | None, days: float | None, is_starved: bool) -> str:
        """`best` is the best challenger. `is_starved` means that the policy reserves no traffic for proof."""
        name, lift = self._ids[best], self._describe_lift(best)
        if leader is None:
            reason = "no variant leads yet"
        elif leader:
            reason = f"{name} leads{lift and f' with {lift}'}, but is not proven better than {self._control}"
        else:
            reason = f"{self._control} leads, but {name}{lift and f', with {lift},'} is not ruled out"
            if np.count_nonzero(self._knowledge.active) > 2:
                reason = f"{self._control} leads, but not every other variant is ruled out"
                reason += lift and f", and {name} has {lift}"
        if days is None and is_starved:
            reason += "; the thompson policy with a control_share would reserve traffic for proof"
        return self._build_sentence(_describe_wait(days), reason)

    def explain_missing_data(self) -> str:
        knowledge = self._knowledge
        if not knowledge.decisions and not knowledge.feedback_count:
            return self._build_sentence(_NOT_IN_SIGHT, "nothing has been recorded yet")
        return self._build_sentence(_NOT_IN_SIGHT, "there are not enough rewards to compare the variants yet")

    def explain_single_variant(self) -> str:
        return self._build_sentence(_NOT_IN_SIGHT, f"only {self._control} is served, so add another variant")

    def explain_separate_service(self, variant: int) -> str:
        reason = f"{self._ids[variant]} was never served at the same time as {self._control}"
        return self._build_sentence(_NOT_IN_SIGHT, f"{reason}, so it has no lift until both get traffic")

    def explain_personalization(self, attribute_names: Sequence[str], policy_type: str) -> str:
        step = "keep the thompson policy running" if policy_type == "thompson" else "use the thompson policy"
        reason = f"the best variant depends on {' and '.join(attribute_names)}"
        return self._build_sentence(
            _NOT_IN_SIGHT, f"{reason}, so {step}, which serves each segment its own leader"
        )

    def explain_large_orders(self, leader: int, rival: int) -> str:
        reason = f"{self._ids[leader]} leads on ordinary orders, but a few very large ones put "
        return self._build_sentence(_NOT_IN_SIGHT, f"{reason}{self._ids[rival]} ahead, and they may be luck")

    def explain_new_variant(self, leader: int, rival: int, days: float | None) -> str:
        reason = f"{self._ids[leader]} is proven better than {self._control}, but {self._ids[rival]} "
        return self._build_sentence(
            _describe_wait(days), f"{reason}was added later and could still be the best"
        )

    def explain_guardrails(
        self, leader: int, objections: Mapping[str, Assessment], days: float | None, is_proven: bool
    ) -> str:
        """`objections` is by goal. Only the first few are named."""
        reasons = [
            _describe_objection(goal, assessment)
            for goal, assessment in islice(objections.items(), _MAX_NAMES)
        ]
        standing = f"is proven better than {self._control}" if is_proven else "leads"
        reason = f"{self._ids[leader]} {standing}, but {', and '.join(reasons)}"
        is_breached = any(assessment.status == "breached" for assessment in objections.values())
        if is_breached and self._knowledge.design.serving is None:
            reason += f"; retire {self._ids[leader]}, or raise the tolerance if that harm is acceptable"
        return self._build_sentence(_describe_wait(days), reason)

    def _describe_suspensions(self) -> str:
        suspended = [variant for variant in self._knowledge.design.variants if variant.is_suspended]
        if len(suspended) > _MAX_NAMES:
            return f"{len(suspended)} variants are suspended for breaching a guardrail"
        return ", ".join(
            f"{variant.id} is suspended for breaching the guardrail {' and '.join(variant.breached_goals)}"
            for variant in suspended
        )

    def _describe_lift(self, variant: int) -> str:
        """Return a phrase such as "a lift of +12%", or "" if `variant` has no lift."""
        lift = float(self._lifts[variant])
        if not variant or not math.isfinite(lift):
            return ""
        phrase = f"a lift of {format_lift(lift)}"
        return f"{phrase} (lower is better)" if self._knowledge.reward_sign < 0 else phrase

    def explain_linking(self, variant: int) -> str:
        reason = f"{self._ids[variant]} leads, and conversions from people's other devices could explain that"
        return self._build_sentence(_NOT_IN_SIGHT, reason)

    def _build_sentence(self, advice: str, reason: str) -> str:
        if (serving := self._knowledge.design.serving) is None:
            return f"{advice}: {reason}."
        if advice.startswith("Wait"):
            advice = "There is no verdict"
        return f"{advice}: {reason}; the experiment is stopped, and everyone gets {self._ids[serving]}."


def _describe_objection(goal: str, assessment: Assessment) -> str:
    if assessment.status == "breached":
        return f"it breaches the guardrail {goal}"
    if assessment.depends_on_one_client:
        return f"one client address reports harm to the guardrail {goal}, so check whether that is real"
    if assessment.closes_at:
        return f"the guardrail {goal} is waiting for its window to close"
    return f"the guardrail {goal} has not yet shown that its harm is within the tolerance"


def _describe_wait(days: float | None) -> str:
    return _NOT_IN_SIGHT if days is None else f"Wait {format_days(days)}"
