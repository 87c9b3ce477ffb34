"""The warnings that one kind of signal raises when it is recent and frequent."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from banditd.learning.analysis.report import HealthCheck, HealthCode
from banditd.learning.health.activity import (
    LAG_BUCKETS_PER_DOUBLING,
    RETENTION_DAYS,
    SUCCESS_CODES,
    Activity,
    SignalHistory,
)
from banditd.learning.health.impact import can_adjustment_change_leader, can_lost_rewards_change_leader
from banditd.learning.knowledge import Knowledge
from banditd.time_units import DAY_SECONDS

MIN_LOG_LIKELIHOOD_RATIO = 9.0
"""Of the observed failure share against the tolerated one. It bounds one test's error rate by e⁻⁹."""
MIN_SAMPLE_SIZE = 100
"""A failure share is measured since yesterday, or over more days until it covers this many events."""
MIN_CONSECUTIVE_FAILURES = 15
MIN_EXPIRY_SECONDS = 26 * 3600
"""A warning outlasts its last event by at least this time, so that one from a nightly job stays visible."""
EXPIRED_COVERAGE = 0.9
"""The share of the expired rewards that the suggested window covers."""


def _can_rejections_change_leader(knowledge: Knowledge, activity: Activity) -> bool:
    return can_lost_rewards_change_leader(knowledge, activity.signals["rejected_rewards"].total_count)


def _can_expiries_change_leader(knowledge: Knowledge, activity: Activity) -> bool:
    counts = [activity.expired_by_variant[index] for index in range(len(knowledge.active))]
    return can_adjustment_change_leader(knowledge, np.array(counts, float))


@dataclass(frozen=True)
class SignalRule:
    message: str
    """A template of `count`, `total` (failures and successes), `detail` and `covering_window`."""
    min_count: int = 5
    tolerated_share: float = 0.01
    """For a code in `SUCCESS_CODES`, the share of failures that a correct integration may have."""
    min_share: float = 0.02
    clears_on_success: bool = True
    affects_result: Callable[[Knowledge, Activity], bool] | None = None
    """None means never, which is right for any signal that a stranger can cause."""


RULES: dict[HealthCode, SignalRule] = {
    "rejected_rewards": SignalRule(
        "{count:,} of {total:,} recent rewards were refused ({detail}). Correct and resend them.",
        min_count=3,
        affects_result=_can_rejections_change_leader,
    ),
    "rejected_browser_rewards": SignalRule(
        "{count:,} recent rewards from a browser key were refused ({detail}). If your pages sent them, "
        "correct the pages or the experiment's reward settings."
    ),
    "expired_rewards": SignalRule(
        "{count:,} of {total:,} recent rewards came after their window had closed. A reward.window of "
        "{covering_window} would have covered at least nine in ten of them. Start an experiment with that "
        "window, or send occurred_at if the rewards are only reported late.",
        min_count=10,
        tolerated_share=0.2,
        min_share=1 / 3,
        clears_on_success=False,
        affects_result=_can_expiries_change_leader,
    ),
    "hidden_experiment": SignalRule(
        'A browser key asked for this experiment and was refused, because its visibility is "server" (recent '
        'requests: {count:,}). If your pages use it, set visibility to "browser", which makes its variants '
        "and payloads public.",
        min_count=1,
    ),
    "invalid_unit": SignalRule(
        'A placeholder such as "undefined" or "null" was sent as the unit_id (recent requests: {count:,}). '
        "Those requests got the control and were not recorded. Call choose once the visitor's id is known.",
        min_count=1,
    ),
    "webhook_bad_signature": SignalRule(
        "{count:,} of {total:,} recent webhook deliveries were refused for their signature ({detail}). If "
        "your shop sent them, check the endpoint's signing secret and resend them. Deliveries from anyone "
        "else do no harm."
    ),
    "webhook_missing_unit": SignalRule(
        "{count:,} of {total:,} recent webhook purchases named no unit, and were not counted. {detail}",
        tolerated_share=0.5,
        min_share=0.8,
    ),
    "webhook_unusable": SignalRule(
        "{count:,} of {total:,} recent webhook events could not be used ({detail}). Correct the shop's "
        "integration, and resend them."
    ),
    "segment_rejected": SignalRule(
        "A Segment event was invalid and is not counted ({detail}; recent events: {count:,}). Its batch was "
        "accepted, so the sender saw no error. Find it with `banditd webhooks`, correct it and resend it.",
        min_count=1,
    ),
}


