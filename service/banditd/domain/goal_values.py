"""Compute what one decision has earned for a secondary goal, as its results count it."""

from collections.abc import Sequence
from typing import Protocol

from banditd.learning.design import GoalDesign


class RewardEntry(Protocol):
    goal: str
    type: str
    total: float
    converted: bool
    occurred_at: float
    sent_value: float


def compute_goal_value(goal: GoalDesign, decided_at: float, entries: Sequence[RewardEntry]) -> float | None:
    """Return None for a score that was not given. `entries` are the decision's, of any goals, in order."""
    if goal.type == "amount":
        return next((entry.total for entry in reversed(entries) if entry.goal == goal.id), 0.0)
    timely = [entry for entry in entries if entry.occurred_at <= decided_at + goal.window]
    if goal.type == "refund":
        return float(round(sum(entry.sent_value for entry in timely if entry.type == "refund"), 6) < 0)
    own = [entry for entry in timely if entry.goal == goal.id]
    if goal.type == "binary":
        return float(any(entry.converted for entry in own))
    return own[0].total if own else None
