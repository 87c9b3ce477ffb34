"""The evidence of all secondary goals of an experiment, declared or not."""

from collections.abc import Collection
from typing import TypedDict

from banditd import limits
from banditd.learning.design import Design, GoalDesign
from banditd.learning.evidence.evidence import Evidence
from banditd.learning.goals.goal_evidence import GoalEvidence
from banditd.learning.totals import Floats


class StoredGoal(TypedDict):
    """An entry of the evidence's header. The goals' bytes follow the primary goal's, in the same order."""

    id: str
    settings: list[str | float | bool] | None
    """The settings that shaped its evidence, or None if that is missing."""
    has_own_decisions: bool
    size: int


class GoalSet:
    """A goal whose evidence is missing ignores new events, until the caller rebuilds all of it.

    That happens when its type or window changes, when it becomes a guardrail or a `refund` goal after the
    first decision, and to the goals of format 1, which had only counts.
    """

    def __init__(self, design: Design, primary: Evidence) -> None:
        self._design, self._primary = design, primary
        self._declared = {goal.id: goal for goal in design.goals}
        self._goals: dict[str, GoalEvidence | None] = {
            goal.id: GoalEvidence(design, goal, primary) for goal in design.goals
        }
        self._lists_every_goal = True
        """False if earlier rewards may have had goals that it does not list."""

    def load_stored(self, entries: list[StoredGoal] | None, stored: bytes) -> None:
        """Restore the result of `serialize`, whose bytes end `stored`. Format 1 has no `entries`."""
        self._lists_every_goal = entries is not None
        entries = entries or []
        may_have_overflowed = len(entries) >= limits.MAX_GOALS
        for goal in self._design.goals:
            is_derivable = goal.tolerance is None and goal.type != "refund"
            if may_have_overflowed or not (self._lists_every_goal and is_derivable):
                self._goals[goal.id] = None
        offset = len(stored) - sum(entry["size"] for entry in entries)
        for entry in entries:
            goal, data = self._get_design(entry["id"]), stored[offset : offset + entry["size"]]
            offset += entry["size"]
            self._goals[goal.id] = None
            if entry["settings"] == _list_settings(goal):
                self._goals[goal.id] = GoalEvidence(
                    self._design, goal, self._primary, data, entry["has_own_decisions"]
                )

    def serialize(self) -> tuple[list[StoredGoal] | None, bytes]:
        if not self._lists_every_goal:
            return None, b""
        entries, chunks = [], []
        for goal_id, evidence in self._goals.items():
            chunks.append(evidence.serialize() if evidence else b"")
            entries.append(
                StoredGoal(
                    id=goal_id,
                    settings=_list_settings(evidence.goal) if evidence else None,
                    has_own_decisions=bool(evidence and evidence.has_own_decisions),
                    size=len(chunks[-1]),
                )
            )
        return entries, b"".join(chunks)

    def list_ids(self) -> list[str]:
        """Return the declared goals in their order, and then the others by name."""
        return [*self._declared, *sorted(self._goals.keys() - self._declared.keys())]

    def find_evidence(self, goal_id: str) -> GoalEvidence | None:
        return self._goals.get(goal_id)

    def load_all_evidence(self) -> None:
        for evidence in filter(None, self._goals.values()):
            evidence.load_evidence()

    def list_missing_ids(self, rewarded_ids: Collection[str]) -> list[str]:
        """Return the goals whose evidence is missing. `rewarded_ids` are those that have had rewards."""
        missing_ids = [goal_id for goal_id, evidence in self._goals.items() if evidence is None]
        return missing_ids if self._lists_every_goal else list({*missing_ids, *rewarded_ids})

    def restart_missing_goals(self, rewarded_ids: Collection[str]) -> None:
        """Give the missing goals empty evidence, which leaves out the decisions whose rewards it lacks."""
        for goal in map(self._get_design, self.list_missing_ids(rewarded_ids)):
            lacks_rewards = goal.id in rewarded_ids or goal.type == "refund"
            self._goals[goal.id] = GoalEvidence(self._design, goal, self._primary, b"", lacks_rewards)
        self._lists_every_goal = True

    def add_decisions(self, columns: Floats) -> None:
        for evidence in filter(None, self._goals.values()):
            evidence.add_decisions(columns)

    def add_rewards(self, goal_id: str, columns: Floats) -> None:
        """See `GoalEvidence.add_rewards`. Undeclared goals beyond `limits.MAX_GOALS` are not analysed."""
        has_room = len(self._goals) - len(self._declared) < limits.MAX_GOALS
        if goal_id not in self._goals and has_room and self._lists_every_goal:
            self._goals[goal_id] = GoalEvidence(self._design, self._get_design(goal_id), self._primary)
        if (evidence := self._goals.get(goal_id)) and evidence.goal.type != "refund":
            evidence.add_rewards(columns)

    def add_refunds(self, columns: Floats) -> None:
        """Add changes between not refunded, which is a total of 0, and refunded, to each `refund` goal."""
        for evidence in filter(None, self._goals.values()):
            if evidence.goal.type == "refund":
                evidence.add_rewards(columns)

    def subtract(self, other: GoalSet) -> None:
        for goal_id, evidence in self._goals.items():
            if evidence:
                empty = GoalEvidence(self._design, evidence.goal, other._primary)
                evidence.subtract(other._goals.get(goal_id) or empty)

    def _get_design(self, goal_id: str) -> GoalDesign:
        return self._declared.get(goal_id) or GoalDesign(goal_id, "amount", self._design.objective.window)


def _list_settings(goal: GoalDesign) -> list[str | float | bool]:
    return [goal.type, goal.window, goal.tolerance is not None]