def check_signals(knowledge: Knowledge, activity: Activity) -> Iterator[HealthCheck]:
    for code, rule in RULES.items():
        history = activity.signals.get(code)
        if history is None or not is_recent(history, knowledge.now):
            continue
        if rule.clears_on_success and history.has_recovered(knowledge.now):
            continue
        successes = activity.signals.get(SUCCESS_CODES.get(code, ""))
        count, total = _count_recent_events(history, successes, knowledge.now)
        if rule.clears_on_success and history.count_since_success >= MIN_CONSECUTIVE_FAILURES:
            count = max(count, history.count_since_success)
        elif count < rule.min_count or (
            code in SUCCESS_CODES and not _is_share_excessive(rule, count, total)
        ):
            continue
        message = rule.message.format(
            count=count,
            total=max(total, count),
            detail=history.most_frequent_detail,
            covering_window=_format_covering_window(activity, knowledge.design.objective.window),
        )
        affects_result = rule.affects_result is not None and rule.affects_result(knowledge, activity)
        yield HealthCheck(code=code, message=message, affects_result=affects_result)


def is_recent(history: SignalHistory, now: float) -> bool:
    """Return whether the time since the last event is within five of the mean intervals between events."""
    mean_interval = (history.last_at - history.first_at) / history.total_count
    return now - history.last_at < min(
        max(5 * mean_interval, MIN_EXPIRY_SECONDS), RETENTION_DAYS * DAY_SECONDS
    )


def _count_recent_events(
    history: SignalHistory, successes: SignalHistory | None, now: float
) -> tuple[int, int]:
    """Return the number of recent failures, and of failures and successes together."""
    count = total = 0
    for age_days in range(1, RETENTION_DAYS + 1):
        first_day = int(now // DAY_SECONDS) - age_days
        count = history.count_since(first_day)
        total = count + (successes.count_since(first_day) if successes else 0)
        if total >= MIN_SAMPLE_SIZE:
            break
    return count, total


def _is_share_excessive(rule: SignalRule, count: int, total: int) -> bool:
    share = count / total
    return (
        share >= rule.min_share
        and compute_log_likelihood_ratio(count, total, rule.tolerated_share) >= MIN_LOG_LIKELIHOOD_RATIO
    )


def compute_log_likelihood_ratio(count: float, total: float, expected_share: float) -> float:
    """Return the one-sided binomial log-likelihood ratio of `count` in `total` against `expected_share`."""
    share = min(count / total, 1)
    if share <= expected_share:
        return 0
    remainder = (1 - share) * math.log((1 - share) / (1 - expected_share)) if share < 1 else 0
    return total * (share * math.log(share / expected_share) + remainder)


def _format_covering_window(activity: Activity, window: float) -> str:
    """Return the window that covers `EXPIRED_COVERAGE` of the expired rewards, rounded up to its unit."""
    covered_count = bucket = 0
    for bucket in sorted(activity.expired_lags):
        covered_count += activity.expired_lags[bucket]
        if covered_count >= EXPIRED_COVERAGE * activity.expired_lags.total():
            break
    seconds = window * 2 ** (bucket / LAG_BUCKETS_PER_DOUBLING)
    for unit, unit_seconds in (("days", DAY_SECONDS), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{math.ceil(seconds / unit_seconds):,} {unit}"
    return f"{math.ceil(seconds)} seconds"
