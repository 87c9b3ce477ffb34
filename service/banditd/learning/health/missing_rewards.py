"""Detect that no reward counts although rewards are due, and name the cause.

While rewards do count, nothing else that arrives is a fault: a site-wide checkout reports buyers who were
never enrolled, and a page reports other goals.
"""

import math
from typing import NamedTuple

import numpy as np

from banditd.learning.analysis.report import HealthCheck, HealthCode
from banditd.learning.evidence.periods import sum_by_period, sum_by_variant
from banditd.learning.health.activity import IMMEDIATE_SECONDS, Activity
from banditd.learning.health.impact import can_lost_rewards_change_leader
from banditd.learning.knowledge import Knowledge
from banditd.time_units import DAY_SECONDS

MIN_SILENCE_SURPRISAL = 18.0
"""−ln of the probability that no event occurs by chance. It leaves room for rates that vary over time."""
MAX_PROMPT_WINDOW_SECONDS = 7 * DAY_SECONDS
"""With a longer window, the first reward is not expected soon after the first decisions."""
MIN_CAUSE_COUNT = 20
MIN_UNEXPECTED_MISMATCH_COUNT = 10
MIN_EXPLICIT_ZEROS = 200
"""For a caller that reports a 0 for most units, the number of zeros that no other value is among."""


class _Threshold(NamedTuple):
    """When the first reward is due: after either number of decisions."""

    mature_count: int
    """Decisions weighted by the squared elapsed fraction of their window."""
    decision_count: int
    """Decisions of any age, if the window is at most `MAX_PROMPT_WINDOW_SECONDS`."""


_DUE_WITHOUT_CAUSE = _Threshold(500, 3_000)
_DUE_WITH_CAUSE = _Threshold(200, 400)
"""It applies if something else arrives that would explain the silence."""


class _Silence(NamedTuple):
    description: str
    expected_count: float
    """The number of rewards that are missing, or 0 if none has ever arrived."""
    is_conclusive: bool
    """Whether it is a fault even if nothing else arrives."""
    is_suspicious: bool
    """Whether it is a fault if rewards for another goal arrive."""
    is_overdue: bool
    """Whether it is a fault if unmatched rewards arrive, which is the norm for a site-wide checkout."""


def check_missing_rewards(knowledge: Knowledge, activity: Activity) -> HealthCheck | None:
    if knowledge.design.serving is not None:
        return None
    totals = knowledge.totals
    has_rewards = totals.conversions.any() or totals.reward_sum.any() or knowledge.evidence.wins.any()
    silence = (
        _measure_later_silence(knowledge, activity) if has_rewards else _measure_initial_silence(knowledge)
    )
    if silence is None:
        return None
    affects_result = not has_rewards or can_lost_rewards_change_leader(knowledge, silence.expected_count)
    code: HealthCode
    if cause := _find_cause(knowledge, activity, silence):
        code, advice = cause
    elif not silence.is_conclusive:
        return None
    elif has_rewards:
        code, advice = "rewards_stopped", "Check the code or the webhook that reports them."
    else:
        code, advice = "no_rewards", "Unless they are very rare, check that they are being reported."
    return HealthCheck(code=code, message=f"{silence.description} {advice}", affects_result=affects_result)


def compute_silence_surprisal(earlier_count: float, expected_count: float) -> float:
    """Return −ln P(no event), for a Poisson count whose rate was estimated from `earlier_count` events."""
    return earlier_count * math.log1p(expected_count / earlier_count) if earlier_count else 0


def _measure_initial_silence(knowledge: Knowledge) -> _Silence:
    periods, window = knowledge.periods, knowledge.design.objective.window
    elapsed_fraction = ((knowledge.now - periods.mean_time) / window).clip(0, 1)
    mature_count = float((periods.decision_count * elapsed_fraction**2).sum())
    prompt_count = knowledge.decisions if window <= MAX_PROMPT_WINDOW_SECONDS else 0
    is_conclusive, is_suspicious = (
        mature_count >= threshold.mature_count or prompt_count >= threshold.decision_count
        for threshold in (_DUE_WITHOUT_CAUSE, _DUE_WITH_CAUSE)
    )
    is_overdue = is_conclusive or mature_count >= _DUE_WITH_CAUSE.mature_count
    description = f"None of {knowledge.decisions:,} decisions has earned a {_get_event_name(knowledge)}."
    if not knowledge.decisions:
        description = "No decision has been recorded."
    return _Silence(description, 0, is_conclusive, is_suspicious, is_overdue)


