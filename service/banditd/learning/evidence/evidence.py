"""Accumulate decisions and rewards into additive sufficient statistics of bounded size."""

import math
from typing import Any

import numpy as np

from banditd.learning.design import Design
from banditd.learning.evidence.outliers import SIZE_BUCKET_COUNT, OrderCap, cap_outliers, compute_size_bucket
from banditd.learning.evidence.periods import PeriodStatistics
from banditd.learning.evidence.sparse_table import SparseTable, clear_rounding_errors, mark_run_starts
from banditd.learning.evidence.timeline import Timeline, compute_lag_edges
from banditd.learning.evidence.weighted_sums import WeightedSums, build_weighted_rows, mark_weightable
from banditd.learning.totals import CONVERSIONS, COUNT, FIELD_COUNT, REWARD_SUM, Floats

MIN_PROBABILITY = 1e-9
"""The lower bound on a logged probability, which keeps its inverse finite."""
MAX_BUFFERED_ROWS = 2048
"""The number of decisions and rewards that are buffered before they are moved into the tables."""
MAX_UNMERGED_ROWS_ON_READ = 256
"""Up to this number of unmerged rows, reading them is cheaper than merging the table."""


class Evidence:
    """Exact totals, and four sparse tables of sums by (period, key).

    table       key                                         sums
    decisions   cell = variant × segment count + segment    count, Σ time, count of weightable decisions
    rewards     cell × SIZE_BUCKET_COUNT + size bucket      count and, unless binary, Σ value and Σ value²
    lags        variant × lag bucket count + lag bucket     first conversions, changes, Σ |change|
    weighted    0                                           the fields of `WeightedSums`

    The variant is the most significant part of each key, so adding a variant changes no existing key.
    """

    def __init__(self, design: Design, arrays: list[Floats] | None = None) -> None:
        """`arrays` is the result of `to_arrays`. It can have fewer variants than `design`."""
        self._design = design
        self._reward_type = design.objective.type
        self._lag_edges = compute_lag_edges(design.objective.window)
        self._segment_count = design.segments.count
        self._variant_count = variant_count = len(design.variants)
        self._totals = np.zeros((FIELD_COUNT, variant_count * self._segment_count))
        self.wins = np.zeros((variant_count, variant_count if self._reward_type == "preference" else 0))
        """For rankings, `wins[i, j]` is the weighted count of variant i being ranked above variant j."""
        self._first_time, self._last_time = math.inf, -math.inf
        weighted = np.empty((2 + len(WeightedSums._fields), 0))
        if arrays is None:
            decisions, lags = np.empty((5, 0)), np.empty((3, 0))
            rewards = np.empty((3 if self._reward_type == "binary" else 5, 0))
        else:
            time_range, totals, wins, decisions, rewards, lags = arrays[:6]
            if len(arrays) > 6:
                weighted = arrays[6]
            else:  # Format 1 has no weightable decisions.
                decisions = np.concatenate((decisions, np.zeros((1, decisions.shape[1]))))
            self._first_time, self._last_time = time_range[0].tolist()
            self._totals[:, : totals.shape[1]] = totals
            if wins.size:
                stored_count = math.isqrt(wins.size)
                self.wins[:stored_count, :stored_count] = wins.reshape(stored_count, stored_count)
        self._decisions = SparseTable(decisions)
        self._rewards = SparseTable(rewards)
        self._weighted = SparseTable(weighted)
        # Format 1 stored only first conversions. With no changes on record, only closed periods are tested.
        self._lags = SparseTable(np.concatenate((lags, np.zeros((5 - len(lags), lags.shape[1])))))
        self._decision_buffer: list[Floats] = []
        self._reward_buffer: list[Floats] = []
        self._buffered_row_count = 0

    def add_decisions(self, columns: Floats) -> None:
        """`columns` holds the arguments of `Learner.add_decisions`, in order."""
        _, variant, segment, probability, count, _ = columns
        probability = np.maximum(probability, MIN_PROBABILITY)
        inverse_sum = count / probability
        inverse_variance = inverse_sum / probability - inverse_sum
        self._add_to_totals(
            COUNT, variant, segment, [count, count * probability, inverse_sum, inverse_variance]
        )
        self._decision_buffer.append(columns)
        self._count_buffered_rows(len(count))

    def add_rewards(self, columns: Floats) -> None:
        """`columns` holds the arguments of `Learner.add_rewards`, in order."""
        _, _, variant, segment, old_total, new_total, is_first_conversion, _ = columns
        is_first_reward = np.isnan(old_total)
        reward_delta = np.where(is_first_reward, new_total, new_total - old_total)
        self._add_to_totals(
            CONVERSIONS, variant, segment, [is_first_conversion, is_first_reward, reward_delta]
        )
        self._reward_buffer.append(columns)
        self._count_buffered_rows(len(new_total))

    def subtract(self, other: Evidence) -> None:
        """Remove the decisions and rewards of `other`, which has the same design, as if never added."""
        other._flush_buffers(max_unmerged_rows=MAX_BUFFERED_ROWS)
        self._totals -= other._totals
        clear_rounding_errors(self._totals)
        for table, other_table in zip(self._list_tables(), other._list_tables(), strict=True):
            table.append_rows(np.concatenate((other_table.columns[:2], -other_table.columns[2:])))
        self._flush_buffers(max_unmerged_rows=0)
        for table in self._list_tables():
            table.drop_cancelled_rows(count_column=2 if table is self._decisions else None)
        if not self._decisions.columns.size:
            self._first_time, self._last_time = math.inf, -math.inf

    def scale_rewards(self, factor: float) -> None:
        """Multiply every amount by `factor`. Size buckets move by the nearest whole number of doublings."""
        self._flush_buffers(max_unmerged_rows=0)
        self._totals[REWARD_SUM] *= factor
        _, keys, _, sums, squares = self._rewards.columns
        bucket = keys % SIZE_BUCKET_COUNT
        keys += (bucket + round(math.log2(factor))).clip(0, SIZE_BUCKET_COUNT - 1) - bucket
        weighted = WeightedSums(*self._weighted.columns[2:])
        for column in (sums, weighted.reward_sum, weighted.weighted_control_reward):
            column *= factor
        for column in (squares, weighted.sum_squares):
            column *= factor**2

    @property
    def totals(self) -> Floats:
        """A copy of the exact totals, by [field, variant, segment]."""
        return self._totals.reshape(FIELD_COUNT, self._variant_count, self._segment_count).copy()

    @property
    def time_range(self) -> tuple[float, float]:
        """The times of the earliest and the latest decision, or (∞, −∞) if there is no decision."""
        self._flush_buffers(MAX_UNMERGED_ROWS_ON_READ)
        return self._first_time, self._last_time

    def share_decisions(self, source: Evidence) -> None:
        """Replace the decisions with those of `source`, which has the same variants and segments."""
        self._first_time, self._last_time = source.time_range
        self._decisions = SparseTable(source._decisions.columns)
        self._totals[:CONVERSIONS] = source._totals[:CONVERSIONS]

    def to_arrays(self, *, with_decisions: bool = True) -> list[Floats]:
        """Return the arrays from which the constructor restores this evidence."""
        self._flush_buffers(max_unmerged_rows=0)
        totals, (decisions, *others) = self._totals, (table.columns for table in self._list_tables())
        if not with_decisions:
            totals, decisions = totals.copy(), decisions[:, :0]
            totals[:CONVERSIONS] = 0
        time_range = np.array([[self._first_time, self._last_time]])
        return [time_range, totals, self.wins.reshape(1, -1), decisions, *others]

    def compute_period_statistics(self) -> PeriodStatistics:
        """Convert the sparse tables to dense arrays by period, capping outliers in the rewards."""
        self._flush_buffers(MAX_UNMERGED_ROWS_ON_READ)
        times, cells, counts, time_sums, weightable_counts = self._decisions.columns
        if len(times):
            timeline = Timeline(self._design, self._first_time, self._last_time)
            start = np.sort(timeline.compute_period_start(times))
            start = start[mark_run_starts(start)]
            end = np.minimum(timeline.compute_period_end(start), self._last_time)
        else:
            start = end = np.array([self._design.started_at])

        def to_dense(times: Floats, keys: Floats, keys_per_variant: int, *columns: Floats) -> list[Floats]:
            """Sum each of `columns` into an array by [period, variant, key within the variant]."""
            shape = (len(start), self._variant_count, keys_per_variant)
            period = start[1:].searchsorted(times, "right")
            flat_index = period * (self._variant_count * keys_per_variant) + keys.astype(np.intp)
            flat_arrays = (np.bincount(flat_index, column, math.prod(shape)) for column in columns)
            return [np.asarray(array, float).reshape(shape) for array in flat_arrays]

        decision_count, time_sum, weightable_count = to_dense(
            times, cells, self._segment_count, counts, time_sums, weightable_counts
        )
        mean_time = np.where(
            decision_count > 0, time_sum / np.maximum(decision_count, 1), start[:, None, None]
        )

        times, keys, *sums = self._rewards.columns
        uncapped_ratio, cap = 1.0, OrderCap.create_inactive(0, self._variant_count)
        if self._reward_type == "amount":
            order_count, revenue, revenue_squares = sums
            cell, size_bucket = np.divmod(keys.astype(np.int64), SIZE_BUCKET_COUNT)
            cap = cap_outliers(
                cell // self._segment_count, size_bucket, order_count, revenue, self._variant_count
            )
            capped_revenue = revenue * cap.row_scale
            if capped_revenue.sum() > 0:
                uncapped_ratio = max(1.0, revenue.sum() / capped_revenue.sum())
            sums = [order_count, capped_revenue, revenue_squares * cap.row_scale**2]
        moments = to_dense(times, keys / SIZE_BUCKET_COUNT, self._segment_count, *sums)
        if self._reward_type == "binary":
            # Every counted reward is 1, so the count, Σx and Σx² are equal and only the count is stored.
            reward_count = reward_sum = sum_squares = moments[0]
        else:
            reward_count, reward_sum, sum_squares = moments

        times, keys, *sums = self._weighted.columns
        weighted_sums = WeightedSums(*(array[:, 0, 0] for array in to_dense(times, keys, 1, *sums)))

        times, keys, counts = self._lags.columns[:3]
        (lag_counts,) = to_dense(times, keys, len(self._lag_edges), counts)
        return PeriodStatistics(
            start=start,
            end=end,
            decision_count=decision_count,
            weightable_count=weightable_count,
            weighted_sums=weighted_sums,
            mean_time=mean_time,
            reward_count=reward_count,
            reward_sum=reward_sum,
            sum_squares=sum_squares,
            lag_counts=lag_counts,
            has_delayed_rewards=bool(lag_counts[..., 0].sum() < counts.sum()),
            uncapped_ratio=uncapped_ratio,
            uncapped_ratio_by_variant=cap.uncapped_ratio_by_variant,
            capped_order_count=cap.capped_order_count,
            order_cap=cap.value,
        )

    def _list_tables(self) -> tuple[SparseTable, ...]:
        return self._decisions, self._rewards, self._lags, self._weighted

    def sum_reward_changes(self, before: float) -> Floats:
        """Sum the reward changes, refunds included, of the decisions made `before` a period's start.

        The result is by [count / Σ magnitude, variant, lag bucket].
        """
        self._flush_buffers(MAX_UNMERGED_ROWS_ON_READ)
        _, keys, _, *sums = self._lags.columns.compress(self._lags.columns[0] < before, axis=1)
        size = self._variant_count * len(self._lag_edges)
        flat_arrays = [np.bincount(keys.astype(np.intp), column, size) for column in sums]
        return np.array(flat_arrays, float).reshape(2, self._variant_count, -1)

    def _add_to_totals(self, first_field: int, variant: Floats, segment: Floats, values: list[Any]) -> None:
        """Add the arrays in `values` to consecutive fields of the totals, starting at `first_field`."""
        cell = (variant * self._segment_count + segment).astype(np.intp)
        for field, field_values in enumerate(values, first_field):
            self._totals[field] += np.bincount(cell, field_values, self._totals.shape[1])

    def _count_buffered_rows(self, row_count: int) -> None:
        """Record that `row_count` rows were buffered, and flush the buffers if they are full."""
        self._buffered_row_count += row_count
        if self._buffered_row_count > MAX_BUFFERED_ROWS:
            self._flush_buffers(max_unmerged_rows=MAX_BUFFERED_ROWS)

    def _flush_buffers(self, max_unmerged_rows: int) -> None:
        """Move the buffered rows into the tables, and merge each table that exceeds `max_unmerged_rows`."""
        if self._decision_buffer:
            self._append_decisions(np.concatenate(self._decision_buffer, axis=1))
        if self._reward_buffer:
            self._append_rewards(np.concatenate(self._reward_buffer, axis=1))
        self._decision_buffer, self._reward_buffer, self._buffered_row_count = [], [], 0
        tables = self._list_tables()
        tables_to_merge = [table for table in tables if table.unmerged_row_count > max_unmerged_rows]
        # Periods are undefined until there is a decision.
        if not tables_to_merge or self._first_time > self._last_time:
            return
        timeline = Timeline(self._design, self._first_time, self._last_time)
        cutoff = self._last_time - self._design.objective.window - 2 * timeline.max_width
        for table in tables_to_merge:
            if table in (self._lags, self._weighted):
                # Once a decision's window has closed, neither the delay model nor the gain needs its time.
                # Moving such rows to the first period keeps the table small.
                times = table.columns[0]
                times[times < cutoff] = self._first_time
            table.merge_rows(timeline.compute_period_start)

    def _append_decisions(self, columns: Floats) -> None:
        at, variant, segment, _, count, control_probability = columns.compress(columns[4] > 0, axis=1)
        if len(at):
            self._first_time = min(self._first_time, float(at.min()))
            self._last_time = max(self._last_time, float(at.max()))
            cell = variant * self._segment_count + segment
            weightable_count = count * mark_weightable(control_probability)
            self._decisions.append_rows(np.array([at, cell, count, count * at, weightable_count]))
            if self._reward_type in ("binary", "amount"):
                self._weighted.append_rows(build_weighted_rows(at, variant, control_probability, count))

    def _append_rewards(self, columns: Floats) -> None:
        decided_at, received_at, variant, segment, old_total, new_total, is_first_conversion = columns[:7]
        trial_count = np.isnan(old_total) * float(self._reward_type == "score")
        self._weighted.append_rows(
            build_weighted_rows(
                decided_at, variant, columns[7], trial_count, np.nan_to_num(old_total), new_total
            )
        )
        base_key = (variant * self._segment_count + segment) * SIZE_BUCKET_COUNT
        # The observation is the decision's net total, so a change subtracts the old total and adds the new.
        for sign, total in ((-1.0, old_total), (1.0, new_total)):
            is_counted = ~np.isnan(total) if self._reward_type == "score" else total > 0
            if not is_counted.any():
                continue
            value = total[is_counted]
            key, count = base_key[is_counted], np.full(len(value), sign)
            if self._reward_type == "amount":
                key += compute_size_bucket(value)
            sums = [count] if self._reward_type == "binary" else [count, sign * value, sign * value**2]
            self._rewards.append_rows(np.array([decided_at[is_counted], key, *sums]))
        is_score = self._reward_type == "score"
        magnitude = np.ones(len(new_total)) if is_score else np.abs(new_total - np.nan_to_num(old_total))
        key = variant * len(self._lag_edges) + self._lag_edges[:-1].searchsorted(received_at - decided_at)
        rows = np.array([decided_at, key, is_first_conversion * (not is_score), magnitude > 0, magnitude])
        self._lags.append_rows(rows.compress(rows[2:].any(axis=0), axis=1))
