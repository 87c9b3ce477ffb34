"""The models of `/stats` and of the change log."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any, Self

from banditd.domain.experiment import State
from banditd.domain.revenue import Revenue
from banditd.learning.analysis.report import Report
from banditd.learning.design import GoalDesign
from banditd.validation import OutputModel

MAX_SUMMARY_GOAL_ROWS = 300
"""Goals times variants in a summary. It bounds the series that /metrics has for one experiment."""

IMPORT_IDLE_TIME = timedelta(seconds=3)
"""The time without a batch after which an import counts as finished."""


class Stats(Report):
    """An experiment's results."""

    experiment: str
    run: int = 1
    superseded_at: datetime | None = None
    """When the next run replaced this one. Null for the current run."""
    state: State
    policy: str
    outcomes: dict[str, int]
    """The number of rewards with each status."""
    revenue: dict[str, Revenue] = {}
    """Orders, gross, refunds and net, for each goal that counts money."""
    imported_at: datetime | None = None
    """When history was last imported."""
    updated_at: datetime

    def is_import_running(self, now: datetime) -> bool:
        """Return whether the results may have only a part of a history that is being imported."""
        return self.imported_at is not None and now - self.imported_at < IMPORT_IDLE_TIME

    def to_summary(self, declared_goals: Sequence[GoalDesign]) -> Self:
        """Return a small copy for list views and metrics: no notes, at most two segments, and few goals."""
        guardrails_first = sorted(declared_goals, key=lambda goal: goal.tolerance is None)
        kept_ids = {goal.id for goal in guardrails_first[: MAX_SUMMARY_GOAL_ROWS // len(self.variants)]}
        goals = {goal: by_variant for goal, by_variant in self.goals.items() if goal in kept_ids}
        context = self.context
        if context:
            by_leader = {segment.leader: segment for segment in context.segments if segment.leader}
            context = context.model_copy(update={"segments": list(by_leader.values())[:2]})
        variants = [variant.model_copy(update={"notes": []}) for variant in self.variants]
        return self.model_copy(
            update={"goals": goals, "revenue": {}, "context": context, "variants": variants}
        )


class LoggedChange(OutputModel):
    revision: int
    at: datetime
    actor: str
    """The name and id of the key that made the change."""
    action: str
    experiment_id: str | None
    detail: dict[str, Any]