def _measure_later_silence(knowledge: Knowledge, activity: Activity) -> _Silence | None:
    last_reward_at, periods = activity.last_reward_at, knowledge.periods
    if last_reward_at is None:
        return None
    # Rewards that are uploaded in batches, or that pause every night, have had such a gap before.
    longest_gap = activity.longest_gap_seconds
    if longest_gap > IMMEDIATE_SECONDS and knowledge.now - last_reward_at < 2 * longest_gap:
        return None
    later_counts = periods.decision_count * (periods.start > last_reward_at)[:, None, None]
    later_count = sum_by_period(later_counts).sum()
    reward_count = max(activity.reward_lags.total(), 1)
    rate = reward_count / max(knowledge.decisions - later_count, 1)
    if knowledge.effect_sign < 0:
        # A policy that minimizes conversions moves the traffic to the variants that have few or none.
        earlier_counts = np.maximum(knowledge.totals.count - sum_by_variant(later_counts), 1)
        later_counts = later_counts * (knowledge.totals.conversions / earlier_counts / rate)[:, None]
    arrived_shares = activity.compute_arrived_share(knowledge.now - periods.mean_time)
    expected_count = rate * float(np.sum(later_counts * arrived_shares))
    if compute_silence_surprisal(reward_count, expected_count) < MIN_SILENCE_SURPRISAL:
        return None
    description = (
        f"No {_get_event_name(knowledge)} has been earned during the last {later_count:,.0f} decisions, "
        f"although about {expected_count:,.0f} were expected."
    )
    return _Silence(description, expected_count, True, True, True)


def _find_cause(knowledge: Knowledge, activity: Activity, silence: _Silence) -> tuple[HealthCode, str] | None:
    """Return the code and the advice for what has arrived in place of the rewards, if it explains them."""

    def count_events(code: str) -> int:
        history = activity.signals.get(code)
        count = history.count_since_reward if history else 0
        # Units outside the traffic share also send rewards, and those can never match.
        share = knowledge.design.traffic if code.startswith("unmatched") else 1
        min_count = MIN_UNEXPECTED_MISMATCH_COUNT if code == "unmatched_unexpected" else MIN_CAUSE_COUNT
        return count if count * share >= max(min_count, silence.expected_count / 4) else 0

    def describe_goal(code: str) -> tuple[HealthCode, str]:
        goal = activity.signals[code].most_frequent_detail
        return "wrong_goal", (
            f"Meanwhile {count_events(code):,} rewards named another goal, mostly {goal!r}. If that is the "
            "event to optimize, send it with the goal in this experiment's reward.goal."
        )

    zero_count = count_events("zero_value")
    # A caller may report a 0 for every unit that did not convert, and a score of 0 is an ordinary value.
    reward_type = knowledge.design.objective.type
    has_explicit_zeros = reward_type == "score" or 2 * zero_count > knowledge.decisions
    if zero_count and (reward_type == "amount" or not has_explicit_zeros or zero_count >= MIN_EXPLICIT_ZEROS):
        return (
            "zero_rewards",
            f"Meanwhile {zero_count:,} rewards had the value 0. Check the value that is sent.",
        )
    if silence.is_suspicious and count_events("undeclared_goal"):
        return describe_goal("undeclared_goal")
    if unmatched_count := count_events("unmatched_unexpected") or (
        silence.is_overdue and count_events("unmatched")
    ):
        return "unmatched_rewards", (
            f"Meanwhile {unmatched_count:,} rewards matched no decision. Check that choose and reward are "
            "given the same id for a unit, and that occurred_at is not before the decision."
        )
    if silence.is_suspicious and count_events("unknown_goal"):
        return describe_goal("unknown_goal")
    if silence.is_conclusive and count_events("declared_goal"):
        return describe_goal("declared_goal")
    return None


def _get_event_name(knowledge: Knowledge) -> str:
    return "ranking" if knowledge.uses_rankings else "reward"
