"""An in-memory event history that provides a learner for any point in time."""

import math
from array import array
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from banditd import limits
from banditd.learning.design import Design, Lifespan
from banditd.learning.goals.guardrail import suspend_variants
from banditd.learning.health.activity import Activity
from banditd.learning.learner import Learner
from banditd.learning.policies.base import Policy
from banditd.learning.totals import Floats


class EventLog:
    """An append-only table of floats whose first column is a timestamp.

    Each row is passed to `consume` once, when `deliver_rows` reaches its timestamp. `consume` receives
    an array of shape [column, row].
    """

    def __init__(self, column_count: int, consume: Callable[[Floats], None]) -> None:
        self.buffer = array("d")
        """All rows, flattened."""
        self._column_count = column_count
        self._consume = consume
        self.reset_cursor()

    def reset_cursor(self) -> None:
        """Mark every row as undelivered."""
        self.last_delivered_at = -math.inf
        """The largest timestamp among the delivered rows."""
        self._read_offset = 0
        self._pending_rows = np.empty((0, self._column_count))
        """Rows that were read from the buffer before they were due."""
        self._next_due_at = math.inf

    def deliver_rows(self, until: float, end_offset: int) -> None:
        """Deliver the undelivered rows of `buffer[:end_offset]` whose timestamp is at most `until`."""
        if end_offset == self._read_offset and until < self._next_due_at:
            return
        rows = np.frombuffer(self.buffer[self._read_offset : end_offset]).reshape(-1, self._column_count)
        self._read_offset = end_offset
        if len(self._pending_rows):
            rows = np.concatenate((self._pending_rows, rows))
        timestamps = rows[:, 0]
        max_timestamp = timestamps.max()
        self._pending_rows = rows[:0]
        self._next_due_at = math.inf
        if max_timestamp > until:
            is_due = timestamps <= until
            self._pending_rows = rows[~is_due]
            self._next_due_at = self._pending_rows[:, 0].min()
            rows = rows[is_due]
            max_timestamp = rows[:, 0].max(initial=-math.inf)
        self.last_delivered_at = max(self.last_delivered_at, max_timestamp)
        self._consume(rows.T)


