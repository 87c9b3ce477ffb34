"""The aggregates of an experiment's events: the learner's evidence, and counters for everything else."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from banditd import limits
from banditd.database.results import VariantStatsRow, WriteSchedule
from banditd.domain.deltas import DecisionGroup, ResultDelta, RevenueChange, RewardChange
from banditd.domain.experiment import Experiment
from banditd.domain.goals import ORDERS_GOAL
from banditd.domain.health import add_deltas_to_activity
from banditd.domain.imports import backdate_imported_rewards
from banditd.domain.revenue import Revenue, RevenueCounters, check_exchange_rates
from banditd.domain.stats import Stats
from banditd.learning.analysis.report import GoalStats, Report
from banditd.learning.goals.clients import ClientCounts
from banditd.learning.health.activity import Activity
from banditd.learning.learner import Learner
from banditd.learning.totals import Floats

OVERFLOW_GOAL = "(other)"
"""The name under which undeclared goals are counted once there are `limits.MAX_GOALS`."""
REPORTED_STATUSES = ("counted", "duplicate", "unmatched", "expired", "rejected", "unconverted")


class RewardCounters(BaseModel):
    """Stored as JSON in the `tally` columns."""

    outcomes: Counter[str] = Counter()
    """The number of rewards with each status."""
    goals: dict[str, dict[int, tuple[int, float]]] = {}
    """(conversions, reward sum) of each secondary goal, by variant index."""
    revenue: dict[str, RevenueCounters] = {}
    """By goal."""
    activity: Activity = Activity()
    clients: ClientCounts = ClientCounts()


class Aggregates:
    def __init__(
        self, experiment: Experiment, evidence: bytes | None = None, counters_json: str = "{}"
    ) -> None:
        self.experiment = experiment
        self.learner = Learner(experiment.build_design(), experiment.policy, evidence)
        self.load_counters(counters_json)
        self.goal_cpu_seconds = 0.0
        """The part of the last `build_stats` that the secondary goals took."""
        self._has_evidence = evidence is not None

    def load_counters(self, counters_json: str) -> None:
        self.counters = RewardCounters.model_validate_json(counters_json)
        self.learner.activity, self.learner.clients = self.counters.activity, self.counters.clients

    def list_rewarded_goals(self) -> list[str]:
        return [goal for goal in self.counters.goals if goal != OVERFLOW_GOAL]

    def list_missing_goals(self) -> list[str]:
        """Return the secondary goals whose evidence must be rebuilt from the events."""
        return self.learner.goals.list_missing_ids(self.list_rewarded_goals())

    def add_deltas(self, deltas: Iterable[ResultDelta]) -> None:
        decision_groups: list[DecisionGroup] = []
        primary_changes: list[RewardChange] = []
        goal_changes: dict[str | None, list[RewardChange]] = defaultdict(list)
        rankings: list[tuple[float, list[int]]] = []
        created_at = self.experiment.created_at.timestamp()
        deltas = [backdate_imported_rewards(delta, created_at) for delta in deltas]
        add_deltas_to_activity(self.counters.activity, self.experiment, deltas)
        retracted: list[ResultDelta] = []
        for delta in deltas:
            retracted += delta.get("retracted", ())
            decision_groups += delta.get("decisions", ())
            rankings += delta.get("rankings", ())
            for goal, changes in delta.get("rewards", {}).items():
                if goal == self.experiment.reward.goal:
                    primary_changes += changes
                elif goal != ORDERS_GOAL:
                    goal_changes[goal] += changes
            if refunds := delta.get("refunds"):
                goal_changes[None] += refunds
            for client_event in delta.get("clients", ()):
                self.counters.clients.add_events(*client_event)
            for status, count in delta.get("outcomes", {}).items():
                # While no unit is enrolled, unmatched rewards are expected, and are not counted.
                if status != "unmatched" or self.experiment.state == "running":
                    self.counters.outcomes[status] += count
        if decision_groups:
            decided_at, variants, segments, *values = _to_columns(decision_groups, column_count=6)
            self.learner.add_decisions(decided_at, variants, self._clamp_segments(segments), *values)
        if primary_changes:
            decided_at, received_at, variants, segments, *values, _ = _to_columns(
                primary_changes, column_count=9
            )
            self.learner.add_rewards(
                decided_at, received_at, variants, self._clamp_segments(segments), *values
            )
        for goal_id, changes in goal_changes.items():
            if goal_id is not None:
                self._add_secondary_rewards(goal_id, changes)
            decided_at, received_at, variants, segments, *values, _, occurred_at = _to_columns(changes, 9)
            segments = self._clamp_segments(segments)
            self.learner.add_goal_rewards(
                goal_id, decided_at, received_at, variants, segments, *values, occurred_at=occurred_at
            )
        for delta in deltas:
            for goal, revenue_changes in delta.get("revenue", {}).items():
                self._add_revenue_changes(goal, revenue_changes)
        if rankings:
            self.learner.add_rankings([at for at, _ in rankings], [ranking for _, ranking in rankings])
        if retracted:
            self._subtract_deltas(retracted)
        self._has_evidence |= bool(decision_groups or primary_changes or goal_changes or rankings)

    def serialize_evidence(self) -> bytes | None:
        """Return None before the first event, while the settings that shape the evidence can still change."""
        return self.learner.serialize() if self._has_evidence else None

    def serialize_counters(self) -> str:
        return self.counters.model_dump_json()

    def build_variant_rows(self) -> list[VariantStatsRow]:
        totals = self.learner.totals
        columns = totals.count, totals.conversions, totals.reward_sum, totals.q
        return [
            VariantStatsRow(variant.id, int(count), int(conversions), float(reward_sum), float(q))
            for variant, count, conversions, reward_sum, q in zip(
                self.experiment.variants, *columns, strict=True
            )
        ]

    def build_stats(self, now: float) -> Stats:
        experiment = self.experiment
        report = self.learner.build_report(now)
        started_at = time.thread_time()
        goals = self._build_goal_stats(report, now)
        self.goal_cpu_seconds = time.thread_time() - started_at
        revenue = self._build_revenue(report, goals)
        health = list(report.health)
        for goal, goal_revenue in revenue.items():
            health += check_exchange_rates(goal_revenue, is_primary_goal=goal == experiment.reward.goal)
        imported_at = self.counters.activity.imported_at
        return Stats(
            **dict(report) | {"health": health, "goals": goals},
            revenue=revenue,
            experiment=experiment.id,
            run=experiment.run,
            superseded_at=experiment.superseded_at,
            state=experiment.state,
            policy=experiment.policy.type,
            outcomes={status: self.counters.outcomes[status] for status in REPORTED_STATUSES},
            imported_at=datetime.fromtimestamp(imported_at, UTC) if imported_at else None,
            updated_at=datetime.fromtimestamp(now, UTC),
        )

    def _subtract_deltas(self, deltas: list[ResultDelta]) -> None:
        removed = Aggregates(self.experiment)
        removed.add_deltas(deltas)
        self.learner.subtract_evidence(removed.learner)
        for delta in deltas:
            for goal, changes in delta.get("rewards", {}).items():
                if goal not in (self.experiment.reward.goal, ORDERS_GOAL):
                    self._add_secondary_rewards(goal, changes, sign=-1)
            for goal, revenue_changes in delta.get("revenue", {}).items():
                self._add_revenue_changes(goal, revenue_changes, sign=-1)

    def convert_goal(self, goal: str, currency: str, rate: float) -> None:
        """Multiply all of a goal's amounts by `rate`, which converts them to `currency`."""
        if goal == self.experiment.reward.goal:
            self.learner.scale_rewards(rate)
        elif evidence := self.learner.goals.find_evidence(goal):
            evidence.scale_rewards(rate)
        for by_variant in (self.counters.goals.get(goal, {}), self.counters.revenue[goal].variants):
            by_variant.update(
                {index: (count, amount * rate) for index, (count, amount) in by_variant.items()}
            )
        self.counters.revenue[goal].currency = currency

    def _build_goal_stats(self, report: Report, now: float) -> dict[str, dict[str, GoalStats]]:
        """Return the analysis of each goal. Its counters are exact even where its evidence is incomplete."""
        settings, analysed, goals = self.experiment.reward, self.learner.analyse_goals(now), {}
        for goal in dict.fromkeys((*settings.goal_ids[1:], *sorted(self.counters.goals))):
            by_variant = goals[goal] = analysed.get(goal, {})
            if settings.get_goal_type(goal) != "amount" and self.learner.goals.find_evidence(goal):
                continue  # The counters know nothing of its type and its window.
            for index, variant in enumerate(report.variants):
                conversions, reward_sum = self.counters.goals.get(goal, {}).get(index, (0, 0.0))
                q = reward_sum / max(variant.count, 1)
                counts = {"conversions": conversions, "reward_sum": reward_sum, "q": q}
                by_variant[variant.id] = GoalStats.model_validate(
                    dict(by_variant.get(variant.id, ())) | counts
                )
        return goals

    def _build_revenue(self, report: Report, goals: dict[str, dict[str, GoalStats]]) -> dict[str, Revenue]:
        """Return the revenue of the primary goal if it is an amount, and of each other goal that has a
        currency.
        """
        settings, revenue = self.experiment.reward, {}
        variant_ids = [variant.id for variant in report.variants]
        if settings.type == "amount":
            counters = self.counters.revenue.get(settings.goal) or RevenueCounters()
            net_totals = [variant.reward_sum for variant in report.variants]
            revenue[settings.goal] = counters.build_revenue(variant_ids, net_totals, settings.currency)
        for goal, counters in sorted(self.counters.revenue.items()):
            if counters.currency and goal in goals and settings.get_goal_type(goal) == "amount":
                net_totals = [stats.reward_sum for stats in goals[goal].values()]
                revenue[goal] = counters.build_revenue(variant_ids, net_totals, settings.currency)
        return revenue

    def _add_revenue_changes(self, goal: str, changes: list[RevenueChange], sign: int = 1) -> None:
        if goal == self.experiment.reward.goal or goal in self.counters.goals:  # Not an overflowing goal.
            counters = self.counters.revenue.setdefault(goal, RevenueCounters())
            for change in changes:
                counters.add_change(change, sign)

    def _clamp_segments(self, segments: Floats) -> Floats:
        """Map unknown segments to 0.

        A worker can enrol a unit under a context that has just been replaced.
        """
        return np.where(segments < self.learner.design.segments.count, segments, 0)

    def _add_secondary_rewards(self, goal: str, changes: list[RewardChange], sign: int = 1) -> None:
        goals = self.counters.goals
        has_own_counter = (
            goal in goals or self.experiment.reward.has_goal(goal) or len(goals) < limits.MAX_GOALS
        )
        by_variant = goals.setdefault(goal if has_own_counter else OVERFLOW_GOAL, {})
        for _, _, variant_index, _, total_before, total_after, is_first_conversion, *_ in changes:
            conversions, reward_sum = by_variant.get(variant_index, (0, 0.0))
            by_variant[variant_index] = (
                conversions + sign * is_first_conversion,
                reward_sum + sign * (total_after - (total_before or 0)),
            )


def _to_columns(rows: Sequence[Sequence[float | None]], column_count: int) -> Floats:
    """Return an array by [column, row]. None becomes NaN, and so do missing last elements."""
    padded_rows = [row if len(row) == column_count else (*row, None, None)[:column_count] for row in rows]
    return np.array(padded_rows, np.float64).T


class VersionedAggregates(NamedTuple):
    """An experiment's aggregates, with the version under which they have just been stored."""

    experiment_key: int
    version: int
    aggregates: Aggregates
    schedule: WriteSchedule
    memory_bytes: int
    """An estimate of the memory that `aggregates` takes."""
    has_new_events: bool
