"""The recent activity of an experiment: the events that its health checks read and its evidence lacks."""

from collections import Counter
from collections.abc import Iterable
from typing import Literal

import numpy as np
from pydantic import BaseModel

from banditd.learning.health.link_activity import LinkActivity
from banditd.learning.totals import Floats
from banditd.time_units import DAY_SECONDS

SignalCode = Literal[
    "counted",
    "rejected_rewards",
    "rejected_browser_rewards",
    "expired_rewards",
    "unmatched",
    "unmatched_unexpected",
    "zero_value",
    "declared_goal",
    "undeclared_goal",
    "unknown_goal",
    "hidden_experiment",
    "invalid_unit",
    "dominant_client",
    "webhook_accepted",
    "webhook_bad_signature",
    "webhook_missing_unit",
    "webhook_unusable",
    "segment_rejected",
]
"""The kinds of event. A code raises a warning of the same name if `signal_rules.RULES` has a rule for it."""

type SignalRecord = tuple[SignalCode, str, int, float, float]
"""(code, detail, number of events, Unix time of the first, Unix time of the last)"""

RETENTION_DAYS = 7
MAX_DETAILS = 3
IMMEDIATE_SECONDS = 60
"""A shorter delay, of a reward or between two rewards, is treated as none."""
LAG_BUCKETS_PER_DOUBLING = 2