class History:
    """Stores events, and keeps one learner synchronized with the requested time.

    Recording an event only appends it to a log. Requesting a later time passes the new events to the
    learner. Requesting an earlier time rebuilds the learner by replaying the logs.
    """

    def __init__(self, design: Design, policy: Policy) -> None:
        self.design = design
        self._decision_counts: defaultdict[tuple[int, int], int] = defaultdict(int)
        """By (variant index, segment index)."""
        self._reward_counts: defaultdict[tuple[int, int, int | None], int] = defaultdict(int)
        """By the same key and the index of a secondary goal, or None for the primary one."""
        self._control_probabilities: defaultdict[tuple[int, int], tuple[array[float], array[float]]] = (
            defaultdict(lambda: (array("d"), array("d")))
        )
        """By (variant index, segment index), the sorted decision times and the control's probabilities."""
        self._policy = policy
        self._decision_log = EventLog(6, self._apply_decisions)
        self._reward_log = EventLog(7, self._apply_rewards)
        self._learner = Learner(design, policy)
        self._ranking_log = EventLog(2, self._apply_rankings)
        self._goal_log = EventLog(7, self._apply_goal_rewards)
        self._logs = (self._decision_log, self._reward_log, self._ranking_log, self._goal_log)
        self._rankings: list[Sequence[int]] = []
        """Rankings vary in length, so the ranking log stores indexes into this list."""
        self._memory_updates: list[tuple[float, list[int]]] = []
        """The time and the log offsets of each change to the policy's memory, for a replay to repeat."""
        self._replay_events(design.started_at)

    def add_decisions(
        self,
        at: float,
        variant: int,
        segment: int,
        probability: float,
        count: int,
        control_probability: float,
    ) -> None:
        self._decision_log.buffer.fromlist([at, variant, segment, probability, count, control_probability])
        times, control_probabilities = self._control_probabilities[variant, segment]
        index = bisect(times, at) if times and at < times[-1] else len(times)
        times.insert(index, at)
        control_probabilities.insert(index, control_probability)
        self._decision_counts[variant, segment] += count

    def count_unrewarded(self, variant: int, segment: int, goal_index: int | None) -> int:
        """Return the number of decisions that have no recorded reward for a goal."""
        return self._decision_counts[variant, segment] - self._reward_counts[variant, segment, goal_index]

    def add_rewards(
        self,
        decision_times: Sequence[float],
        received_times: Sequence[float],
        variant: int,
        segment: int,
        values: Sequence[float],
        goal_index: int | None = None,
    ) -> None:
        """Append one reward per value. `decision_times` and `received_times` have one entry per value."""
        self._reward_counts[variant, segment, goal_index] += len(values)
        append_row = (self._reward_log if goal_index is None else self._goal_log).buffer.fromlist
        times, control_probabilities = self._control_probabilities[variant, segment]
        for index, value in enumerate(values):
            decided_at, received_at = decision_times[index], received_times[index]
            # With clock skew a reward can precede its decision, but the learner needs the decision first.
            due_at = received_at if received_at > decided_at else decided_at
            # A reward does not identify its decision, so the latest one up to `decided_at` is assumed.
            control_probability = control_probabilities[max(bisect(times, decided_at) - 1, 0)]
            last_column = control_probability if goal_index is None else goal_index
            append_row([due_at, decided_at, received_at, variant, segment, value, last_column])

    def add_ranking(self, at: float, ranking: Sequence[int]) -> None:
        self._ranking_log.buffer.extend((at, len(self._rankings)))
        self._rankings.append(ranking)

    def set_variants(self, variants: Sequence[Lifespan]) -> None:
        self.design = replace(self.design, variants=tuple(variants))
        self._replay_events(max(self.design.started_at, self._get_last_delivered_time()))

    def get_learner(self, at: float) -> Learner:
        """Return a learner that has received every event up to `at`, and no later event.

        A variant that breaches a guardrail by then is suspended from `at`.
        """
        learner = self._synchronize_learner(at)
        if not (self.design.guardrails and (breaches := learner.find_breaches(at))):
            return learner
        self.set_variants(suspend_variants(self.design.variants, breaches, at))
        return self._synchronize_learner(at)

    def _synchronize_learner(self, at: float) -> Learner:
        if at < max(self._get_last_delivered_time(), self._design_valid_from):
            self._replay_events(at)
        self._deliver_events(at, self._get_log_offsets())
        return self._learner

    def update_policy_memory(self, at: float) -> Learner:
        """Permanently update the policy's memory with the events up to `at`, and return the learner."""
        learner = self.get_learner(at)
        previous_memory = learner.memory
        learner.update_policy_memory(at)
        if learner.memory != previous_memory:
            self._memory_updates.append((at, self._get_log_offsets()))
        return learner

    def _get_last_delivered_time(self) -> float:
        return max(log.last_delivered_at for log in self._logs)

    def _get_log_offsets(self) -> list[int]:
        return [len(log.buffer) for log in self._logs]

    def _replay_events(self, until: float) -> None:
        """Create an empty learner, and repeat the memory updates up to `until` on their original events."""
        self._activity = Activity()
        for log in self._logs:
            log.reset_cursor()
        self._first_skipped_update_at = math.inf
        self._rebuild_learner(-math.inf, None)
        for at, log_offsets in self._memory_updates:
            if at > until:
                self._first_skipped_update_at = at
                break
            self._deliver_events(at, log_offsets)
            self._learner.update_policy_memory(at)

    def _deliver_events(self, at: float, log_offsets: list[int]) -> None:
        """Pass the learner the events up to `at`, reading each log only as far as its offset."""
        if at >= self._first_skipped_update_at:
            self._replay_events(at)
        if at >= self._design_valid_until:
            self._rebuild_learner(at, self._learner.serialize())
        for log, end_offset in zip(self._logs, log_offsets, strict=True):
            log.deliver_rows(at, end_offset)

    def _rebuild_learner(self, at: float, serialized_evidence: bytes | None) -> None:
        """Replace the learner with one that has the variants as of `at`, and `serialized_evidence`."""
        variants = []
        change_times = []
        for variant in self.design.variants:
            change_times.append(variant.added_at)
            change_times += (time for time in (variant.retired_at, variant.suspended_at) if time is not None)
            if variant.added_at <= at:
                variants.append(_get_state_at(variant, at))
        self._design_valid_from = max(time for time in change_times if time <= at)
        self._design_valid_until = min((time for time in change_times if time > at), default=math.inf)
        design = replace(self.design, variants=tuple(variants))
        conclusion = self._learner.conclusion
        self._learner = Learner(design, self._policy, serialized_evidence)
        self._learner.activity = self._activity
        self._learner.conclusion = conclusion

    def _apply_decisions(self, columns: Floats) -> None:
        self._learner.add_decisions(*columns)

    def _apply_rewards(self, columns: Floats) -> None:
        """Pass the rewards inside their window to the learner, and all of them to the activity."""
        _, decided_at, received_at = columns[:3]
        is_unmatched = received_at < decided_at - limits.MAX_CLOCK_SKEW_SECONDS
        is_expired = received_at > decided_at + self.design.objective.window
        counted_columns = columns.compress(~(is_unmatched | is_expired), axis=1)
        _, decided_at, received_at, variants, segments, values, control_probabilities = counted_columns
        self._activity.add_rewards(decided_at, received_at, values)
        if len(values) < columns.shape[1]:
            self._add_uncounted_rewards(columns[2, is_unmatched], columns[:, is_expired & (columns[5] != 0)])
        # NaN means that the decision had no earlier reward.
        old_values = np.full(len(values), np.nan)
        self._learner.add_rewards(
            decided_at, received_at, variants, segments, old_values, values, values > 0, control_probabilities
        )

    def _apply_goal_rewards(self, columns: Floats) -> None:
        lags = columns[2] - columns[1]
        for index, goal in enumerate(self.design.goals):
            is_counted = (
                (columns[6] == index) & (lags >= -limits.MAX_CLOCK_SKEW_SECONDS) & (lags <= goal.window)
            )
            if is_counted.any():
                *fields, values, _ = columns[1:, is_counted]
                goal_id = None if goal.type == "refund" else goal.id
                self._learner.add_goal_rewards(goal_id, *fields, np.nan, values, values > 0)

    def _add_uncounted_rewards(self, unmatched_times: Floats, expired_columns: Floats) -> None:
        _, decided_at, received_at, variants = expired_columns[:4]
        lags_in_windows = (received_at - decided_at) / self.design.objective.window
        self._activity.add_expired_rewards(received_at, variants, lags_in_windows)
        self._activity.add_timed_events("unmatched_unexpected", unmatched_times)

    def _apply_rankings(self, columns: Floats) -> None:
        timestamps, ranking_indexes = columns
        self._learner.add_rankings(timestamps, [self._rankings[int(index)] for index in ranking_indexes])


def _get_state_at(variant: Lifespan, at: float) -> Lifespan:
    """Return the variant without a retirement or a suspension that is later than `at`."""
    if variant.retired_at is not None and variant.retired_at > at:
        variant = replace(variant, retired_at=None)
    if variant.suspended_at is not None and variant.suspended_at > at:
        variant = replace(variant, suspended_at=None, breached_goals=())
    return variant
