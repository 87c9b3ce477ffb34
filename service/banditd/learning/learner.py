"""The entry point of the package: accumulate an experiment's evidence, and compute weights and reports."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from banditd.learning.analysis.report import GoalStats, Report
from banditd.learning.analysis.report_builder import build_report
from banditd.learning.analysis.verdict import Conclusion
from banditd.learning.design import Design
from banditd.learning.evidence.evidence import Evidence
from banditd.learning.evidence.serialization import deserialize_evidence, serialize_evidence
from banditd.learning.evidence.sparse_table import stack_columns
from banditd.learning.evidence.timeline import compute_lag_edges
from banditd.learning.goals.analysis import analyse_goals
from banditd.learning.goals.clients import ClientCounts
from banditd.learning.goals.goal_set import GoalSet
from banditd.learning.goals.guardrail import GuardrailResult, assess_guardrail
from banditd.learning.health.activity import Activity
from banditd.learning.health.impact import is_leader_suspect
from banditd.learning.knowledge import Knowledge
from banditd.learning.model.bradley_terry import add_pairwise_wins
from banditd.learning.policies.base import Memory, Policy
from banditd.learning.totals import Floats, Totals


class Learner:
    """Holds the evidence and the policy memory of one experiment.

    Evidence can be added in any order and in batches of any size. It is not validated here: callers must do
    that. Times are Unix seconds. Variants and segments are indexes.
    """

    def __init__(self, design: Design, policy: Policy, stored: bytes | None = None) -> None:
        """`stored` is the result of `serialize`. Its policy memory is dropped if the policy type differs."""
        self.design = design
        self.policy = policy
        self.activity = Activity()
        """The input of the health checks. The caller updates and stores it."""
        self.clients = ClientCounts()
        """Which clients have reported the secondary goals. The caller updates and stores it."""
        self.conclusion: Conclusion | None = None
        """The advice of the last report, which the next one holds to. `serialize` does not include it."""
        self._active = np.array([variant.is_active for variant in design.variants])
        header, arrays = deserialize_evidence(stored) if stored else ({}, None)
        self._evidence = Evidence(design, arrays)
        self.goals = GoalSet(design, self._evidence)
        if stored:
            self.goals.load_stored(header.get("goals"), stored)
        is_same_policy = header.get("policy") == policy.type
        self._memory: Memory = header["memory"] if is_same_policy else {}
        self._is_memory_stale: bool = header["unremembered"] if is_same_policy else bool(stored)
        # The following caches are valid until evidence is added or `now` changes.
        self._knowledge: Knowledge | None = None
        self._weights: Floats | None = None
        self._next_memory: Memory | None = None

    def add_decisions(
        self,
        at: ArrayLike,
        variant: ArrayLike,
        segment: ArrayLike,
        probability: ArrayLike,
        count: ArrayLike = 1,
        control_probability: ArrayLike = np.nan,
    ) -> None:
        """Add decisions. The arguments are scalars or arrays of equal length.

        `probability` is the logged assignment probability, and `count` is the number of identical decisions.
        `control_probability` is the probability that the control had, or NaN if it is unknown.
        """
        columns = stack_columns(at, variant, segment, probability, count, control_probability)
        if columns.size:
            self._evidence.add_decisions(columns)
            self.goals.add_decisions(columns)
            self._invalidate_caches()

    def add_rewards(
        self,
        decided_at: ArrayLike,
        received_at: ArrayLike,
        variant: ArrayLike,
        segment: ArrayLike,
        old_total: ArrayLike,
        new_total: ArrayLike,
        is_first_conversion: ArrayLike,
        control_probability: ArrayLike = np.nan,
    ) -> None:
        """Add one entry per change of a decision's net reward, as scalars or arrays of equal length.

        `old_total` is NaN if the decision had no reward before. `is_first_conversion` marks the first
        positive reward of a decision. `control_probability` must be the same as the decision's.
        """
        columns = stack_columns(
            decided_at,
            received_at,
            variant,
            segment,
            old_total,
            new_total,
            is_first_conversion,
            control_probability,
        )
        if columns.size:
            self._evidence.add_rewards(columns)
            self._invalidate_caches()

    def add_goal_rewards(self, goal: str | None, *values: ArrayLike, occurred_at: ArrayLike = np.nan) -> None:
        """Add changes of a secondary goal's totals. `values` are the first seven arguments of `add_rewards`.

        A `goal` of None stands for every `refund` goal. `occurred_at` is NaN if it is `received_at`.
        """
        columns = stack_columns(*values, occurred_at)
        if goal is None:
            self.goals.add_refunds(columns)
        else:
            self.goals.add_rewards(goal, columns)
        if self.design.guardrails:
            self._knowledge = None

    def replace_goals(self, source: Learner) -> None:
        """Adopt the secondary goals' evidence of `source`, which has the same design and decisions."""
        self.goals = GoalSet(self.design, self._evidence)
        self.goals.load_stored(*source.goals.serialize())
        self._knowledge = None

    def add_rankings(self, at: ArrayLike, rankings: Sequence[Sequence[int]]) -> None:
        """Add rankings, each a list of variant indexes with the best first. The model does not use `at`."""
        for ranking in rankings:
            add_pairwise_wins(self._evidence.wins, ranking)
            self._invalidate_caches()

    def subtract_evidence(self, other: Learner) -> None:
        """Remove decisions and rewards that were added to both learners, which have the same design."""
        self.goals.subtract(other.goals)  # It needs the periods of the decisions that are about to go.
        self._evidence.subtract(other._evidence)
        self._invalidate_caches()

    def scale_rewards(self, factor: float) -> None:
        """Multiply every amount so far by a positive factor, such as an exchange rate."""
        self._evidence.scale_rewards(factor)
        self._invalidate_caches()

    def update_policy_memory(self, now: float) -> None:
        """Store the result of `Policy.remember`, if evidence was added since the previous call."""
        if self._is_memory_stale:
            self._memory = self._get_current_memory(self._get_knowledge(now))
            self._is_memory_stale = False

    def restore_policy_memory(self, policy_type: str, memory: Memory) -> None:
        """Adopt a memory that already reflects all the evidence, unless it belongs to another policy type."""
        self._invalidate_caches()
        self._is_memory_stale = policy_type != self.policy.type
        self._memory = {} if self._is_memory_stale else memory

    def serialize(self) -> bytes:
        """Return the evidence and the policy memory in the format that the constructor reads."""
        # The header keys are part of the storage format.
        header = {"policy": self.policy.type, "memory": self._memory, "unremembered": self._is_memory_stale}
        goal_entries, goal_bytes = self.goals.serialize()
        return serialize_evidence(header | {"goals": goal_entries}, self._evidence.to_arrays()) + goal_bytes

    @property
    def memory(self) -> Memory:
        """The policy memory as of the last call of `update_policy_memory`."""
        return self._memory

    @property
    def wins(self) -> Floats:
        """For rankings, `wins[i, j]` is the weighted count of variant i being ranked above variant j."""
        return self._evidence.wins

    @property
    def totals(self) -> Totals:
        """The exact totals by variant."""
        return (self._knowledge or self._get_knowledge(self.design.started_at)).totals

    def compute_weights(self, now: float) -> Floats:
        """Return read-only weights by [segment, variant]. Each row sums to 1. Inactive variants get 0."""
        knowledge = self._get_knowledge(now)
        if self._weights is None:
            policy_weights = self.policy.weights(knowledge, self._get_current_memory(knowledge))
            if self.policy.type != "fixed" and is_leader_suspect(knowledge, self.activity):
                policy_weights = np.ones(len(self._active))  # One client must not direct the traffic.
            weights = np.empty((self.design.segments.count, len(self._active)))
            np.multiply(policy_weights, self._active, out=weights)
            row_sums = weights.sum(axis=1, keepdims=True)
            if not row_sums.all():
                # The policy gave weight only to retired variants. Fall back to a uniform split.
                weights = np.where(row_sums > 0, weights, self._active)
                row_sums = weights.sum(axis=1, keepdims=True)
            weights /= row_sums
            weights.flags.writeable = False
            self._weights = weights
        return self._weights

    def compute_epsilon(self, now: float) -> float | None:
        """Return `Report.epsilon` without building the whole report."""
        return self.policy.compute_epsilon(self._get_knowledge(now))

    def build_report(self, now: float) -> Report:
        """Return the results at `now`, except those of `analyse_goals`."""
        knowledge = self._get_knowledge(now)
        weights = self.compute_weights(now)
        report, self.conclusion = build_report(
            knowledge, self.policy, weights, self.activity, self.conclusion
        )
        return report

    def analyse_goals(self, now: float) -> dict[str, dict[str, GoalStats]]:
        """Return `Report.goals`, which takes one model fit for each goal."""
        return analyse_goals(self.goals, self._get_knowledge(now))

    def find_breaches(self, now: float) -> dict[int, list[str]]:
        """Return, by variant index, the guardrails that each active variant must now be suspended for."""
        breaches: dict[int, list[str]] = {}
        for result in self._get_knowledge(now).guardrails if self.design.guardrails else ():
            for index, variant in enumerate(self.design.variants):
                is_breached = result.variants[index].status == "breached"
                if is_breached and variant.is_active and result.goal.id not in variant.breached_goals:
                    breaches.setdefault(index, []).append(result.goal.id)
        return breaches

    def compute_next_guardrail_time(self, now: float) -> float | None:
        """Return when more of a guardrail's windows have closed, or None if none is open."""
        _, last_at = self._evidence.time_range
        close_times = (
            min(max(result.next_close_at, now + 1), last_at + result.goal.window)
            for result in self._get_knowledge(now).guardrails
            if result.next_close_at
        )
        return min((time for time in close_times if time > now), default=None)

    def compute_next_update_time(self, now: float) -> float | None:
        """Return when to recompute the weights and the report if no evidence arrives, or None for never.

        Both depend on the time: reward windows close, decisions mature, and a policy can have a horizon.
        """
        knowledge = self._get_knowledge(now)
        if not knowledge.decisions:
            return None
        window = self.design.objective.window
        _, last_decision_at = knowledge.evidence.time_range
        last_close_time = last_decision_at + window
        update_times = [
            self.policy.compute_next_update_time(knowledge),
            self.compute_next_guardrail_time(now),
        ]
        if self.goals.list_ids():
            # The delay correction of a secondary goal changes more slowly as the decisions age.
            goal_window = max([window, *(goal.window for goal in self.design.goals)])
            if now < (goal_close_time := last_decision_at + goal_window):
                interval = max(1.0, goal_window / 2000, (now - last_decision_at) / 2)
                update_times.append(min(now + interval, goal_close_time))
        if now < last_close_time:
            close_times = knowledge.periods.end + window
            next_close_time = float(close_times[close_times > now][0])
            min_interval = max(0.5, window / 2000)
            update_times.append(min(max(next_close_time, now + min_interval), last_close_time))
            if knowledge.periods.has_delayed_rewards:
                # Lag buckets double in width, so the delay correction changes more slowly as decisions age.
                shortest_lag = float(compute_lag_edges(window)[0])
                update_times.append(now + max(1.0, shortest_lag, (now - last_decision_at) / 2))
        return min((time for time in update_times if time is not None), default=None)

    def _invalidate_caches(self) -> None:
        self._knowledge = None
        self._is_memory_stale = True

    def _get_knowledge(self, now: float) -> Knowledge:
        if self._knowledge is None or self._knowledge.now != now:
            self._knowledge = Knowledge(
                self.design,
                self._evidence,
                self._active,
                now,
                self.policy.get_half_life(),
                partial(_assess_guardrails, self.design, self.goals, self.clients, now),
            )
            self._weights = self._next_memory = None
        return self._knowledge

    def _get_current_memory(self, knowledge: Knowledge) -> Memory:
        """Return the memory that `update_policy_memory` would store, so calling it changes no weight."""
        if not self._is_memory_stale:
            return self._memory
        if self._next_memory is None:
            self._next_memory = self.policy.remember(knowledge, self._memory)
        return self._next_memory


def _assess_guardrails(
    design: Design, goals: GoalSet, clients: ClientCounts, now: float
) -> list[GuardrailResult]:
    results = []
    for goal in design.guardrails:
        evidence = goals.find_evidence(goal.id)
        periods = evidence.load_evidence().compute_period_statistics() if evidence else None
        results.append(assess_guardrail(design, goal, periods, clients, now))
    return results