class SignalHistory(BaseModel):
    """The events of one code."""

    daily_counts: dict[int, int] = {}
    """By days since the Unix epoch, for the last `RETENTION_DAYS`."""
    details: dict[str, int] = {}
    """The number of events with each of at most `MAX_DETAILS` details."""
    first_at: float
    last_at: float
    total_count: int = 0
    count_since_reward: int = 0
    """The events since the last nonzero reward."""
    count_since_success: int = 0
    """The consecutive events since the last one of the success code."""
    success_count_since_last: int = 0
    """The events of the success code since `last_at`."""
    episode_success_count: int = 0
    """The events of the success code between `first_at` and `last_at`."""

    @property
    def most_frequent_detail(self) -> str:
        return max(self.details, key=self.details.__getitem__, default="")

    def count_since(self, first_day: int) -> int:
        return sum(count for day, count in self.daily_counts.items() if day >= first_day)

    def add_events(self, detail: str, count: int, at: float) -> None:
        day = int(at // DAY_SECONDS)
        self.daily_counts[day] = self.daily_counts.get(day, 0) + count
        self.total_count += count
        self.last_at = max(self.last_at, at)
        if detail:
            if detail not in self.details and len(self.details) >= MAX_DETAILS:
                del self.details[min(self.details, key=self.details.__getitem__)]
            self.details[detail] = self.details.get(detail, 0) + count

    def has_recovered(self, now: float) -> bool:
        """Return whether so many successes have followed that the earlier failure rate is ruled out."""
        # Workers buffer failures for a part of the episode's duration, so a shorter silence proves nothing.
        if now - self.last_at < min((self.last_at - self.first_at) / 2, 2 * IMMEDIATE_SECONDS):
            return False
        failure_share = self.total_count / (self.total_count + self.episode_success_count)
        return self.success_count_since_last >= max(10, 8 / failure_share)


SUCCESS_CODES: dict[str, SignalCode] = {
    "rejected_rewards": "counted",
    "rejected_browser_rewards": "counted",
    "expired_rewards": "counted",
    "webhook_bad_signature": "webhook_accepted",
    "webhook_missing_unit": "webhook_accepted",
    "webhook_unusable": "webhook_accepted",
}
"""For a code that is a failure, the code of the same operation when it succeeds."""


class Activity(BaseModel):
    """Its size is bounded, and it is stored as JSON with the reward counters."""

    signals: dict[str, SignalHistory] = {}
    last_reward_at: float | None = None
    """When the last nonzero reward of the primary goal was received."""
    longest_gap_seconds: float = 0
    """The longest recent interval between two such rewards."""
    longest_gap_ended_at: float = 0
    reward_lags: Counter[int] = Counter()
    """Those rewards by ⌈log₂(lag / IMMEDIATE_SECONDS)⌉, where the lag is the time since the decision."""
    expired_lags: Counter[int] = Counter()
    """Expired first rewards by ⌈LAG_BUCKETS_PER_DOUBLING · log₂(lag / window)⌉."""
    expired_by_variant: Counter[int] = Counter()
    suspect_conversions: Counter[str] = Counter()
    """By variant id, the conversions of clients that converted implausibly often."""
    links: LinkActivity = LinkActivity()
    imported_at: float = 0
    """When a decision, or a reward from before the experiment's creation, was last imported."""

    def add_rewards(self, decided_at: Floats, received_at: Floats, values: Floats) -> None:
        """Add counted rewards of the primary goal. Refunds are not rewards."""
        is_nonzero = values != 0
        if is_nonzero.any():
            self._add_nonzero_rewards(decided_at[is_nonzero], received_at[is_nonzero])
        is_later_zero = ~is_nonzero & (received_at >= (self.last_reward_at or 0))
        self.add_timed_events("zero_value", received_at[is_later_zero])
        self.add_timed_events("counted", received_at)

    def add_expired_rewards(self, received_at: Floats, variants: Floats, lags_in_windows: Floats) -> None:
        """Add rewards that would have been their decision's first. A lag is a multiple of the window."""
        self.expired_by_variant.update(variants.astype(int).tolist())
        buckets = np.ceil(LAG_BUCKETS_PER_DOUBLING * np.log2(lags_in_windows)).clip(1, 60)
        self.expired_lags.update(buckets.astype(int).tolist())
        self.add_timed_events("expired_rewards", received_at)

    def add_signals(self, records: Iterable[SignalRecord]) -> None:
        for code, detail, count, first_at, last_at in sorted(records, key=lambda record: record[4]):
            history = self.signals.get(code)
            if history is None or (code != "expired_rewards" and history.has_recovered(first_at)):
                history = self.signals[code] = SignalHistory(first_at=first_at, last_at=last_at)
            history.add_events(detail, count, last_at)
            if last_at >= (self.last_reward_at or 0):
                history.count_since_reward += count
            if code == "dominant_client":
                self.suspect_conversions[detail] += count
            if code in SUCCESS_CODES:
                history.episode_success_count += history.success_count_since_last
                history.success_count_since_last = 0
                success = self.signals.get(SUCCESS_CODES[code])
                is_interleaved = success is not None and success.last_at > first_at
                history.count_since_success = 0 if is_interleaved else history.count_since_success + count
            for failure_code, failure in self.signals.items():
                if SUCCESS_CODES.get(failure_code) == code:
                    failure.count_since_success = 0
                    if first_at > failure.last_at:
                        failure.success_count_since_last += count
                    else:
                        failure.episode_success_count += count

    def add_timed_events(self, code: SignalCode, times: Floats) -> None:
        """Add one record for each day in `times`."""
        days = times // DAY_SECONDS
        for day in sorted(set(days.tolist())):
            same_day = times[days == day]
            self.add_signals([(code, "", len(same_day), float(same_day.min()), float(same_day.max()))])

    def discard_old_signals(self, now: float) -> None:
        first_day = int(now // DAY_SECONDS) - RETENTION_DAYS
        for code, history in list(self.signals.items()):
            history.daily_counts = {day: n for day, n in history.daily_counts.items() if day >= first_day}
            if not history.daily_counts:
                del self.signals[code]

    def compute_arrived_share(self, ages: Floats) -> Floats:
        """Return the share of rewards that has arrived by each decision age, from the observed lags."""
        buckets = sorted(self.reward_lags)
        edges = [0 if bucket == 0 else IMMEDIATE_SECONDS * 2.0**bucket for bucket in buckets]
        counts = np.cumsum([0, *(self.reward_lags[bucket] for bucket in buckets)])
        shares: Floats = counts[np.searchsorted(edges, np.maximum(ages, 0), "right")] / max(counts[-1], 1)
        return shares

    def _add_nonzero_rewards(self, decided_at: Floats, received_at: Floats) -> None:
        lags = np.maximum((received_at - decided_at) / IMMEDIATE_SECONDS, 1)
        self.reward_lags.update(np.ceil(np.log2(lags)).clip(0, 30).astype(int).tolist())
        previous_at = self.last_reward_at or float(max(decided_at.min(), 0))
        times = np.sort(np.append(received_at[received_at > previous_at], previous_at))
        if len(times) > 1:
            gaps = np.diff(times)
            is_outdated = times[-1] - self.longest_gap_ended_at > (RETENTION_DAYS + 1) * DAY_SECONDS
            if gaps.max() > self.longest_gap_seconds:
                self.longest_gap_seconds = float(gaps.max())
                self.longest_gap_ended_at = float(times[gaps.argmax() + 1])
            elif is_outdated:  # Halve it, so that one outage does not delay the detection of all later ones.
                self.longest_gap_seconds /= 2
                self.longest_gap_ended_at = float(times[-1])
        self.last_reward_at = float(times[-1])
        for history in self.signals.values():
            if history.last_at <= self.last_reward_at:
                history.count_since_reward = 0
